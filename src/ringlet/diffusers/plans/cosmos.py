"""Cosmos."""

from .model_plan import ModelPlan

COSMOS = ModelPlan(
    split={
        "video": {
            "transformer_blocks.0:hidden_states": 1,
            "rope:return": 0,
            "learnable_pos_embed:return": 1,
            "block_controlnet_hidden_states": 1,
            "transformer_blocks.*:embedded_timestep": (1, 3),
            "transformer_blocks.*:temb": (1, 3),
            "norm_out:embedded_timestep": (1, 3),
            "norm_out:temb": (1, 3),
        }
    },
    gather={"video": {"proj_out:return": 1}},
    attention={
        "transformer_blocks.*.attn1": "video",
        "transformer_blocks.*.attn2": "video <- text",
    },
    processors=("CosmosAttnProcessor2_0", "CosmosAttnProcessor2_5"),
    whole=("patch_embed", "time_embed"),
    sparse=("video",),
)
