"""`cfg_degree` on a bare model, in loops that do what no pipeline does, on real ranks."""

import logging
import threading
import warnings
from unittest import mock

import diffusers
import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributed.device_mesh import init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._pytree import tree_map_only

import ringlet
from ringlet import ContextParallelConfig, ParallelConfig
from ringlet.diffusers.guidance import rounds
from ringlet.diffusers.guidance.branches import Branches
from tests.support import oracle
from tests.support.cases import GPU
from tests.support.commands import TORCHRUN, python
from tests.support.denoisers import available, build, input_for
from tests.support.graphs import graphs_on_a_cpu
from tests.support.guided import PIPELINES, STEPS, counting_samples, request
from tests.support.ip_adapters import setting
from tests.support.out_of_step import outcome
from tests.support.watching import watching_attention

WAN = "WanTransformer3DModel"


def config_for(cfg=2, **switches):
    inner = ContextParallelConfig(ulysses_degree=dist.get_world_size() // cfg)
    return ParallelConfig(inner, cfg, **switches)


def sample(index, side=5):
    rows = slice(index, index + 1) if index in (0, 1) else slice(None)
    given = tree_map_only(torch.Tensor, lambda x: x[rows].clone(), input_for(WAN, side=side))
    return given | {"return_dict": False}


def assert_close(found, expected):
    assert oracle.relative_error(found, expected) < 1e-5


class Pair:
    """A Wan with branches, and its untouched twin."""

    def __init__(self, config=None, prepare=lambda model: None):
        self.model, self.twin = build(WAN), build(WAN)
        for model in (self.model, self.twin):
            prepare(model)
        ringlet.enable_parallelism(self.model, config or config_for())

    @staticmethod
    @torch.no_grad()
    def step(model, side=5, **changes):
        first, second = (model(**sample(index, side) | changes)[0] for index in (0, 1))
        return first - 3 * second

    def check(self, **changes):
        """The number of forwards that this rank ran."""
        with counting_samples(self.model) as own:
            assert_close(self.step(self.model, **changes), self.step(self.twin, **changes))
        return len(own)


def logged(function, *args, **kwargs):
    with mock.patch.object(logging.getLogger("ringlet"), "warning") as warning:
        result = function(*args, **kwargs)
    return result, [call.args[0] for call in warning.call_args_list]


@torch.no_grad()
def follow(programs, cfg, shard_weights):
    """In a program, each step is a call, a use of the last results by some ranks, or a barrier."""
    pair = Pair(config_for(cfg, shard_weights=shard_weights))
    expected = [pair.twin(**sample(index))[0] for index in range(3)]
    for program in programs:
        results = []
        with mock.patch.object(rounds, "_PATIENCE", 0.02):
            for step in program:
                if step == "barrier":
                    dist.barrier()
                elif isinstance(step, int):
                    results.append((pair.model(**sample(step))[0], expected[step]))
                elif dist.get_rank() in step:
                    for found, wanted in results[::-1][:2]:
                        assert_close(found, wanted)
            for found, wanted in results:
                assert_close(found, wanted)
    assert pair.check() == (dist.get_rank() * cfg // dist.get_world_size() < 2)


AWKWARD = [
    [0, {0}, 1],
    [0, {2}, 1, {1}],
    [0, {1}, "barrier", 1],
    [0, "barrier", {0, 1, 2, 3}, 1, 0, {3}, "barrier", 2, 0],
]


@pytest.mark.parametrize(
    ("size", "cfg", "shard_weights"), [(3, 3, False), (4, 2, False), (2, 2, True)]
)
def test_a_result_may_be_used_early_or_on_one_rank_or_across_a_barrier(
    ranks, size, cfg, shard_weights
):
    ranks(size).run(follow, AWKWARD, cfg, shard_weights)


_STEP = st.integers(0, 2) | st.sets(st.integers(0, 3), min_size=1) | st.just("barrier")


@settings(max_examples=3)
@given(program=st.lists(_STEP, min_size=6, max_size=10))
def test_any_order_of_calls_and_uses(ranks, program):
    ranks(4).run(follow, [program], 2, False)


ONE_RANK_SAVES = """
import sys, torch, torch.distributed as dist, ringlet
from tests.support.denoisers import build, input_for
dist.init_process_group("gloo")
model = build("WanTransformer3DModel")
given = {name: x[:1] for name, x in input_for("WanTransformer3DModel").items()}
with torch.no_grad():
    expected = model(**given).sample
    ringlet.enable_parallelism(model, ringlet.ParallelConfig(cfg_degree=2))
    [found] = model(**given, return_dict=False)
if dist.get_rank() == 1:
    torch.testing.assert_close(found, expected)
dist.destroy_process_group()
"""


def test_a_rank_that_ends_still_hands_over_its_result(tmp_path):
    (script := tmp_path / "script.py").write_text(ONE_RANK_SAVES)
    done = python(*TORCHRUN, "--nproc-per-node=2", script)
    assert done.returncode == 0, done.stderr


def beside_data_parallelism():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("cfg", "dp"))
    pair = Pair(ParallelConfig(ContextParallelConfig(mesh=mesh), cfg_degree=2))
    assert pair.check(side=3 + mesh.get_local_rank("dp")) == 1


def test_a_device_mesh_names_the_ranks(ranks):
    ranks(4).run(beside_data_parallelism)


@torch.no_grad()
def trimmed_and_cast():
    pair = Pair()
    with counting_samples(pair.model) as own:
        [whole] = pair.model(**sample(0))
        part, copy, bad = whole[:, :2], whole.to(torch.float64), whole[7]
        [second] = pair.model(**sample(1))
    [expected] = pair.twin(**sample(0))
    assert own == [1] and {type(x) for x in (whole, part, copy, second)} == {torch.Tensor}
    assert whole._base is None and not vars(whole)
    whole.mul_(2)
    assert_close(part, 2 * expected[:, :2])
    assert_close(copy, expected)
    assert outcome(bad.sum).startswith("IndexError")

    assert pair.check(side=3) == 1  # A new size needs no trial, but a new form of output does.
    assert [pair.check(return_dict=True) for _ in range(2)] == [2 - dist.get_rank(), 1]
    with torch.inference_mode():
        assert pair.check() == 1
    assert ringlet.verify(pair.model, **sample(0)) and pair.check() == 1


def test_trimming_or_casting_a_result_does_not_wait(ranks):
    ranks(2).run(trimmed_and_cast)


def with_one_rank_astray():
    pair, is_last = Pair(), dist.get_rank() == dist.get_world_size() - 1
    pair.check()
    outcomes = {}

    def attempt(name, changes=None):
        outcomes[name] = outcome(pair.step, pair.model, **(changes or {}) if is_last else {})

    given = sample(0)
    attempt("noise", {"hidden_states": -given["hidden_states"]})
    attempt("size", {"side": 3})
    with torch.no_grad():  # It differs only in a call that this rank doesn't run.
        text = given["encoder_hidden_states"] * (-1 if is_last else 1)
        pair.model(**given | {"encoder_hidden_states": text})
        outcomes["prompt"] = outcome(pair.model, **sample(1))
        pair.model.proj_out.weight.mul_(-1 if dist.get_rank() * 2 >= dist.get_world_size() else 1)
        attempt("weights")
        pair.model.load_state_dict(pair.twin.state_dict())
    pair.check()
    with mock.patch.object(Branches, "_may_wait", lambda *_: False):  # as when compiled on a GPU
        noise = given["hidden_states"] * (1 + dist.get_rank() * 2 // dist.get_world_size())
        assert pair.step(pair.model, hidden_states=noise).isnan().all()
        pair.check()

    def fail(*_):
        raise OSError("no space")

    for rank in (0, dist.get_world_size() - 1):
        handle = pair.model.blocks[1].register_forward_pre_hook(fail)
        if rank != dist.get_rank():
            handle.remove()
        attempt(f"failure {rank > 0}")
        handle.remove()
        assert pair.check() == 1
    return outcomes


@pytest.mark.parametrize("size", [2, 4])
def test_what_goes_wrong_on_one_rank_raises_on_all_and_the_next_step_works(ranks, size):
    for outcomes in ranks(size).run(with_one_rank_astray):
        assert "different hidden_states" in outcomes["noise"]
        assert "different encoder_hidden_states" in outcomes["prompt"]
        assert "Ranks disagree on hidden_states" in outcomes["size"]
        assert "different weights: for proj_out.weight" in outcomes["weights"]
        assert "no space" in outcomes["failure False"] and "no space" in outcomes["failure True"]


def steer_later(model):
    calls = []

    def hook(module, args, output):
        calls.append(None)
        if len(calls) > 2:  # A branch that ran half of the calls would never get here.
            output = 2 * output
        return output

    model.blocks[0].register_forward_hook(hook)


def steer_in_place(model):
    def hook(module, args, output):
        output.sub_(output.mean(0) / 2)

    model.blocks[0].register_forward_hook(hook)


def count_in_forward(model):
    forward, calls = model.blocks[0].forward, []
    model.blocks[0].forward = lambda *args: calls.append(None) or len(calls) * forward(*args)


def drop_out(model):
    model.blocks[0].ffn.net[1].train().p = 0.5


def skip_at_random(model):
    config = diffusers.LayerSkipConfig([0], fqn="blocks", skip_attention=False, dropout=0.5)
    diffusers.apply_layer_skip(model, config)


def with_things_attached():
    messages = []
    for prepare in (steer_later, steer_in_place, count_in_forward, drop_out, skip_at_random):
        pair, results = Pair(prepare=prepare), []
        for model in (pair.twin, pair.model):
            torch.manual_seed(0)
            with torch.no_grad():
                found, said = logged(lambda x: [pair.step(x), x(**sample(2))[0]], model)  # noqa: B023
            results.append(torch.cat([x.flatten() for x in (*found, torch.rand(9))]))
        assert oracle.relative_error(*results) < 1e-5, prepare
        [message] = said
        messages.append(message)
    return messages


def test_what_may_keep_state_or_mix_samples_runs_on_every_branch(ranks):
    reasons = ["hook on blocks.0 does more"] * 2 + ["forward of blocks.0", "eval()", "dropout"]
    for messages in ranks(2).run(with_things_attached):
        assert all(x in message for x, message in zip(reasons, messages, strict=True)), messages


def with_observers():
    pair, seen, scales = Pair(), {}, []

    def record(module, args, output):
        seen[len(seen)] = output.sum()

    def scale(output):
        return [output.mul_(x) for x in scales]

    def turn(module, args, output):
        scale(output)

    if dist.get_rank() == 1:
        pair.model.blocks[0].register_forward_hook(record)
    counts = [pair.check(), pair.check()]
    for model in (pair.model, pair.twin):
        model.blocks[1].register_forward_hook(turn)
    counts.append(pair.check())
    scales.append(2)
    return counts, outcome(pair.check), pair.check()


def test_an_observer_is_tried_and_stays_watched(ranks):
    for rank, (counts, refusal, afterwards) in enumerate(ranks(2).run(with_observers)):
        assert counts == [2 - rank, 1, 1] and afterwards == 2
        assert "turn on blocks.1 has changed something" in refusal and "Repeat" in refusal


def with_gradients():
    pair = Pair()
    for model in (pair.twin, pair.model):
        _, said = logged(lambda x: (x(**sample(0))[0] * x(**sample(1))[0]).sum().backward(), model)
    assert_close(pair.model.patch_embedding.weight.grad, pair.twin.patch_embedding.weight.grad)
    assert len(said) == 1 and "torch.no_grad()" in said[0]
    assert pair.check() == 1


def test_gradients_are_those_of_one_process(ranks):
    ranks(2).run(with_gradients)


@torch.no_grad()
def with_a_cache_that_would_have_to_move():
    config = diffusers.FirstBlockCacheConfig(threshold=10.0)
    pair = Pair(prepare=lambda model: model.enable_cache(config))

    def call(model):
        with model.cache_context("cond"):
            return model(**sample(0))[0] + 0

    call(pair.model)
    for model in (pair.model, pair.twin):
        steer_in_place(model)
    assert "The cache has been reset. Repeat the request" in outcome(call, pair.model)
    for _ in range(2):
        assert_close(call(pair.model), call(pair.twin))


def test_a_branch_never_runs_on_a_cache_that_it_has_not_kept(ranks):
    ranks(2).run(with_a_cache_that_would_have_to_move)


@torch.no_grad()
def with_a_kv_cache(name):
    from diffusers.models.transformers.transformer_qwenimage21 import QwenImage21KVCache

    model, given = build(name), input_for(name) | {"return_dict": False}

    def generate():
        caches = [QwenImage21KVCache(2), QwenImage21KVCache(2)]
        for mode in ("extract", "cached"):
            results = [
                model(**given | {"timestep": given["timestep"] / n}, kv_cache=x, kv_cache_mode=mode)
                for n, x in enumerate(caches, 1)
            ]
        return results[0][0] - 3 * results[1][0]

    expected = generate()
    ringlet.enable_parallelism(model, config_for())
    with counting_samples(model) as own:
        assert_close(generate(), expected)
    assert len(own) == 3


def test_every_branch_fills_a_kv_cache_and_one_reads_it(ranks):
    if not available(name := "QwenImage21Transformer2DModel"):
        pytest.skip("not in this diffusers")
    ranks(2).run(with_a_kv_cache, name)


@torch.no_grad()
def with_ip_adapters():
    model, pipeline, load, input_of = setting("FluxTransformer2DModel")
    load()
    expected = model(**input_of()).sample
    ringlet.enable_parallelism(model, config_for())
    with counting_samples(model) as own:
        assert_close(model(**input_of()).sample, expected)
    assert own == [1]
    pipeline.set_ip_adapter_scale([0.5, dist.get_rank()])
    assert "disagree on the IP-Adapter's scales" in outcome(model, **input_of())


def test_an_image_prompt_is_split_with_the_batch(ranks):
    ranks(2).run(with_ip_adapters)


@torch.no_grad()
def compiled_before_and_after():
    for order in (1, -1):
        pair = Pair()
        ringlet.disable_parallelism(pair.model)
        steps = [ringlet.compile, lambda model: ringlet.enable_parallelism(model, config_for())]
        with graphs_on_a_cpu() as replays:
            for step in steps[::order]:
                step(pair.model)
            for _ in range(3):
                assert_close(pair.step(pair.model), pair.step(pair.twin))
        assert len(replays) == 2


def test_each_branch_replays_its_own_graph(ranks):
    ranks(2).run(compiled_before_and_after)


@pytest.fixture
def second_of_two():
    dist.init_process_group("fake", store=FakeStore(), rank=1, world_size=2)
    yield
    dist.destroy_process_group()


@torch.no_grad()
def test_torch_compile_gets_one_graph_and_runs_it_for_this_branch_only(second_of_two):
    pair, runs = Pair(prepare=lambda model: model.blocks.pop(1)), []

    def backend(graph, _):
        return lambda *args: runs.append(graph) or graph(*args)

    compiled = torch.compile(pair.model, fullgraph=True, backend=backend)
    for _ in range(2):
        _, [second] = compiled(**sample(0)), compiled(**sample(1))
        assert_close(second, pair.twin(**sample(1))[0])
    first, again = (x for x in runs if "ringlet" in x.code)
    assert first is again
    ringlet.disable_parallelism(pair.model)


@torch.no_grad()
def test_a_hook_that_observes_compiles_with_the_model(second_of_two):
    pair, seen = Pair(prepare=lambda model: model.blocks.pop(1)), {}

    def record(module, args, output):
        seen["samples"] = len(output)

    pair.model.blocks[0].register_forward_hook(record)
    compiled = torch.compile(pair.model, fullgraph=True, backend="eager")
    for _ in range(3):
        _, [second] = compiled(**sample(0)), compiled(**sample(1))
        assert_close(second, pair.twin(**sample(1))[0])
    ringlet.disable_parallelism(pair.model)
    assert seen == {"samples": 1}


@pytest.mark.parametrize(("name", "guidance"), [("wan", 5.0), ("z_image", 5.0), ("wan", 1.0)])
def test_one_rank_does_its_share_without_peers(second_of_two, name, guidance):
    pipeline, given = PIPELINES[name]()
    expected, threads = request(pipeline, given), threading.active_count()
    ringlet.enable_parallelism(pipeline, config_for())
    with counting_samples(pipeline) as own:
        found, said = logged(request, pipeline, given, guidance_scale=guidance)
    ringlet.disable_parallelism(pipeline)
    assert found.shape == expected.shape and threading.active_count() == threads
    assert own == [1] * (STEPS if guidance > 1 else 1)  # An idle rank learns the shape once.
    assert ["the other ranks idle" in x for x in said] == [True] * (guidance == 1)


def compiled_over_nccl(name):
    pipeline, given = PIPELINES[name]()
    blocks = "blocks" if name == "wan" else "transformer_blocks"
    del getattr(pipeline.transformer, blocks)[1:]
    pipeline.transformer.to("cuda")
    given = tree_map_only(torch.Tensor, torch.Tensor.cuda, given)
    with warnings.catch_warnings(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        warnings.simplefilter("ignore")
        expected = request(pipeline, given)
        ringlet.enable_parallelism(pipeline, config_for())
        with counting_samples(pipeline) as own:
            errors = [oracle.relative_error(request(pipeline, given), expected)]
        ringlet.compile(pipeline)
        for _ in range(2):
            with watching_attention() as plans:
                errors.append(oracle.relative_error(request(pipeline, given), expected))
        astray = request(pipeline, given, seed=dist.get_rank(), num_inference_steps=1)
    assert own == [1] * STEPS and not plans  # The last request was replayed from graphs.
    assert astray.isnan().all()
    dist.destroy_process_group()
    return max(errors)


@GPU
@pytest.mark.parametrize(("name", "size"), [("wan", 4), ("cogvideox", 2)])
def test_branches_compiled_over_nccl(ranks, name, size):
    pool = ranks(size, "cuda")
    errors = pool.run(compiled_over_nccl, name)
    pool.close()
    assert max(errors) < 1e-4
