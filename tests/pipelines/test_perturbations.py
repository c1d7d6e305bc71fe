"""The hooks with which guiders weaken a prediction do on shards what they do on the whole."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from diffusers import hooks
from diffusers.hooks import layer_skip, smoothed_energy_guidance_utils

import ringlet
from ringlet.diffusers import ContextParallelConfig as Config
from ringlet.diffusers.fallback import FALLBACK
from tests.support import denoisers
from tests.support.denoisers import input_for

FLUX, WAN, QWEN = "FluxTransformer2DModel", "WanTransformer3DModel", "QwenImageTransformer2DModel"
CHROMA, LTX = "ChromaTransformer2DModel", "LTXVideoTransformer3DModel"


def build(name):
    """diffusers' hooks ask for an attribute that FLUX's attention lacks."""
    model = denoisers.build(name)
    for layer in filter(lambda x: hasattr(x, "processor"), model.modules()):
        vars(layer).setdefault("is_cross_attention", False)
    return model


def drop(fqn, **options):
    config = hooks.LayerSkipConfig([0], fqn, dropout=0.4, **options)
    return lambda model: hooks.apply_layer_skip(model, config)


def blur(fqn):
    config = hooks.SmoothedEnergyGuidanceConfig([0], fqn)
    apply = smoothed_energy_guidance_utils._apply_smoothed_energy_guidance_hook
    return lambda model: apply(model, config, 1.0)


CASES = {
    "dropout of a block": (LTX, drop("transformer_blocks")),
    "dropout of text and of image": (FLUX, drop("transformer_blocks", skip_attention=False)),
    "dropout of joined streams": (FLUX, drop("single_transformer_blocks", skip_ff=False)),
    "dropout of padded text": (QWEN, drop("transformer_blocks", skip_attention=False)),
    "blur": (WAN, blur("blocks")),
    "blur of joined streams": (FLUX, blur("single_transformer_blocks")),
}


@torch.no_grad()
def perturbed(config=None, has_plan=True):
    outputs = {}
    for case, (name, add) in CASES.items():
        model = build(name)
        if config:
            ringlet.enable_parallelism(model, config, plan=None if has_plan else FALLBACK)
        add(model)
        torch.manual_seed(0)
        outputs[case] = model(**input_for(name, text=2 if name == QWEN else 7)).sample
    return outputs


@pytest.mark.parametrize(("config", "has_plan"), [(Config(3), True), (Config(1, 2), False)])
def test_dropout_and_blur_match(ranks, config, has_plan):
    expected = perturbed()
    for outputs in ranks(3 if has_plan else 2).run(perturbed, config, has_plan):
        torch.testing.assert_close(outputs, expected, rtol=0, atol=1e-5)


@torch.no_grad()
def skip_wherever_diffusers_looks_first(config=None):
    stacks = ["single_transformer_blocks", "transformer_blocks"]
    order = stacks[::-1] if config and dist.get_rank() else stacks  # as hash seeds have it
    model, names = build(FLUX), "_ALL_TRANSFORMER_BLOCK_IDENTIFIERS"
    with (
        mock.patch.object(layer_skip, names, order),
        mock.patch.object(smoothed_energy_guidance_utils, names, order),
    ):
        if config:
            ringlet.enable_parallelism(model, config)
        hooks.apply_layer_skip(model, hooks.LayerSkipConfig([1], skip_ff=False))
    return model(**input_for(FLUX)).sample


def test_with_fqn_auto_every_rank_picks_the_blocks_of_rank_0(ranks):
    expected = skip_wherever_diffusers_looks_first()
    for output in ranks(2).run(skip_wherever_diffusers_looks_first, Config(2)):
        torch.testing.assert_close(output, expected, rtol=0, atol=1e-5)


@torch.no_grad()
def blur_beside_padding(config=None):
    model, given = build(CHROMA), input_for(CHROMA)
    blur("single_transformer_blocks")(model)
    if config:
        ringlet.enable_parallelism(model, config)
        with pytest.raises(ringlet.UnsupportedError, match="Leave out the attention mask"):
            model(**given)
    return model(**given | {"attention_mask": None}).sample


def test_a_blur_that_would_spread_padded_text_is_refused_and_works_as_advised(ranks):
    for output in ranks(2).run(blur_beside_padding, Config(2)):
        torch.testing.assert_close(output, blur_beside_padding(), rtol=0, atol=1e-5)
