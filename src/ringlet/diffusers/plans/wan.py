"""Wan and its descendants: VACE, ChronoEdit and Helios."""

from dataclasses import replace

from .model_plan import ModelPlan

WAN = ModelPlan(
    split={
        "video": {
            "blocks.0:hidden_states": 1,
            "rope:return": 1,
            "timestep": 1,
            "vace_blocks.*:hidden_states": 1,
            "vace_blocks.0:control_hidden_states": 1,
        }
    },
    gather={"video": {"proj_out:return": 1}},
    attention={
        "blocks.*.attn1": "video",
        "blocks.*.attn2": "video <- text",
        "vace_blocks.*.attn1": "video",
        "vace_blocks.*.attn2": "video <- text",
    },
    processors=("WanAttnProcessor",),
    whole=(
        "patch_embedding",
        "vace_patch_embedding",
        "condition_embedder.text_embedder",
        "condition_embedder.image_embedder",
    ),
)

HELIOS = replace(
    WAN,
    split={
        "video": {
            "blocks.0:hidden_states": 1,
            "blocks.*:temb": 1,
            "blocks.*:rotary_emb": 1,
            "blocks.*:original_context_length": "last",
        }
    },
    gather={"video": {"norm_out:hidden_states": 1}},  # It cuts the history off.
    processors=("HeliosAttnProcessor",),
    whole=(
        "patch_embedding",
        "patch_short",
        "patch_mid",
        "patch_long",
        "condition_embedder",
        "proj_out",
    ),
)
