"""`sparsity` in a denoiser on one device: what is routed, what stays exact, and what is refused."""

import copy
import dataclasses
import io

import diffusers
import pytest
import torch
import torch.nn.functional as F

import ringlet
from ringlet import UnsupportedError
from ringlet.diffusers import ModelPlan, plan_for
from ringlet.diffusers.sparsity import sparse_of
from ringlet.diffusers.sparsity.known import GRIDS, MIX_IN_THEIR_TEXT
from ringlet.diffusers.sparsity.steps import StepCounter
from ringlet.diffusers.sparsity.tiles import Grid, tile_order
from tests.support import caching, ip_adapters, unplanned
from tests.support.denoisers import CASES, build, input_for, prompt
from tests.support.denoisers.running import require
from tests.support.sparse_models import (
    COGVIDEOX,
    WAN,
    assert_same,
    kinds_of_steps,
    long_input,
    routed,
    sparse,
    step,
)
from tests.support.wan import tiny_wan

FLUX, SD3 = "FluxTransformer2DModel", "SD3Transformer2DModel"
NO_SPARSE_STREAM = ("Ideogram4", "PRX", "QwenImage21", "WanAnimate2", "ZImageControlNet")


@pytest.mark.parametrize("name", CASES)
def test_every_plan_is_served_or_refused(name, caplog):
    """With one block of tokens, the router keeps all."""
    require(name)
    model, kind = build(name), CASES[name][0]
    if kind.startswith(NO_SPARSE_STREAM):
        with pytest.raises(UnsupportedError, match="no plan tells which attention"):
            sparse(model)
        return
    expected, outputs = step(model, input_for(name)), []
    options = {"exact_text": False} if kind in MIX_IN_THEIR_TEXT else {}
    sparse(model, exact_layers=0, **options)
    assert not routed(step, model, input_for(name))  # the first step
    sparse(model, exact_steps=0, exact_layers=0, **options)
    spans = routed(lambda: outputs.append(step(model, input_for(name))))
    assert spans or "because it has a dense mask" in caplog.text
    assert_same(outputs[0], expected)


@pytest.mark.parametrize(
    ("name", "spans"),
    [
        (WAN, [()]),
        (COGVIDEOX, [(0, 7)]),
        ("HunyuanVideoTransformer3DModel", [(15, 22)] * 3),
        ("LTX2VideoTransformer3DModel", [()]),
    ],
)
def test_the_text_the_first_block_and_cross_attention_stay_exact(name, spans):
    require(name)
    model, given = build(name), input_for(name)
    assert routed(step, sparse(model, exact_steps=0), given) == spans
    options = {"exact_steps": 0, "exact_layers": 0, "exact_text": False}
    assert routed(step, sparse(model, **options), given) == [()] * (len(spans) + 1)
    assert not routed(step, sparse(model, exact_steps=0, exact_layers=9), given)


def test_a_model_that_mixes_in_its_text_needs_leave_to_approximate_it():
    model = build("Lumina2Transformer2DModel")
    with pytest.raises(UnsupportedError, match="Pass exact_text=False"):
        sparse(model)
    given = input_for("Lumina2Transformer2DModel")
    assert kinds_of_steps(sparse(model, exact_text=False), given, [0, 0.02, 0.4, 0]) == "..S."


@pytest.mark.parametrize(("name", "spans"), [(FLUX, [(0, 7)] * 4), (SD3, [(15, 22), (), (15, 22)])])
def test_an_image_prompt_stays_exact(name, spans):
    model, _, load, prompted = ip_adapters.setting(name)
    load()
    expected = step(model, prompted())
    sparse(model, exact_steps=0, exact_layers=0)
    assert routed(step, model, prompted()) == spans
    assert_same(step(model, prompted()), expected)


def shifted(steps, shift):
    return [
        shift * x / (1 + (shift - 1) * x) for x in torch.linspace(1, 0, steps + 1)[:-1].tolist()
    ]


@pytest.mark.parametrize(
    ("steps", "shift", "exact"), [(50, 5, 10), (50, 3, 7), (4, 5, 1), (4, 1, 1), (64, 40, 10)]
)
def test_how_many_steps_are_exact_by_default(steps, shift, exact):
    counter = StepCounter(None)
    kinds = [counter.is_sparse(noise) for noise in shifted(steps, shift)]
    assert kinds == [False] * exact + [True] * (steps - exact)


@pytest.mark.parametrize(
    ("timesteps", "kinds"),
    [
        ([999, 999, 990, 990, 700, 700], "....SS"),
        ([999, 800, 600, 999, 800, 600], "..S..S"),
        ([999, 999, 800, 999, 800, 600], ".....S"),
        ([500, 999, 800, 600, 700, 400, 100], "...S..S"),
    ],
    ids=["guidance", "twice", "interrupted", "warmed up, and from an image"],
)
def test_steps_are_counted_from_the_timesteps(timesteps, kinds):
    assert kinds_of_steps(sparse(WAN, exact_steps=2), input_for(WAN), timesteps) == kinds


