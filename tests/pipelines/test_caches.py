"""With a step cache, the ranks skip the steps that one process skips, and get its results."""

import contextlib
import dataclasses
import io
import types
from unittest import mock

import diffusers
import peft
import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st

import ringlet
from ringlet.diffusers import ContextParallelConfig as Config
from ringlet.diffusers import plan_for
from ringlet.diffusers.caches.cache_adapter import means_over_ranks
from ringlet.diffusers.fallback import FALLBACK
from tests.support import caching, denoisers
from tests.support.caching import enable_cache, has_cache, in_step, latents_of_tokens, step_input
from tests.support.cases import noise
from tests.support.denoisers import build, input_for
from tests.support.wan import film, tiny_wan

FLUX, WAN, QWEN = "FluxTransformer2DModel", "WanTransformer3DModel", "QwenImageTransformer2DModel"
FLUX2, LTX = "Flux2Transformer2DModel", "LTXVideoTransformer3DModel"
COGVIDEOX, PIXART = "CogVideoXTransformer3DModel", "PixArtTransformer2DModel"
HUNYUAN = "HunyuanVideoTransformer3DModel"
FIRST_BLOCK, MAG, SEA, FASTER = "first_block_cache", "mag_cache", "sea_cache", "faster_cache"
OF_TOKENS, DISTILLED = {"raw_vision_callback": latents_of_tokens}, {"is_guidance_distilled": True}

FIRST_BLOCK_CASES = [(name, FIRST_BLOCK, {}) for name in (FLUX, WAN, QWEN)]
WAN_CASES = [(WAN, cache, {}) for cache in (FIRST_BLOCK, MAG, SEA, FASTER)]
OTHER_CASES = [
    (QWEN, MAG, {}),
    (FLUX2, MAG, {}),
    (FLUX, SEA, OF_TOKENS),
    (QWEN, FASTER, DISTILLED),
    (HUNYUAN, FIRST_BLOCK, {}),
    (COGVIDEOX, FASTER, {"tensor_format": "BFCHW"}),
    (PIXART, FASTER, {"tensor_format": "BCHW"}),  # Its padding masks are halved with the batch.
]


def caches_flux2():
    registry = diffusers.hooks._helpers.TransformerBlockRegistry
    registry._register()
    return any(kind.__name__.startswith("Flux2") for kind in registry._registry)


NEEDS_FLUX2 = pytest.mark.skipif(not caches_flux2(), reason="diffusers has no cache for FLUX.2 yet")


def needs(cache):
    return pytest.mark.skipif(not has_cache(cache), reason=f"diffusers has no {cache} yet")


def spy_on_last_block(model):
    """A list that gains the [batch, tokens] of each call of its attention."""
    block = [x for name, x in model.named_children() if name.endswith("blocks")][-1][-1]
    layer, calls = next(x for x in block.children() if hasattr(x, "processor")), []

    def forward(hidden_states, *args, **kwargs):
        calls.append(list(hidden_states.shape[:2]))
        return type(layer).forward(layer, hidden_states, *args, **kwargs)

    layer.forward = forward
    return calls


def request(model, given, calls):
    """The outputs, and what the last block got in each step: zeros if it was skipped."""
    seen = []

    def note():
        seen.append(calls.pop() if calls else [0, 0])

    return caching.denoise(model, given, note), torch.tensor(seen)


@torch.no_grad()
def cached(cases, config=None, plan=None):
    """Every other cache is enabled before parallelism."""
    results = {}
    for index, (name, cache, options) in enumerate(cases):
        model = build(name)
        calls = spy_on_last_block(model)
        if index % 2:
            enable_cache(model, cache, **options)
        if config:
            ringlet.enable_parallelism(model, config, plan=plan)
        if not index % 2:
            enable_cache(model, cache, **options)
        results[name, cache] = request(model, input_for(name, text=3 if name == QWEN else 7), calls)
    return results


def assert_as_in_one_process(results, expected, is_sharded=True):
    for case, (output, seen) in expected.items():
        assert 1 < seen[:, 0].count_nonzero() < caching.STEPS, case
        for result in results:
            torch.testing.assert_close(result[case][0], output, rtol=0, atol=1e-5, msg=str(case))
            assert result[case][1][:, 0].equal(seen[:, 0]), case
        tokens = sum(result[case][1][:, 1] for result in results)
        assert tokens.equal(seen[:, 1] * (1 if is_sharded else len(results))), case


def available(cases):
    return [case for case in cases if has_cache(case[1]) and (case[0] != FLUX2 or caches_flux2())]


