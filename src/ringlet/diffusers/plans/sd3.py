"""Stable Diffusion 3 and 3.5."""

from .model_plan import ModelPlan

SD3 = ModelPlan(
    split={
        "text": {"encoder_hidden_states": 1},
        "image": {"pos_embed:return": 1, "block_controlnet_hidden_states": 1},
    },
    gather={"image": {"proj_out:return": 1}},
    attention={
        "transformer_blocks.*.attn": "image + text",
        "transformer_blocks.*.attn2": "image",
    },
    processors=("JointAttnProcessor2_0", "FusedJointAttnProcessor2_0"),
)
