"""Qwen-Image."""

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
)