def test_timesteps_that_rise(caplog):
    mochi, rising = "MochiTransformer3DModel", [0, 20, 300, 900]
    assert kinds_of_steps(sparse(mochi), input_for(mochi), rising * 2) == "..SS..SS"
    assert not caplog.text
    assert kinds_of_steps(sparse(WAN), input_for(WAN), rising) == "...."
    assert "pass exact_steps=0" in caplog.text
    assert kinds_of_steps(sparse(WAN, exact_steps=0), input_for(WAN), rising) == "SSSS"


def test_a_second_expert_continues_the_count():
    pipeline = sparse(tiny_wan(), exact_steps=1)
    pipeline.set_progress_bar_config(disable=True)
    given = {"prompt_embeds": prompt(7)[:1], "negative_prompt_embeds": prompt(7)[1:]}
    given |= {"num_frames": 5, "height": 16, "width": 16, "num_inference_steps": 4}
    for _ in range(2):  # Three steps of two calls have one sparse layer each.
        assert len(routed(lambda: pipeline(**given, output_type="latent"))) == 6


@pytest.mark.parametrize("grid", [Grid(21, 45, 80), Grid(13, 30, 45, 226), Grid(1, 37, 53, 5)])
def test_each_block_is_a_compact_tile(grid):
    order = tile_order(grid)
    points = torch.cartesian_prod(*map(torch.arange, grid[:3]))
    assert order.sort().values.equal(torch.arange(len(points)))
    cuts = list(range(-grid.offset % 128 or 128, len(points), 128))
    sides = torch.stack([x.amax(0) - x.amin(0) + 1 for x in points[order].tensor_split(cuts)])
    assert sides.max() <= (18 if grid.frames == 1 else 10)  # Cubes would have 11.3 and 5.04.
    assert sides.prod(1).float().mean() < 2 * 128


@pytest.mark.parametrize("name", [x for x, (kind, _) in CASES.items() if kind in GRIDS])
def test_tiles_alone_change_nothing(name, caplog):
    require(name)
    model, given = build(name), input_for(name, side=50)
    expected = step(model, given)
    assert_same(step(sparse(model, exact_layers=9), given), expected)
    grid = sparse_of(model).settings()["the grid that is tiled"]
    if name == "HunyuanVideoTransformer3DModel from an image":
        assert grid is None and "find the first frame by its position" in caplog.text
    else:
        assert grid == ((1, 3, 50, 0) if name.startswith(SD3) else (3, 1, 50, 7 * ("Cog" in name)))


def test_the_router_gets_the_tokens_in_tiles(monkeypatch):
    """The untouched model is given an attention that tiles and routes by itself."""
    model, given = build(WAN), long_input(WAN)
    del model.blocks[1]
    exact, order = step(model, given), tile_order(Grid(3, 5, 27))

    def attend(query, key, value, **_):
        if key.shape != query.shape:
            return torch._C._nn.scaled_dot_product_attention(query, key, value)
        tiled = [x[:, :, order] for x in (query, key, value)]
        out = ringlet.attention(*tiled, layout="bhsd", sparsity=0.6, backend="reference")
        return out[:, :, order.argsort()]

    with monkeypatch.context() as patch:
        patch.setattr(F, "scaled_dot_product_attention", attend)
        expected = step(model, given)
    assert (expected - exact).abs().max() > 1e-2
    assert_same(step(sparse(model, exact_steps=0, exact_layers=0), given), expected)


def test_a_users_hook_sees_the_models_own_order(caplog):
    model, given, seen = build(WAN), long_input(WAN), []
    hook = model.blocks[0].register_forward_hook(lambda _, __, out: seen.append(out))
    step(model, given)
    assert routed(step, sparse(model, exact_steps=0), given)
    assert_same(seen[1], seen[0])
    assert "doesn't group its tokens into tiles" in caplog.text and "blocks.0" in caplog.text
    hook.remove()
    assert step(model, given).equal(step(sparse(WAN, exact_steps=0), given))


@pytest.mark.parametrize("cache", ["first_block_cache", "mag_cache", "sea_cache", "faster_cache"])
@torch.no_grad()
def test_a_cache_is_right_beside_tiles(cache):
    if not caching.has_cache(cache):
        pytest.skip(f"diffusers {diffusers.__version__} doesn't have it")
    models, given = [build(WAN), sparse(WAN, exact_layers=9)], input_for(WAN, side=50)
    for model in models:
        caching.enable_cache(model, cache)
    assert_same(*[caching.denoise(model, given, steps=4) for model in models])


