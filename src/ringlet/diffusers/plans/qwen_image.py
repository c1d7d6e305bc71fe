"""Qwen-Image, its ControlNet, and Qwen-Image 2.1."""

from dataclasses import replace

from ..internals import VERSION
from .model_plan import ModelPlan

QWEN_IMAGE = ModelPlan(
    split={
        "text": {"transformer_blocks.0:encoder_hidden_states": 1, "pos_embed:return.1": 0},
        "image": {
            "hidden_states": 1,
            "pos_embed:return.0": 0,
            "controlnet_block_samples": 1,
            "transformer_blocks.*:modulate_index": 1,
        },
    },
    gather={"image": {"return": 1}},
    attention={"transformer_blocks.*.attn": "text + image"},
    # diffusers 0.36 takes the mask, and ignores it.
    padding={"encoder_hidden_states_mask": "text"} if VERSION > (0, 36) else {},
    processors=("QwenDoubleStreamAttnProcessor2_0",),
    whole=("txt_norm", "txt_in"),
    may_be_padded=("text",),  # A prompt can be six tokens, and RoPE fails on none.
    sparse=("image",),
)

QWEN_IMAGE_CONTROLNET = replace(
    QWEN_IMAGE,
    split={**QWEN_IMAGE.split, "image": {**QWEN_IMAGE.split["image"], "controlnet_cond": 1}},
    gather={"image": {"controlnet_blocks.*:return": 1}},
)

# Text and pictures are one sequence. With a K/V cache, later steps have only the last picture.
QWEN_IMAGE_21 = ModelPlan(
    split={
        "tokens": {
            "transformer_blocks.0:hidden_states": 1,
            "transformer_blocks.*:rotary_emb": 0,
            "transformer_blocks.*:target_token_mask": 0,
            "norm_out:target_token_mask": 0,
        }
    },
    gather={"tokens": {"proj_out:return": 1}},
    attention={"transformer_blocks.*.attn": "tokens"},
    processors=("QwenImage21AttnProcessor",),
    whole=("img_in", "txt_in", "pos_embed"),
)