@pytest.mark.parametrize(
    ("cases", "config", "plan"),
    [
        (OTHER_CASES, Config(2), None),
        (WAN_CASES, Config(1, 3), None),
        (FIRST_BLOCK_CASES, Config(2, 2), None),
        (WAN_CASES[::2], Config(1, 2), "fallback"),
    ],
    ids=["ring", "ulysses", "unified", "fallback"],
)
def test_ranks_skip_what_one_process_skips(ranks, cases, config, plan):
    cases, pool = available(cases), ranks(config.ring_degree * config.ulysses_degree)
    results = pool.run(without_a_plan if plan else cached, cases, config)
    assert_as_in_one_process(results, cached(cases), is_sharded=not plan)


def without_a_plan(cases, config):
    return cached(cases, config, FALLBACK)


@torch.no_grad()
def decide(residuals, thresholds, config=None, dtype=torch.float32):
    """Whether the second step is computed, if these are the first block's residuals."""
    model, steps, decisions = build(LTX).to(dtype), iter(residuals * len(thresholds)), []
    tokens = residuals[0].shape[1]
    given = input_for(LTX) | {"num_frames": 1, "width": tokens, "timestep": torch.ones(2, 1)}
    given |= {"hidden_states": torch.zeros(2, tokens, 4, dtype=dtype)}
    given["encoder_hidden_states"] = given["encoder_hidden_states"].to(dtype)
    model.proj_in.bias.zero_()

    def first_block(hidden_states, **_):
        residual = next(steps)
        if config:
            residual = ringlet.Sharding(config, tokens).split(residual, 1)
        return hidden_states + residual.to(dtype)

    model.transformer_blocks[0].forward = first_block
    calls = spy_on_last_block(model)
    if config:
        ringlet.enable_parallelism(model, config)
    for threshold in thresholds:
        model.enable_cache(diffusers.FirstBlockCacheConfig(threshold))
        for step in range(2):
            calls.clear()
            with in_step(model, step):
                model(**given)
        decisions.append(bool(calls))
        model.disable_cache()
    return decisions


def test_a_threshold_between_the_true_mean_and_the_mean_of_the_ranks_means(ranks):
    before = torch.ones(2, 15, denoisers.WIDTH)
    after = torch.cat(
        [before[:, :7], 2 * before[:, 7:]], 1
    )  # Rank 1 has 8 tokens, and they change.
    arguments = [before, after], [0.49, (8 / 15 + 1 / 2) / 2, 0.54]
    assert decide(*arguments) == [True, True, False]
    assert ranks(2).run(decide, *arguments, Config(2)) == [[True, True, False]] * 2


def test_a_threshold_that_only_rounding_to_bf16_crosses(ranks):
    before = torch.ones(2, 15, denoisers.WIDTH)
    after = torch.cat([before[:, :7], 2 * before[:, 7:]], 1)
    arguments = [before, after], [0.534, 0.536]  # 8 / 15 is 0.5333, and in bf16 0.5352.
    assert decide(*arguments, dtype=torch.bfloat16) == [True, False]
    assert ranks(2).run(decide, *arguments, Config(2), torch.bfloat16) == [[True, False]] * 2


@torch.no_grad()
def with_padded_text(thresholds, config=None):
    """Its blocks take text and image as one sequence. Returns residuals and a count."""
    model, given, residuals = build(FLUX2), input_for(FLUX2, text=1), []
    del model.transformer_blocks[:]
    calls = spy_on_last_block(model)
    if config:
        plan = dataclasses.replace(plan_for(model), may_be_padded=("text",), may_be_empty=())
        ringlet.enable_parallelism(model, config, plan=plan)
    for threshold in thresholds:
        model.enable_cache(diffusers.FirstBlockCacheConfig(threshold))
        [hook] = model.single_transformer_blocks[0]._diffusers_hook.hooks.values()
        for step in (0, 3):
            with in_step(model, step):
                model(**step_input(given, step))
                residuals.append(hook.state_manager.get_state().head_block_residual)
        model.disable_cache()
    return residuals, len(calls)


@NEEDS_FLUX2
def test_tokens_that_only_pad_a_shard_do_not_count(ranks):
    (before, after), _ = with_padded_text([0])
    change = ((after - before).abs().mean() / before.abs().mean()).item()
    for _, computed in ranks(3).run(with_padded_text, [change - 1e-4, change + 1e-4], Config(3)):
        assert computed == 2 + 1


@settings(max_examples=20)
@given(st.lists(st.integers(0, 9), min_size=1, max_size=5).filter(any), st.integers(0, 99))
def test_the_mean_over_any_shards_is_that_of_the_whole(counts, seed):
    whole = noise(2, sum(counts), 3, seed=seed)
    rows = []
    noting = types.SimpleNamespace(gather_all=lambda x: rows.append(x) or torch.stack(rows))
    means = [means_over_ranks(noting, shard) for shard in whole.split(counts, 1)]
    torch.testing.assert_close(means[-1], whole.double().mean()[None], rtol=0, atol=1e-6)


