"""Whatever one rank does differently is refused on all, and the next call works."""

import contextlib
import copy
import gc
import os
import tempfile
import warnings
import weakref
from unittest import mock

import peft
import psutil
import pytest
import torch
import torch.distributed as dist

import ringlet
from ringlet import ContextParallelConfig as Config
from ringlet.backends.registry import BACKENDS
from tests.support import oracle
from tests.support.cases import GPU, Case, noise
from tests.support.decoders import decoder
from tests.support.flux import step_input, transformer
from tests.support.processes import Ranks

STRATEGIES = pytest.mark.parametrize("config", [Config(2), Config(1, 2)], ids=["ring", "ulysses"])


def tokens(length, seed=0):
    return torch.randint(3, 50, (1, length), generator=torch.Generator().manual_seed(seed))


def outcome(function, *args, **kwargs):
    try:
        function(*args, **kwargs)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return "accepted"


class Pair:
    """A parallel Llama, and its untouched twin."""

    def __init__(self, config, prepare=lambda model: model):
        self.model, self.twin = prepare(decoder("llama")), prepare(decoder("llama"))
        ringlet.enable_parallelism(self.model, config)

    def check(self, length=16):
        with torch.no_grad():
            found, expected = (x(tokens(length)).logits for x in (self.model, self.twin))
        assert oracle.relative_error(found, expected) < 1e-5


def swapped(x, first, second):
    x = x.clone()
    x[:, [first, second]] = x[:, [second, first]]
    return x


def additive(hidden):
    mask = torch.full((1, 1, 16, 16), torch.finfo(torch.float32).min).triu(1)
    mask[0, 0, 9, hidden] = mask.min()
    return {"input_ids": tokens(16), "attention_mask": mask}


EMBEDDINGS = noise(1, 600, 48)
DIFFERENT_CALLS = [  # what the error names, and each rank's arguments
    ("inputs_embeds", *({"inputs_embeds": x} for x in (EMBEDDINGS, swapped(EMBEDDINGS, 3, 4)))),
    ("input_ids", *({"input_ids": x} for x in (tokens(16), swapped(tokens(16), 0, 1)))),
    ("attention_mask", additive(2), additive(3)),
    ("input_ids", {"input_ids": tokens(3)}, {"input_ids": tokens(3, seed=1)}),
    ("[1, 8]", {"input_ids": tokens(8)}, {"input_ids": tokens(16)}),
    ("[1, 19]", {"input_ids": tokens(16)}, {"input_ids": tokens(19)}),
    ("[1, 3]", {"input_ids": tokens(3)}, {"input_ids": tokens(16)}),
    ("hidden_states", *({"input_ids": tokens(16), "output_hidden_states": x} for x in (0, 1))),
    ("position_ids", *({"input_ids": tokens(16), "position_ids": tokens(n)} for n in (16, 15))),
    ("labels", *({"input_ids": tokens(16), "labels": tokens(n)} for n in (16, 15))),
]


def different_calls(config):
    pair, outcomes = Pair(config), []
    pair.check(8), pair.check(16)
    for _, *by_rank in DIFFERENT_CALLS:
        outcomes.append(outcome(pair.model, **by_rank[dist.get_rank()]))
        pair.check()
    rounded = EMBEDDINGS.bfloat16().float() if dist.get_rank() else EMBEDDINGS
    pair.model(inputs_embeds=rounded[:, :20])  # as text encoders on unlike GPUs give
    return outcomes


@STRATEGIES
def test_different_input_is_refused(ranks, config):
    for outcomes in ranks(2).run(different_calls, config):
        for (named, *_), found in zip(DIFFERENT_CALLS, outcomes, strict=True):
            assert found.startswith("ValueError") and named in found, found


def lora(seed=0):
    torch.manual_seed(seed)
    return peft.LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False)


def with_two_adapters(model):
    model = peft.get_peft_model(model, lora())
    model.add_adapter("other", lora(1))
    return model.eval()


