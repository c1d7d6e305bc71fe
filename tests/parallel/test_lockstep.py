"""Whatever one rank does differently is refused on all, and the next call works."""

import contextlib
from unittest import mock

import peft
import pytest
import torch
import torch.distributed as dist

import ringlet
from ringlet import ContextParallelConfig as Config
from ringlet.backends.registry import BACKENDS
from tests.support.cases import GPU, Case, noise
from tests.support.flux import step_input, transformer
from tests.support.out_of_step import Pair, outcome, tokens

STRATEGIES = pytest.mark.parametrize("config", [Config(2), Config(1, 2)], ids=["ring", "ulysses"])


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
