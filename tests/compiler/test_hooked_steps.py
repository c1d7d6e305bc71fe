"""Beneath a cache's or a guider's hooks, blocks stay compiled, and are replayed one by one."""

import contextlib
import functools
import itertools
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from diffusers import hooks

import ringlet
from ringlet import ContextParallelConfig as Config
from ringlet.compiler import _compiled, uncompile_model
from tests.support import caching, flux, oracle
from tests.support.caching import enable_cache, has_cache
from tests.support.cases import GPU
from tests.support.denoisers import build, input_for
from tests.support.graphs import graphs_on_a_cpu
from tests.support.watching import watching_attention

WAN, QWEN = "WanTransformer3DModel", "QwenImageTransformer2DModel"
FLUX = "FluxTransformer2DModel"
PIXART, FIRST_BLOCK = "PixArtTransformer2DModel", "first_block_cache"


@contextlib.contextmanager
def counting_graphs():
    """Lists that gain Dynamo's graphs, as they are compiled and as they run."""
    made, run = [], []

    def backend(graph, inputs, **options):
        made.append(graph)
        return lambda *args: run.append(graph) or graph(*args)

    _compiled.cache_clear()
    noting = mock.patch("torch.compile", functools.partial(torch.compile, backend=backend))
    with noting, torch.no_grad():
        yield made, run
    _compiled.cache_clear()
    torch._dynamo.reset()


@torch.no_grad()
def untouched(name, cache, given, **options):
    model = build(name)
    if cache:
        enable_cache(model, cache, **options)
    return caching.denoise(model, given)


def in_every_order(config):
    results = []
    with counting_graphs() as (_, run):
        steps = [
            ringlet.compile,
            functools.partial(enable_cache, name=FIRST_BLOCK),
            functools.partial(ringlet.enable_parallelism, config=config),
        ]
        for order in itertools.permutations(steps):
            model = build(WAN)
            for step in order:
                step(model)
            output = caching.denoise(model, input_for(WAN), steps=4)
            results.append((output, len(run)))
            run.clear()
        uncompile_model(model)
        caching.denoise(model, input_for(WAN), steps=1)
        assert not run
    return results


def test_a_cached_model_keeps_its_compiled_blocks_in_any_order(ranks):
    expected = untouched(WAN, FIRST_BLOCK, input_for(WAN))[:4]
    for output, graphs_run in itertools.chain(*ranks(2).run(in_every_order, Config(1, 2))):
        torch.testing.assert_close(output, expected, rtol=0, atol=1e-5)
        assert graphs_run == 4 + 2  # The second block is skipped twice.


def test_a_cache_on_attention_is_not_compiled_again_for_each_step():
    model, given = build(WAN), input_for(WAN)
    expected = untouched(WAN, "faster_cache", given, is_guidance_distilled=True)
    with counting_graphs() as (made, run):
        enable_cache(model, "faster_cache", is_guidance_distilled=True)
        ringlet.compile(model)
        counts = []
        output = caching.denoise(model, given, lambda: counts.append(len(made)))
    torch.testing.assert_close(output, expected, rtol=0, atol=1e-5)
    assert counts[0] == counts[-1] == 3  # for all blocks: attention, and what is before and after
    assert any("attention" in str(graph.graph) for graph in run)


def guided_step(model, given, **options):
    """As a guider does."""
    plain = model(**given).sample
    hooks.apply_layer_skip(model, hooks.LayerSkipConfig([0], **options))
    weak = model(**given).sample
    hooks.HookRegistry.check_if_exists_or_initialize(model).remove_hook("layer_skip_hook")
    return plain, weak


def test_hooks_that_come_and_go_are_not_compiled_again():
    model, given = build(PIXART), input_for(PIXART)
    del model.transformer_blocks[1]
    perturbed = {"skip_attention": False, "skip_ff": False, "skip_attention_scores": True}
    with counting_graphs() as (made, run):
        steps = [functools.partial(guided_step, model, given, **perturbed)]
        steps.append(functools.partial(guided_step, model, given, skip_attention=False))
        expected, counts = [step() for step in steps], []
        ringlet.compile(model)
        for _ in range(3):
            run.clear()
            torch.testing.assert_close([step() for step in steps], expected, rtol=0, atol=1e-5)
            counts.append(len(made))
    assert counts[1] == counts[2] and len(run) >= 4