def weight_of(model):
    return model.get_submodule("model.model.layers.1.mlp.up_proj").weight


def replace_weight(model):
    layer = model.get_submodule("model.model.layers.0.mlp.up_proj")
    layer.weight = torch.nn.Parameter(layer.weight.flip(0))


def scale_adapter(model):
    model.get_submodule("model.model.layers.0.self_attn.v_proj").set_scale("other", 2.0)


CHANGES = [
    ("up_proj.weight", lambda model: weight_of(model).detach()[3, 5].add_(1e-3)),
    ("up_proj.weight", lambda model: setattr(weight_of(model), "data", -weight_of(model).data)),
    ("up_proj.weight", replace_weight),
    ("'other'", lambda model: model.set_adapter("other")),
    ("'other': '8'", scale_adapter),
    ("third", lambda model: model.add_adapter("third", lora(2))),
    ("v_proj", lambda model: model.merge_adapter()),
]


def changes_on_one_rank_first():
    pair, outcomes = Pair(Config(2), with_two_adapters), []
    for _, change in CHANGES:
        pair.check()
        if dist.get_rank() == 1:
            change(pair.model)
        outcomes.append(outcome(pair.check))
        if dist.get_rank() == 0:
            change(pair.model)
        change(pair.twin)
    pair.check()
    pair.model = copy.deepcopy(pair.model)  # as for a moving average
    pair.check()
    weight_of(pair.model).detach().add_(dist.get_rank())
    return outcomes, outcome(pair.check)


def test_weights_and_adapters_that_one_rank_changes_are_refused(ranks):
    for outcomes, of_copy in ranks(2).run(changes_on_one_rank_first):
        for (named, _), found in zip(CHANGES, outcomes, strict=True):
            assert "different weights" in found and named in found, found
        assert "different weights" in of_copy


def different_from_the_start():
    model, twin = decoder("llama"), decoder("llama")
    model.lm_head.weight.data += dist.get_rank()
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        ringlet.enable_parallelism(model, Config(1, 2))
    refusal = outcome(model, tokens(16))
    wrapped = torch.nn.parallel.DistributedDataParallel(model)  # It sends rank 0's weights.
    optimizers = [torch.optim.SGD(x.parameters(), lr=0.01) for x in (model, twin)]
    for _ in range(10):
        for each, optimizer in zip((wrapped, twin), optimizers, strict=True):
            optimizer.zero_grad()
            each(tokens(16), labels=tokens(16)).loss.backward()
            optimizer.step()
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    model.lm_head.weight.detach().add_(dist.get_rank())
    for _ in range(2):  # While they change on every rank, they are compared only now and then.
        if (in_training := outcome(model, tokens(16))) != "accepted":
            break
        if dist.get_rank():
            model.lm_head.weight.detach().add_(1)
    return " ".join(str(x.message) for x in said), refusal, in_training


def test_different_weights_are_reported_when_enabled_and_ddp_mends_them(ranks):
    for messages in ranks(2).run(different_from_the_start):
        assert all("different weights" in x and "lm_head.weight" in x for x in messages), messages


def different_flux():
    model = transformer()
    given = step_input(model)
    expected = model(**given).sample
    ringlet.enable_parallelism(model, Config(2))
    changes = [
        {"hidden_states": swapped(given["hidden_states"], 0, 1)},
        {"joint_attention_kwargs": {"scale": 0.5}},
        step_input(model, image=24),
    ]
    outcomes = [outcome(model, **given | (x if dist.get_rank() else {})) for x in changes]
    torch.testing.assert_close(model(**given).sample, expected)
    if dist.get_rank():
        model.add_adapter(peft.LoraConfig(target_modules=["to_v"], init_lora_weights=False))
    return [*outcomes, outcome(model, **given)]


def test_a_diffusers_model(ranks):
    names = [
        "different hidden_states",
        "joint_attention_kwargs",
        "[2, 24, 16]",
        "different weights",
    ]
    for outcomes in ranks(2).run(different_flux):
        assert all(name in found for name, found in zip(names, outcomes, strict=True)), outcomes


