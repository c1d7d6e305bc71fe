"""Qwen-Image, its ControlNet, and Qwen-Image 2.1."""

import diffusers
import torch

from tests.support.cases import noise

from .inputs import HEADS, TEXT_WIDTH, TIMESTEP, padding, prompt, residuals
from .registry import case


@case("QwenImageTransformer2DModel")
def qwen_image(text, side):
    config = {**HEADS, "in_channels": 4, "out_channels": 1, "num_layers": 2}
    config |= {"joint_attention_dim": TEXT_WIDTH, "axes_dims_rope": (4, 6, 6)}
    given = {"hidden_states": noise(2, 3 * side, 4), "encoder_hidden_states": prompt(text)}
    given |= {"encoder_hidden_states_mask": padding(text), "timestep": TIMESTEP}
    given |= {"img_shapes": [[(1, 3, side)]] * 2, "controlnet_block_samples": residuals(3 * side)}
    if diffusers.__version__.startswith("0.36"):
        given["txt_seq_lens"] = [text] * 2
    return config, given


@case("QwenImageTransformer2DModel", "editing")
def qwen_image_editing(text, side):
    config, given = qwen_image(text, side)
    return config | {"zero_cond_t": True}, given | {
        "img_shapes": [[(1, 1, side), (1, 2, side)]] * 2
    }


@case("QwenImageControlNetModel")
def qwen_image_controlnet(text, side):
    config, given = qwen_image(text, side)
    del given["controlnet_block_samples"]
    return config, given | {"controlnet_cond": noise(2, 3 * side, 4, seed=4)}


@case("QwenImage21Transformer2DModel")
def qwen_image_21(text, side):
    """Text, a picture of 8 tokens, one more word, and the target. A slot is four tokens."""
    config = {**HEADS, "in_channels": 4, "out_channels": 4, "num_layers": 2}
    config |= {"context_in_dim": TEXT_WIDTH, "axes_dims_rope": (4, 6, 6)}
    slots = [False] * (text + 1) + [True, True, False] + [True] * side
    return config, {
        "hidden_states": noise(2, 8 + 4 * side, 4),
        "encoder_hidden_states": prompt(text + 4),
        "encoder_hidden_states_mask": padding(text + 4),
        "timestep": TIMESTEP,
        "img_shapes": [[(1, 2, 4), (1, 2, 2 * side)]] * 2,
        "img_mask": torch.tensor([slots] * 2),
    }


@case("QwenImage21Transformer2DModel", "from its cache")
def qwen_image_21_cached(text, side):
    from diffusers.models.transformers.transformer_qwenimage21 import QwenImage21KVCache

    config, given = qwen_image_21(text, side)
    cache = QwenImage21KVCache(2)
    for seed, layer in enumerate(cache.layer_caches):
        layer.store(*noise(2, 2, text + 10, 3, 16, seed=seed))
    return config, given | {"kv_cache": cache, "kv_cache_mode": "cached"}