@torch.no_grad()
def with_input_that_differs_by_rounding(cache, config, plan):
    """Each threshold lies between the ranks' own figures, so only one decision keeps them alive."""
    model, given = build(WAN), input_for(WAN)
    calls = spy_on_last_block(model)
    ringlet.enable_parallelism(model, config, plan=FALLBACK if plan else None)
    enable_cache(model, cache)
    leader = model if cache == SEA else model.blocks[0]
    [hook] = leader._diffusers_hook.hooks.values()
    getattr(hook, "config", hook).threshold = 1e-5
    for step in range(2):
        with in_step(model, 0), contextlib.ExitStack() as stack:
            if cache == SEA:
                where = {"step_index": step, "num_inference_steps": 9, "sigma": 0.5}
                stack.enter_context(model.cache_context("cond", **where))
            scale = 1 + 1e-3 * step * dist.get_rank()
            model(**given | {"hidden_states": given["hidden_states"] * scale})
    return len(calls)


@pytest.mark.parametrize(
    ("cache", "plan", "computed"),
    [(FIRST_BLOCK, "fallback", 2), pytest.param(SEA, None, 1, marks=needs(SEA))],
)
def test_ranks_with_whole_tensors_do_not_diverge_by_rounding(ranks, cache, plan, computed):
    assert (
        ranks(2).run(with_input_that_differs_by_rounding, cache, Config(2), plan) == [computed] * 2
    )


@torch.no_grad()
def calibrate(name, config=None):
    model = build(name)
    if config:
        ringlet.enable_parallelism(model, config)
    enable_cache(model, MAG, calibrate=True)
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        caching.denoise(model, input_for(name))
    return [float(x) for x in printed.getvalue().split("[")[-1].strip("]\n").split(",")]


@needs(MAG)
@pytest.mark.parametrize("name", [WAN, pytest.param(FLUX2, marks=NEEDS_FLUX2)])
def test_magcache_calibrates_as_in_one_process(ranks, name):
    first, second = ranks(2).run(calibrate, name, Config(1, 2))
    assert first == second == pytest.approx(calibrate(name), abs=1e-6)
    assert len(set(first)) == caching.STEPS


@torch.no_grad()
def serve_requests(config=None):
    model, results = build(WAN), {}
    calls = spy_on_last_block(model)
    enable_cache(model, FIRST_BLOCK)
    with in_step(model, 0):  # What it keeps here is whole.
        model(**input_for(WAN))
    calls.clear()
    if config:
        ringlet.enable_parallelism(model, config)
    else:
        model._reset_stateful_cache()
    results["first"] = request(model, input_for(WAN), calls)
    torch.manual_seed(1)
    model.add_adapter(peft.LoraConfig(target_modules=["to_v"], init_lora_weights=False))
    results["another size, with a LoRA"] = request(model, input_for(WAN, text=5, side=3), calls)
    model.disable_cache()
    assert request(model, input_for(WAN, side=1), calls)[1].all()
    cpu = torch.device("cpu")
    with mock.patch("torch.accelerator.current_accelerator", return_value=cpu):  # for 0.36
        model.enable_group_offload(cpu, cpu, offload_type="block_level", num_blocks_per_group=1)
    enable_cache(model, FIRST_BLOCK)
    results["offloaded"] = request(model, input_for(WAN), calls)
    with in_step(model, 0):  # What it keeps here is a shard.
        model(**input_for(WAN))
    ringlet.disable_parallelism(model)
    if not config:
        model._reset_stateful_cache()
    hook = model.blocks[0]._diffusers_hook.hooks["fbc_leader_block_hook"]
    assert "_should_compute_remaining_blocks" not in vars(hook)
    return results, caching.denoise(model, input_for(WAN))


def test_a_cache_comes_and_goes_between_requests_of_different_sizes(ranks):
    expected, alone = serve_requests()
    results = ranks(2).run(serve_requests, Config(1, 2))
    assert_as_in_one_process([result for result, _ in results], expected)
    assert all(output.equal(alone) for _, output in results)


@torch.no_grad()
def change_size_without_a_reset(cache, config=None):
    """From 15 tokens to 14, only rank 1's shard changes its length. The text changes for FLUX."""
    model, outputs = build(FLUX), []
    if config:
        ringlet.enable_parallelism(model, config)
    enable_cache(model, cache, **(OF_TOKENS if cache == SEA else {}))
    for step, text in enumerate((7, 6, 6)):
        with in_step(model, step):
            outputs.append(model(**step_input(input_for(FLUX, text=text), step)).sample)
        if cache == FIRST_BLOCK and step == 0 and not config:
            model._reset_stateful_cache()  # diffusers would fail.
    return outputs