@torch.no_grad()
def offloaded(to_disk):
    model, cpu = transformer(), torch.device("cpu")
    expected = model(**step_input(model)).sample
    with tempfile.TemporaryDirectory() as folder:
        place = folder if to_disk else None
        model.enable_group_offload(cpu, cpu, "leaf_level", offload_to_disk_path=place)
        if to_disk:
            model.proj_out.weight.data.fill_(dist.get_rank())  # as uninitialised memory may be
        ringlet.enable_parallelism(model, Config(1, 2))
        with mock.patch("ringlet.parallel.lockstep.difference_in_weights") as comparing:
            for _ in range(2):
                torch.testing.assert_close(model(**step_input(model)).sample, expected)
                model.proj_out.weight.data = model.proj_out.weight.data.clone()
    return comparing.call_count


@pytest.mark.parametrize("to_disk", [False, True])
def test_offloading_is_no_change_of_the_weights(ranks, to_disk):
    assert ranks(2).run(offloaded, to_disk) == [0, 0]


def replaced_twice():
    pair = Pair(Config(2))
    pair.check()
    layer = pair.model.lm_head
    first = weakref.ref(layer.weight)
    for _ in range(2 * dist.get_rank()):
        layer.weight = torch.nn.Parameter(layer.weight.detach() * 2)
    return first() is None, outcome(pair.check)


def test_a_replaced_weight_is_freed_at_once_and_still_noticed(ranks):
    freed, outcomes = zip(*ranks(2).run(replaced_twice), strict=True)
    assert freed == (False, True) and all("lm_head.weight" in x for x in outcomes)


@contextlib.contextmanager
def failing(place, model):
    """On rank 1, once."""

    def fail(*_):
        raise KeyError(place)

    with contextlib.ExitStack() as stack:
        layer = model.model.layers[0]
        if dist.get_rank() == 0:
            pass
        elif place.startswith("kernel"):
            method = place.split()[1]
            stack.enter_context(mock.patch.object(BACKENDS["cpu"], method, side_effect=fail))
        elif place == "gradient":
            stack.enter_context(model.model.layers[1].mlp.up_proj.weight.register_hook(fail))
        else:
            stack.enter_context(layer.get_submodule(place).register_forward_hook(fail))
        yield


PLACES = ["input_layernorm", "mlp", "gradient", "kernel forward", "kernel backward"]


def failures_in_the_middle(config):
    pair, outcomes = Pair(config), []
    for number, place in enumerate(PLACES):
        ids = tokens(30 + number)  # A plan keeps its kernel, so each needs a new one.
        with failing(place, pair.model):
            outcomes.append(outcome(lambda x: pair.model(x, labels=x).loss.backward(), ids))
        pair.check()
    return outcomes


@STRATEGIES
def test_after_one_rank_raises_in_the_middle_the_next_call_works(ranks, config):
    of_peer, own = ranks(2).run(failures_in_the_middle, config)
    assert own == [f"KeyError: '{place}'" for place in PLACES]
    assert all(x.startswith("RuntimeError: Rank") and "1" in x for x in of_peer), of_peer


def bare_calls(config):
    def call(length, **options):
        sharding = ringlet.Sharding(config, length)
        x = sharding.split(noise(1, length, 2, 8), 1)
        return sharding.gather(ringlet.attention(x, x, x, sharding=sharding, **options), 1)

    def gather(length):
        sharding = ringlet.Sharding(config, length)
        return sharding.gather(sharding.positions, 0)

    call(8), call(16)
    rank, case = dist.get_rank(), Case(queries=19)
    outcomes = [outcome(call, (8, 16)[rank]), outcome(call, 8, window=(None, "bad")[rank])]
    outcomes.append(outcome((call, gather)[rank], 8))
    with (
        mock.patch.object(BACKENDS["cpu"], "forward", side_effect=KeyError)
        if rank
        else mock.MagicMock()
    ):
        outcomes.append(outcome(call, 23))
    return outcomes, case, case.run(config)