@torch.no_grad()
@pytest.mark.parametrize("cache", list(filter(has_cache, [FIRST_BLOCK, "mag_cache"])))
def test_blocks_are_replayed_beneath_a_cache_and_the_whole_step_after_it(cache, caplog):
    """The cache keeps blocks' outputs, and attention reads a mask that no block is given."""
    model, given = build(QWEN), input_for(QWEN)
    other = given | {"encoder_hidden_states_mask": given["encoder_hidden_states_mask"].flip(0)}
    ringlet.set_attention_backend(model, "reference")
    enable_cache(model, cache)
    ringlet.compile(model)
    with graphs_on_a_cpu() as replays:
        for each in (given, other, input_for(QWEN, side=3), given):
            replays.clear()
            output = caching.denoise(model, each)
            torch.testing.assert_close(output, untouched(QWEN, cache, each), rtol=0, atol=1e-5)
        _, second = dict.fromkeys(replays)
        assert 1 < replays.count(second) < caching.STEPS
        graphs = [
            x
            for block in model._compiled_call_impl._blocks.values()
            for x in block._graphs.values()
        ]
        assert len(graphs) == 4 and len({x._inputs[0].data_ptr() for x in graphs}) == 2
        model.disable_cache()
        replays.clear()
        output = caching.denoise(model, given)
    torch.testing.assert_close(output, untouched(QWEN, None, given), rtol=0, atol=1e-5)
    assert len(replays) == caching.STEPS - 1 and len(set(replays)) == 1
    assert "without a CUDA graph" not in caplog.text


@torch.no_grad()
def replayed_in_parallel(config):
    model = build(FLUX)
    ringlet.enable_parallelism(model, config)
    ringlet.compile(model)
    enable_cache(model, FIRST_BLOCK)
    with graphs_on_a_cpu() as replays, mock.patch.dict(os.environ, NCCL_GRAPH_REGISTER="0"):
        outputs = [caching.denoise(model, unmasked(text)) for text in (7, 6)]
    return outputs, len(set(replays))


def unmasked(text):
    return input_for(FLUX, text=text) | {"joint_attention_kwargs": None}


def test_a_blocks_graph_holds_its_collectives_and_knows_the_whole_length(ranks):
    """Rank 0 has three tokens of either text."""
    expected = [untouched(FLUX, FIRST_BLOCK, unmasked(text)) for text in (7, 6)]
    for outputs, graphs in ranks(2).run(replayed_in_parallel, Config(1, 2)):
        torch.testing.assert_close(outputs, expected, rtol=0, atol=1e-5)
        assert graphs == 2 * 4


@torch.no_grad()
def test_the_graph_of_a_plain_call_outlasts_a_guiders_hooks(caplog):
    model, given = build(WAN), input_for(WAN)
    expected = guided_step(build(WAN), given)
    ringlet.compile(model)
    with graphs_on_a_cpu() as replays:
        for _ in range(4):
            replays.clear()
            outputs = guided_step(model, given)
            torch.testing.assert_close(outputs, expected, rtol=0, atol=1e-5)
    assert len(replays) == 2  # the plain call, and the block that isn't skipped
    assert "captures again" not in caplog.text


@torch.no_grad()
def cached_over_nccl(config):
    model = flux.transformer().cuda().bfloat16()
    del model.single_transformer_blocks[:]
    given = flux.step_input(model)
    ringlet.enable_parallelism(model, config)
    plain = caching.denoise(model, given)
    enable_cache(model, FIRST_BLOCK)
    with watching_attention() as plans:
        eager = caching.denoise(model, given)
    assert caching.STEPS + 1 < len(plans) < 2 * caching.STEPS  # Some steps skip the second block.
    ringlet.compile(model)
    first = caching.denoise(model, given)
    with watching_attention() as plans:
        replayed = caching.denoise(model, given)
    assert not plans and replayed.equal(first)
    model.disable_cache()
    caching.denoise(model, given, steps=2)
    with watching_attention() as plans:
        whole = caching.denoise(model, given)
    assert not plans
    dist.destroy_process_group()  # It would wait for ever, if the graphs were still there.
    return [oracle.relative_error(a, b.double()) for a, b in ((replayed, eager), (whole, plain))]


@GPU
@pytest.mark.parametrize("config", [Config(2), Config(1, 2)], ids=["ring", "ulysses"])
def test_a_compiled_cache_over_nccl(ranks, config):
    pool = ranks(2, "cuda")
    errors = pool.run(cached_over_nccl, config)
    pool.close()
    assert max(itertools.chain(*errors)) < 2 * torch.finfo(torch.bfloat16).eps
