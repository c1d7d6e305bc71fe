"""What replaces or observes torch's attention still does so on Ringlet."""

import contextlib
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from diffusers.hooks import LayerSkipConfig, apply_layer_skip
from torch.overrides import TorchFunctionMode

import ringlet
from ringlet.diffusers import ContextParallelConfig as Config
from tests.support import oracle
from tests.support.denoisers import available, build, input_for
from tests.support.watching import watching_attention

FLUX, QWEN = "FluxTransformer2DModel", "QwenImageTransformer2DModel"
SD3, PIXART = "SD3Transformer2DModel", "PixArtTransformer2DModel"
HELIOS, CHROMA = "HeliosTransformer3DModel", "ChromaTransformer2DModel"
SDPA = F.scaled_dot_product_attention


def centred(query, key, value, *args, **kwargs):
    """It depends on all the tokens and on their order, and passes the call on."""
    return SDPA(query - query.mean(2, keepdim=True), key, value, *args, **kwargs).roll(1, 2)


def by_hand(query, key, value, attn_mask=None, **kwargs):
    scores = query @ key.mT
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, 0, -1e9)
    return (scores if attn_mask is None else scores + attn_mask).div(8).softmax(-1) @ value


class Replacing(TorchFunctionMode):
    def __init__(self, function):
        super().__init__()
        self.function, self.styles = function, []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is SDPA:
            self.styles.append(len(args))
        return (self.function if func is SDPA else func)(*args, **(kwargs or {}))


def patched(function):
    return mock.patch.object(F, "scaled_dot_product_attention", function)


def prepared(name, config):
    model = build(name)
    if config == "backend":
        ringlet.set_attention_backend(model, "reference")
    elif config:
        ringlet.enable_parallelism(model, config)
    return model


def under_watchers(name, config=None):
    model, given, outputs = prepared(name, config), input_for(name), []
    mode = Replacing(centred)
    for watchers in ([mode], [patched(centred)], [Replacing(by_hand), patched(centred)]):
        with contextlib.ExitStack() as stack, watching_attention() as plans:
            for watcher in watchers:
                stack.enter_context(watcher)
            outputs.append(model(**given).sample)
        assert bool(plans) == (config is not None and len(watchers) == 1)
    assert F.scaled_dot_product_attention is SDPA
    sum(out.square().mean() for out in outputs).backward()
    gradients = torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])
    return torch.stack(outputs).detach(), gradients, mode.styles


@pytest.mark.parametrize("name", [QWEN, SD3, PIXART, HELIOS, CHROMA])
def test_modes_and_patches_see_what_they_would_without_ringlet(ranks, name):
    if not available(name):
        pytest.skip("this diffusers doesn't have it")
    expected, gradients, styles = under_watchers(name)
    on_one_device = [under_watchers(name, "backend")]
    config = Config(2) if name == QWEN else Config(1, 2)
    for results in (on_one_device, ranks(2).run(under_watchers, name, config)):
        for outputs, _, seen in results:
            assert oracle.relative_error(outputs, expected) < 1e-5 and seen == styles
        average = sum(shares for _, shares, _ in results) / len(results)
        assert oracle.relative_error(average, gradients) < 1e-5


@torch.no_grad()
def skip_scores_compiled(config=None):
    model, given = prepared(PIXART, config), input_for(PIXART)
    scores = {"skip_attention": False, "skip_attention_scores": True, "skip_ff": False}
    if config:
        model.transformer_blocks[0].attn1.compile(fullgraph=True, backend="eager")
    before = model(**given).sample
    apply_layer_skip(model, LayerSkipConfig([0], "transformer_blocks", **scores))
    return before, model(**given).sample


def test_skipping_the_scores_reaches_a_layer_that_is_already_compiled(ranks):
    expected = skip_scores_compiled()
    assert oracle.relative_error(*expected) > 0.01
    for outputs in ranks(2).run(skip_scores_compiled, Config(1, 2)):
        torch.testing.assert_close(outputs, expected, rtol=0, atol=1e-5)


@torch.no_grad()
def test_ringlets_own_function_as_a_patch_leaves_the_model_on_its_backend():
    for name in (FLUX, SD3):
        model = build(name)
        ringlet.set_attention_backend(model, "hopper")
        with patched(ringlet.scaled_dot_product_attention), torch.device("cpu"):
            with pytest.raises(ringlet.UnsupportedError, match="hopper"):
                model(**input_for(name))
            assert F.scaled_dot_product_attention is ringlet.scaled_dot_product_attention


@torch.no_grad()
def watch_where_positions_are_unknown(config=None):
    model, given = build(FLUX), input_for(FLUX)
    given = {k: x for k, x in given.items() if not k.startswith(("controlnet", "joint"))}
    if config:
        ringlet.enable_parallelism(model, config, plan=model._cp_plan)
    with Replacing(SDPA):
        observed = model(**given).sample
    if config:
        with Replacing(centred), pytest.raises(ringlet.UnsupportedError, match="Use a ringlet"):
            model(**given)
        ringlet.enable_parallelism(model, config, plan=ringlet.diffusers.plan_for(model))
        alone = Replacing(SDPA) if torch.distributed.get_rank() else contextlib.nullcontext()
        with alone, pytest.raises(ValueError, match="what watches torch's attention"):
            model(**given)
    with Replacing(centred):
        return observed, model(**given).sample


def test_a_watcher_that_cannot_be_served_is_refused_and_the_advice_works(ranks):
    expected = watch_where_positions_are_unknown()
    for outputs in ranks(2).run(watch_where_positions_are_unknown, Config(2)):
        torch.testing.assert_close(outputs, expected, rtol=0, atol=1e-5)
