"""Stable Diffusion 3 and 3.5, their ControlNets, and AuraFlow."""

from dataclasses import replace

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
    sparse=("image",),
)

SD3_CONTROLNET = replace(
    SD3,
    split={
        "text": {"encoder_hidden_states": 1},
        "image": {"transformer_blocks.0:hidden_states": 1},
    },
    gather={"image": {"controlnet_blocks.*:return": 1}},
    may_be_absent=("text",),  # in those of 3.5 Large
    whole=("pos_embed", "pos_embed_input"),
)

AURAFLOW = ModelPlan(
    split={
        "text": {"joint_transformer_blocks.0:encoder_hidden_states": 1},  # with its registers
        "image": {"pos_embed:return": 1},
    },
    gather={"image": {"proj_out:return": 1}},
    attention={
        "joint_transformer_blocks.*.attn": "text + image",
        "single_transformer_blocks.*.attn": "text + image",
    },
    processors=("AuraFlowAttnProcessor2_0", "FusedAuraFlowAttnProcessor2_0"),
    whole=("context_embedder",),
    sparse=("image",),
)
