"""Under `ringlet.compile`, exact and sparse steps have graphs of their own."""

import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from diffusers import FirstBlockCacheConfig, WanTransformer3DModel

import ringlet
from ringlet import ContextParallelConfig as Config
from tests.compiler.test_hooked_steps import counting_graphs
from tests.support import oracle
from tests.support.cases import GPU, noise
from tests.support.denoisers import build, input_for
from tests.support.graphs import graphs_on_a_cpu
from tests.support.sparse_models import WAN, assert_same, long_input, sparse, step
from tests.support.watching import watching_attention

TIMESTEPS = 900, 890, 880, 500, 400, 300, 900, 500  # The last two are another generation's.


def denoise(model, given, timesteps=TIMESTEPS):
    return [step(model, given, t) for t in timesteps]


def test_blocks_are_compiled_once_for_each_kind():
    config = build(WAN).config

    def deep():
        torch.manual_seed(0)
        return sparse(WanTransformer3DModel.from_config(config, num_layers=3).eval())

    model, given, timesteps = deep(), long_input(WAN), (900, 890, 500, 400)
    with counting_graphs() as (made, _):
        ringlet.compile(model)
        outputs = denoise(model, given, timesteps)
    assert len(made) == 2
    assert_same(outputs, denoise(deep(), given, timesteps))


def test_a_dense_mask_is_logged_from_a_whole_graph(caplog):
    name = "ChromaTransformer2DModel float mask"
    model, given = build(name), input_for(name)
    del model.transformer_blocks[:], model.single_transformer_blocks[1:]
    expected = step(model, given)
    sparse(model, exact_steps=0, exact_layers=0)
    assert_same(step(torch.compile(model, backend="eager", fullgraph=True), given), expected)
    assert caplog.text.count("because it has a dense mask") == 1
    torch._dynamo.reset()


def test_torch_compile_takes_a_tiled_model_whole():
    model, given = sparse(WAN), long_input(WAN)
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    assert_same(denoise(compiled, given, (900, 500)), denoise(sparse(WAN), given, (900, 500)))
    torch._dynamo.reset()


@mock.patch.dict(os.environ, NCCL_GRAPH_REGISTER="0")
def replayed(config, has_cache):
    model, given, outputs = sparse(WAN), long_input(WAN), []
    if has_cache:  # It never skips, and its hooks give each block a graph of its own.
        model.enable_cache(FirstBlockCacheConfig(threshold=0))
    if config:
        ringlet.enable_parallelism(model, config)
    with graphs_on_a_cpu() as replays:
        ringlet.compile(model)
        for timestep in TIMESTEPS:
            with model.cache_context("cond"):
                outputs.append(step(model, given, timestep))
    return outputs, len(replays), len(set(replays))


@pytest.mark.parametrize(("config", "has_cache"), [(None, False), (None, True), (Config(2), False)])
def test_each_kind_of_step_is_replayed_from_its_own_graph(ranks, config, has_cache, caplog):
    expected, blocks = denoise(sparse(WAN), long_input(WAN)), 1 + has_cache
    results = ranks(2).run(replayed, config, has_cache) if config else [replayed(None, has_cache)]
    for outputs, replays, graphs in results:
        assert_same(outputs, expected)
        assert (replays, graphs) == (6 * blocks, 2 * blocks)
    assert not caplog.text


def on_hopper(config=None, **options):
    """A Wan of 8 x 16 x 32 tokens, and its input."""
    torch.manual_seed(0)
    sizes = {"num_attention_heads": 4, "attention_head_dim": 128, "num_layers": 3}
    model = WanTransformer3DModel.from_config(build(WAN).config, **sizes)
    model = sparse(model.eval().cuda().bfloat16(), "hopper", 0.8, **options)
    if config:
        ringlet.enable_parallelism(model, config)
    given = input_for(WAN) | {"hidden_states": noise(2, 4, 8, 32, 64)}
    return model, {name: x.cuda().bfloat16() for name, x in given.items()}


def compiled_on_hopper(config, quantize):
    """The largest difference from one eager device."""
    expected = denoise(*on_hopper(quantize=quantize))
    model, given = on_hopper(config, quantize=quantize)
    ringlet.compile(model)
    outputs = denoise(model, given)
    with watching_attention() as plans:
        again = denoise(model, given)
    assert not plans
    assert all(again[n].equal(outputs[n]) for n in (2, 5))
    if config:
        dist.destroy_process_group()
    return max(map(oracle.relative_error, again, [x.double() for x in expected]))


@GPU
@pytest.mark.parametrize("quantize", [False, "always"])
def test_compiled_and_replayed_on_a_gpu(quantize, caplog):
    assert compiled_on_hopper(None, quantize) < 0.04 + 0.03 * bool(quantize)  # as `verify` allows
    assert not [x for x in caplog.messages if "CUDA graph" in x or "captures again" in x]


@GPU
@pytest.mark.parametrize("config", [Config(2), Config(1, 2), Config(2, 2)], ids=str)
def test_compiled_and_replayed_over_nccl(ranks, config):
    pool = ranks(config.ring_degree * config.ulysses_degree, "cuda")
    errors = pool.run(compiled_on_hopper, config, False)
    pool.close()
    assert max(errors) < 0.04


@GPU
def test_a_users_own_graph_needs_every_step_to_be_sparse():
    model, given = on_hopper()
    with pytest.raises(ringlet.UnsupportedError, match="exact_steps=0"):  # noqa: SIM117
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            step(model, given)
    expected, graph = (
        step(sparse(model, "hopper", 0.8, exact_steps=0), given),
        torch.cuda.CUDAGraph(),
    )
    with torch.cuda.graph(graph):
        output = step(model, given)
    graph.replay()
    assert output.equal(expected)