def test_a_cache_does_not_outlast_the_order_of_its_tokens():
    model, given = sparse(WAN, exact_layers=9), input_for(WAN, side=50)
    expected = step(build(WAN), given)
    model.enable_cache(diffusers.FirstBlockCacheConfig(threshold=1e9))
    hooks = []
    for change in [
        lambda: None,
        lambda: hooks.append(model.blocks[1].register_forward_hook(lambda *_: None)),
        lambda: hooks[0].remove(),
        model.reset_attention_backend,
    ]:
        change()
        with model.cache_context("cond"):
            assert_same(step(model, given), expected)


def test_copies_keep_their_sparsity_and_undoing_it_leaves_nothing():
    model, given = build(WAN), long_input(WAN)
    exact, attributes = step(model, given), set(vars(model))
    expected, file = step(sparse(model, exact_steps=0), given), io.BytesIO()
    torch.save(model, file)
    twin = copy.deepcopy(model)
    assert_same(step(sparse(model, sparsity=0, exact_steps=0), given), exact)
    sparse(model).reset_attention_backend()
    assert step(model, given).equal(exact) and set(vars(model)) == attributes
    assert not any(x._forward_hooks or x._forward_pre_hooks for x in model.modules())
    for other in (twin, torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert step(other, given).equal(expected)


def test_a_model_without_a_plan_is_refused_until_it_gets_one():
    class Own(diffusers.WanTransformer3DModel):
        def forward(self, hidden_states, time, encoder_hidden_states):
            return super().forward(hidden_states, time, encoder_hidden_states)

    def run():
        with torch.no_grad():
            model(given["hidden_states"], given["timestep"], given["encoder_hidden_states"])

    model, given = Own.from_config(build(WAN).config), input_for(WAN)
    for each in (unplanned.build("small"), model):
        with pytest.raises(UnsupportedError, match=r"ModelPlan\(..., sparse="):
            sparse(each)
        assert not hasattr(each, "_ringlet_hooks")
    plan = ModelPlan(
        split={"clip": {"blocks.0:hidden_states": 1, "rope:return": 1}},
        gather={"clip": {"proj_out:return": 1}},
        attention={"blocks.*.attn1": "clip", "blocks.*.attn2": "clip <- words"},
        sparse=("clip",),
    )
    ringlet.enable_parallelism(model, ringlet.ContextParallelConfig(), plan=plan)
    with pytest.raises(ValueError, match=r"timestep is 'timestep'.*exact_steps=0"):
        sparse(model)
    sparse(model, exact_steps=0)
    with pytest.raises(UnsupportedError, match="no plan tells"):
        ringlet.enable_parallelism(model, ringlet.ContextParallelConfig())
    assert routed(run) == [()]
    plan = dataclasses.replace(plan, timestep="time")
    ringlet.enable_parallelism(model, ringlet.ContextParallelConfig(), plan=plan)
    ringlet.disable_parallelism(sparse(model, exact_steps=1))
    assert not routed(run)
    given["timestep"] = given["timestep"] / 2
    assert routed(run) == [()]


def test_a_users_processor_is_routed_in_the_models_own_order(caplog):
    class Own(type(build(WAN).blocks[0].attn1.processor)):
        def __call__(self, *args, **kwargs):
            return super().__call__(*args, **kwargs)

    model = sparse(WAN, exact_steps=0)
    model.blocks[1].attn1.set_processor(Own())
    assert routed(step, model, input_for(WAN)) == [()] and "has a Own" in caplog.text
    plan = dataclasses.replace(plan_for(model), processors=())
    ringlet.enable_parallelism(model, ringlet.ContextParallelConfig(), plan=plan)
    assert routed(step, model, input_for(WAN)) == [()]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"sparsity": 1}, ValueError, "sparsity is 1"),
        ({"exact_steps": 0.2}, TypeError, "exact_steps is 0.2. Pass a whole number"),
        ({"exact_layers": -1}, ValueError, "exact_layers is -1"),
        ({"exact_text": 512}, TypeError, "exact_text is 512. Pass True or False"),
        ({"backend": "torch_flash"}, UnsupportedError, "can't skip blocks. Use 'auto'"),
    ],
)
def test_bad_options_leave_the_model_as_it_was(options, error, message):
    model = sparse(WAN, exact_steps=0)
    with pytest.raises(error, match=message):
        sparse(model, **options)
    assert routed(step, model, input_for(WAN)) == [()]


def test_gradients_and_a_bare_forward_are_refused():
    model, given = sparse(WAN), input_for(WAN)
    with pytest.raises(UnsupportedError, match=r"torch.no_grad\(\).*again without sparsity"):
        model(**given)
    with pytest.raises(RuntimeError, match=r"called as model\(...\)"), torch.no_grad():
        model.forward(**given)
    assert_same(step(model, given), step(build(WAN), given))
    sparse(model, sparsity=0)(**given).sample.sum().backward()
    assert model.proj_out.weight.grad.any()
