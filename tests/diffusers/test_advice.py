"""Doing what an error advises ends the error."""

import dataclasses
import io
import pickle

import diffusers
import pytest
import torch
from diffusers.models.transformers.transformer_flux import (
    FluxAttnProcessor,
    FluxIPAdapterAttnProcessor,
)

import ringlet
from ringlet.diffusers import ContextParallelConfig as Config
from ringlet.diffusers import plan_for
from tests.support.denoisers import WIDTH, build, input_for
from tests.support.flux import draw, tiny_pipeline

FLUX, WAN, SD3 = "FluxTransformer2DModel", "WanTransformer3DModel", "SD3Transformer2DModel"


class AlsoToAPrompt(FluxAttnProcessor):
    def __call__(self, attn, hidden_states, *args):
        heads = hidden_states.unflatten(2, (attn.heads, -1)).transpose(1, 2)
        torch.nn.functional.scaled_dot_product_attention(heads, heads[:, :, :1], heads[:, :, :1])


class OwnAdapter(FluxIPAdapterAttnProcessor):
    pass


def with_an_image_prompt(config=None):
    pipeline = tiny_pipeline()
    if config:
        model = pipeline.transformer
        model.transformer_blocks[0].attn.set_processor(OwnAdapter(WIDTH, 8))
        names = ("FluxAttnProcessor", "OwnAdapter", "AlsoToAPrompt")
        listing = dataclasses.replace(plan_for(model), processors=names)
        for plan in (None, listing):
            with pytest.raises(ringlet.UnsupportedError, match="unload_ip_adapter") as refusal:
                ringlet.enable_parallelism(pipeline, config, plan=plan)
            assert "processors" not in str(refusal.value)
        pipeline.unload_ip_adapter()
        ringlet.enable_parallelism(pipeline, config, plan=listing)
        model.set_attn_processor(AlsoToAPrompt())
        with pytest.raises(ringlet.UnsupportedError, match="A processor attends to 1 keys"):
            draw(pipeline)
        model.set_attn_processor(FluxAttnProcessor())
    return draw(pipeline, steps=1)


def with_a_stochastic_scheduler(config=None):
    pipeline = tiny_pipeline()
    pipeline.scheduler = diffusers.FlowMatchEulerDiscreteScheduler(stochastic_sampling=True)
    if config:
        ringlet.enable_parallelism(pipeline, config)
        torch.manual_seed(torch.distributed.get_rank())
        with pytest.raises(ValueError, match=r"torch\.manual_seed\(seed\) on every rank"):
            draw(pipeline, steps=3)
    torch.manual_seed(5)
    return draw(pipeline, steps=3)


@torch.no_grad()
def with_layers_skipped(config=None):
    """Hooks that were added before parallelism may be on different blocks."""
    model = build(FLUX)

    def skip(fqn):
        diffusers.hooks.apply_layer_skip(model, diffusers.LayerSkipConfig([0], fqn, False))

    if config:
        ringlet.enable_parallelism(model, config)
        skip("transformer_blocks" if torch.distributed.get_rank() else "single_transformer_blocks")
        with pytest.raises(ValueError, match="set `fqn` in a LayerSkipConfig"):
            model(**input_for(FLUX))
        diffusers.hooks.HookRegistry(model).remove_hook("layer_skip_hook")
    skip("transformer_blocks")
    return model(**input_for(FLUX)).sample


@torch.no_grad()
def with_a_layer_on_diffusers_backend(config=None):
    model = build(WAN)
    if config:
        ringlet.enable_parallelism(model, config)
        model.blocks[0].attn1.set_attention_backend("native")
        with pytest.raises(ringlet.UnsupportedError, match="`set_attention_backend` on the whole"):
            model(**input_for(WAN))
        model.set_attention_backend("native")
    return model(**input_for(WAN)).sample


@torch.no_grad()
def with_a_processor_out_of_reach(config=None):
    name = "PixArtTransformer2DModel"
    model, processors = build(name), diffusers.models.attention_processor
    if config:
        ringlet.enable_parallelism(model, config)
        model.set_attn_processor(processors.AttnProcessor())
        with pytest.raises(ringlet.UnsupportedError, match="Use AttnProcessor2_0"):
            model(**input_for(name))
        model.set_attn_processor(processors.AttnProcessor2_0())
    return model(**input_for(name)).sample


@torch.no_grad()
def with_diffusers_own_plan(config=None):
    model, given = build(FLUX), input_for(FLUX)
    if config:
        ringlet.enable_parallelism(model, config, plan=model._cp_plan)
        with pytest.raises(
            ringlet.UnsupportedError, match=r"Write a ringlet\.diffusers\.ModelPlan"
        ):
            model(**given)
        ringlet.enable_parallelism(model, config, plan=plan_for(model))
    return model(**given).sample


@torch.no_grad()
def pickled_while_parallel(config=None):
    model = build(SD3)
    if config:
        ringlet.enable_parallelism(model, config)
        model(**input_for(SD3))
        with pytest.raises(pickle.PicklingError, match=r"state_dict\(\), or call ringlet\.disable"):
            saved(model)
        assert saved(model.state_dict())
        ringlet.disable_parallelism(model)
        model = torch.load(io.BytesIO(saved(model)), weights_only=False)
    return model(**input_for(SD3)).sample


@pytest.mark.parametrize(
    "story",
    [
        with_an_image_prompt,
        with_a_stochastic_scheduler,
        with_layers_skipped,
        with_a_layer_on_diffusers_backend,
        with_a_processor_out_of_reach,
        with_diffusers_own_plan,
        pickled_while_parallel,
    ],
)
def test_the_advice_works(ranks, story):
    expected = story()
    for result in ranks(2).run(story, Config(1, 2)):
        torch.testing.assert_close(result, expected, rtol=0, atol=1e-4)


def saved(model):
    torch.save(model, file := io.BytesIO())
    return file.getvalue()