def test_bare_calls_that_each_rank_has_made_before(ranks):
    results = ranks(2).run(bare_calls, Config(1, 2))
    for outcomes, _, _ in results:
        names = ["rank 0 has (8,), rank 1 has (16,)", "window is 'bad'", "has gather", "KeyError"]
        assert all(name in found for name, found in zip(names, outcomes, strict=True)), outcomes
    results[0][1].check([views for _, _, views in results])


def leaving_unchecked_collectives():
    """As on a GPU, where the operations inside a forward have no header."""
    mesh = ringlet.Sharding(Config(2), 8)._mesh
    header, outcomes = mesh.header({}), []
    for operations in (3, 3 - dist.get_rank()):
        mesh.agreement.check(header)
        mesh.agreement.in_forward = True
        with mock.patch("ringlet.parallel.agreement.is_capturing", return_value=False):
            for _ in range(operations):
                with mesh.operation(header, torch.device("cuda")):
                    pass
        mesh.agreement.in_forward = False
        outcomes.append(outcome(Case().run, Config(2)))
    return [*outcomes, outcome(Case().run, Config(2))]


def restarts(folder):
    process, rank, held, kept = psutil.Process(), dist.get_rank(), [], []
    for number in range(4):
        dist.destroy_process_group()
        dist.init_process_group("gloo", f"file://{folder}/{number}", rank=rank, world_size=2)
        kept.append(Pair(Config(2)))  # A program may still hold the earlier models.
        kept[-1].check()
        mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
        Case().run(Config(1, 2, mesh=mesh))
        del mesh
        gc.collect()
        held.append((process.num_fds(), len(os.listdir("/proc/self/task"))))
    stale = outcome(kept[0].check)
    ringlet.enable_parallelism(kept[0].model, Config(2))
    kept[0].check()
    return held, stale


def test_unmatched_collectives_are_refused_for_good_and_a_new_group_leaks_nothing():
    pool = Ranks(2)
    try:
        with tempfile.TemporaryDirectory() as folder:
            for held, stale in pool.run(restarts, folder):
                assert held[1] == held[-1]
                assert "has been destroyed" in stale and "enable_parallelism, again" in stale
            for first, *later in pool.run(leaving_unchecked_collectives):
                assert first == "accepted"
                assert all("would mix up the data of two calls" in x for x in later)
    finally:
        pool.close()


@torch.no_grad()
def different_replays():
    model = transformer().cuda().bfloat16()
    ringlet.enable_parallelism(model, Config(1, 2))
    with mock.patch("torch.compile", lambda function, **_: function):
        ringlet.compile(model)
    inputs, rank = [step_input(model, image=n) for n in (15, 24)], dist.get_rank()
    expected = [model(**given).sample for given in inputs * 3][:2]
    refusal = outcome(model, **inputs[rank])
    given = inputs[0] | {"hidden_states": swapped(inputs[0]["hidden_states"], 0, rank)}
    assert model(**given).sample.isnan().all()
    with torch.profiler.profile() as profile, torch.profiler.record_function("step"):
        found = [model(**given).sample for given in inputs]
    [step] = [x for x in profile.events() if x.name == "step" and x.device_type.name == "CPU"]
    calls = [x.name for x in profile.events() if x.time_range.start < step.time_range.end]
    assert all(map(torch.equal, found, expected))
    assert sum("GraphLaunch" in name for name in calls) == 2
    assert not [name for name in calls if "Synchronize" in name or "DtoH" in name]
    if rank:
        model.proj_out.bias.add_(1)
    of_weights = outcome(model, **inputs[0])
    dist.destroy_process_group()
    return refusal, of_weights


@GPU
def test_replays_over_nccl_stay_in_step_and_never_wait_for_the_device(ranks):
    pool = ranks(2, "cuda")
    results = pool.run(different_replays)
    pool.close()
    assert all("[2, 24, 16]" in shapes and "proj_out.bias" in x for shapes, x in results)
