"""The processors that Ringlet replaces, and the variants of a class that its plan doesn't serve."""

import dataclasses
import importlib

import diffusers
import peft
import pytest
import torch
from diffusers.models.attention_processor import (
    PAGCFGHunyuanAttnProcessor2_0,
    PAGHunyuanAttnProcessor2_0,
)
from hypothesis import given as for_all
from hypothesis import settings
from hypothesis import strategies as st
from torch.utils._pytree import tree_leaves, tree_map

import ringlet
from ringlet.diffusers import ContextParallelConfig as Config
from ringlet.diffusers import plan_for
from ringlet.diffusers.plans import built_in_plan
from ringlet.diffusers.replacements.dispatching import Frames
from tests.support.cases import noise
from tests.support.denoisers import CASES, build, input_for, padding
from tests.support.denoisers.running import parallel, require

QWEN, ANIMATE = "QwenImage21Transformer2DModel", "WanAnimateTransformer3DModel"
ANIMATE_2, HIDREAM = "WanAnimate2Transformer3DModel", "HiDreamImageTransformer2DModel"
COGVIEW4, CACHED = "CogView4Transformer2DModel", " from its cache"


def assert_ranks_match(ranks, function, *args):
    expected = function(*args)
    for result in ranks(2).run(function, *args, Config(2)):
        torch.testing.assert_close(result, expected, rtol=0, atol=1e-5)


@settings(max_examples=30)
@for_all(st.integers(0, 20), st.integers(1, 20), st.integers(1, 7))
def test_frames_put_each_token_in_its_own_frame_and_back(start, tokens, size):
    places = torch.arange(start, start + tokens).expand(2, -1)[..., None, None]
    frames = Frames(start, tokens, size)
    batch = frames.as_batch(places)
    whole = torch.arange(frames.first * size, frames.stop * size).repeat(2).view_as(batch)
    assert torch.equal(frames.as_tokens(whole), places)
    assert torch.equal(frames.as_tokens(batch), places)


@torch.no_grad()
def fused_with_lora(name, config=None):
    model = build(name)
    if not diffusers.__version__.startswith("0.36"):  # It can't fuse the face adapter.
        model.fuse_qkv_projections()
    with parallel(model, config):
        layers = ["to_q", "to_k", "to_kv", "to_qkv"]
        model.add_adapter(peft.LoraConfig(r=2, target_modules=layers, init_lora_weights=False))
        return tree_leaves(model(**input_for(name)))


@pytest.mark.parametrize("name", [QWEN, ANIMATE, ANIMATE_2])
def test_a_replacement_honours_fused_projections_and_lora(ranks, name):
    require(name)
    assert_ranks_match(ranks, fused_with_lora, name)


@torch.no_grad()
def with_other_listed_processors(name, config=None):
    model, given = build(name), input_for(name)
    model.fuse_qkv_projections()
    if name == "HunyuanDiT2DModel":  # Its PAG pipeline sets these, and triples the batch.
        kinds = PAGHunyuanAttnProcessor2_0, PAGCFGHunyuanAttnProcessor2_0
        for block, kind in zip(model.blocks, kinds, strict=False):
            block.attn1.set_processor(kind())
        given = tree_map(lambda x: torch.cat([x] * 3) if len(x) == 2 else x, given)
    with parallel(model, config):
        return model(**given).sample


@pytest.mark.parametrize("name", ["AuraFlowTransformer2DModel", "HunyuanDiT2DModel"])
def test_fused_and_perturbed_processors_match(ranks, name):
    assert_ranks_match(ranks, with_other_listed_processors, name)


class Centering(torch.overrides.TorchFunctionMode):
    """It changes attention in a way that needs all of a call's queries."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        out = func(*args, **(kwargs or {}))
        attends = func is torch.nn.functional.scaled_dot_product_attention
        return out - out.mean(2, keepdim=True) if attends else out


@torch.no_grad()
def watched(name, config=None):
    model = build(name)
    with parallel(model, config), Centering():
        return model(**input_for(name)).sample


@pytest.mark.parametrize("name", [QWEN, QWEN + CACHED, ANIMATE])
def test_a_watcher_sees_a_replacements_whole_calls(ranks, name):
    require(name)
    assert_ranks_match(ranks, watched, name)


@torch.no_grad()
def compiled_blocks(name, config=None):
    model = build(name)
    with parallel(model, config):
        if config:
            model.transformer_blocks[1].compile(backend="eager", fullgraph=True)
        return model(**input_for(name)).sample


def test_a_step_from_the_cache_compiles(ranks):
    require(QWEN)
    assert_ranks_match(ranks, compiled_blocks, QWEN + CACHED)


@torch.no_grad()
def with_a_hook_that_mixes(config):
    model = build(HIDREAM)
    ringlet.enable_parallelism(model, config)
    norm = model.single_stream_blocks[0].block.norm1_i
    norm.register_forward_hook(lambda module, args, out: out - out.mean(1, keepdim=True))
    with pytest.raises(ringlet.UnsupportedError, match="norm1_i"):
        model(**input_for(HIDREAM))


def test_a_shard_that_joins_a_stream_twice_is_known_as_a_shard(ranks):
    ranks(2).run(with_a_hook_that_mixes, Config(2))


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        (ANIMATE, {"face_pixel_values": noise(2, 3, 9, 4, 4)}, "gives 4 latent frames"),
        (ANIMATE_2 + CACHED, {"origin_len": 5}, "allow 3 latent frames"),
        (ANIMATE_2 + CACHED, {"origin_area": (16, 16)}, "frames of 1 tokens"),
        (COGVIEW4, {"attention_mask": padding(7)}, "(?s)attention_mask is.*Leave it out"),
    ],
)
@torch.no_grad()
def test_input_that_does_not_fit_is_refused_and_the_next_call_works(name, changes, message):
    require(name)
    model = build(name)
    ringlet.enable_parallelism(model, Config())
    with pytest.raises((ValueError, ringlet.UnsupportedError), match=message):
        model(**input_for(name) | changes)
    assert tree_leaves(model(**input_for(name)))[0].isfinite().all()


def test_a_tensor_that_does_not_join_its_streams_is_refused():
    name = "FluxControlNetModel"
    model = build(name)
    plan = plan_for(model)
    split = plan.split | {"text + other": {"pos_embed:ids": 0}}
    ringlet.enable_parallelism(model, Config(), plan=dataclasses.replace(plan, split=split))
    with pytest.raises(ValueError, match=r"pos_embed:ids has shape \[22, 3\], but it should join"):
        model(**input_for(name))


@pytest.mark.parametrize(
    ("name", "processor"),
    [(QWEN, "QwenImage21FlexAttnProcessor"), (COGVIEW4, "CogView4TrainingAttnProcessor")],
)
def test_a_processor_that_packs_the_whole_sequence_has_no_plan(name, processor):
    require(name)
    model = build(name)
    kind = getattr(importlib.import_module(type(model).__module__), processor)
    next(x for x in model.modules() if hasattr(x, "processor")).set_processor(kind())
    assert built_in_plan(model) is None


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("Kandinsky5Transformer3DModel", {"attention_type": "nabla"}),
        ("AuraFlowTransformer2DModel", {"num_mmdit_layers": 0}),
    ],
)
def test_a_config_that_its_class_plan_does_not_suit_has_none(name, changes):
    require(name)
    assert built_in_plan(getattr(diffusers, name)(**CASES[name][1](7, 5)[0] | changes)) is None