@pytest.mark.parametrize(
    "cache", [pytest.param(x, marks=needs(x)) for x in (FIRST_BLOCK, MAG, SEA)]
)
def test_a_text_whose_new_length_only_one_rank_sees(ranks, cache):
    expected = change_size_without_a_reset(cache)
    for outputs in ranks(2).run(change_size_without_a_reset, cache, Config(2)):
        torch.testing.assert_close(outputs, expected, rtol=0, atol=1e-5)


@torch.no_grad()
def with_unlike_caches(config=None):
    model = build(WAN)
    if config:
        ringlet.enable_parallelism(model, config)
        for threshold in (0.1, None):  # Rank 1 has another threshold, and then no cache.
            if own := threshold if dist.get_rank() else 0.2:
                model.enable_cache(diffusers.FirstBlockCacheConfig(own))
            with in_step(model, 0), pytest.raises(ValueError, match="settings of FBCHeadBlockHook"):
                model(**input_for(WAN))
            if own:
                model.disable_cache()
    enable_cache(model, FIRST_BLOCK)
    return caching.denoise(model, input_for(WAN), steps=2)


@torch.no_grad()
def with_a_stale_residual(config=None):
    model = build(WAN)
    if config:
        ringlet.enable_parallelism(model, config)
        enable_cache(model, MAG)
        with in_step(model, 0):
            model(**input_for(WAN, side=4))
            with pytest.raises(ValueError, match="`disable_cache` and `enable_cache`"):
                model(**input_for(WAN))
        model.disable_cache()
    enable_cache(model, MAG)
    return caching.denoise(model, input_for(WAN), steps=2)


@torch.no_grad()
def with_frames_that_are_gathered_too_late(config=None):
    model = build(FLUX)
    if config:
        enable_cache(model, FASTER)
        with pytest.raises(ringlet.UnsupportedError, match="is_guidance_distilled=True"):
            ringlet.enable_parallelism(model, config)
        model.disable_cache()
        ringlet.enable_parallelism(model, config)
    enable_cache(model, FASTER, **DISTILLED)
    return caching.denoise(model, input_for(FLUX), steps=2)


@torch.no_grad()
def with_a_plan_that_splits_after_the_first_block(config=None):
    model = build(WAN)
    if config:
        video = {"blocks.1:hidden_states": 1, "blocks.1:rotary_emb": 1}
        attention = {"blocks.0": None, "blocks.1.attn1": "video", "blocks.1.attn2": "video <- text"}
        plan = dataclasses.replace(plan_for(model), split={"video": video}, attention=attention)
        ringlet.enable_parallelism(model, config, plan=plan)
        enable_cache(model, FIRST_BLOCK)
        with in_step(model, 0), pytest.raises(ringlet.UnsupportedError, match="`disable_cache`"):
            model(**input_for(WAN))
        model.disable_cache()
    return model(**input_for(WAN)).sample


@pytest.mark.parametrize(
    "story",
    [
        with_unlike_caches,
        pytest.param(with_a_stale_residual, marks=needs(MAG)),
        with_frames_that_are_gathered_too_late,
        with_a_plan_that_splits_after_the_first_block,
    ],
)
def test_what_is_refused_works_as_advised(ranks, story):
    expected = story()
    for result in ranks(2).run(story, Config(1, 2)):
        torch.testing.assert_close(result, expected, rtol=0, atol=1e-5)


@torch.no_grad()
def test_fastercache_halves_a_padding_mask_with_only_a_backend_set():
    models = build(PIXART), build(PIXART)
    ringlet.set_attention_backend(models[0], "reference")
    for model in models:
        enable_cache(model, FASTER, tensor_format="BCHW")
    outputs = [caching.denoise(model, input_for(PIXART)) for model in models]
    torch.testing.assert_close(*outputs, rtol=0, atol=1e-5)


def film_with_a_cache(config=None):
    pipeline = tiny_wan()
    pipeline.register_to_config(boundary_ratio=None)
    calls = spy_on_last_block(pipeline.transformer)
    if config:
        ringlet.enable_parallelism(pipeline, config)
    pipeline.transformer.enable_cache(diffusers.FirstBlockCacheConfig(threshold=10.0))
    return film(pipeline), len(calls)


def test_a_pipeline_with_guidance(ranks):
    expected = film_with_a_cache()
    assert expected[1] == 2  # once for each branch
    for result in ranks(2).run(film_with_a_cache, Config(2)):
        torch.testing.assert_close(result, expected, rtol=0, atol=1e-5)
