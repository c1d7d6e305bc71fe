"""MiniMax H3, for video and for images. Text, pictures and sound are one sequence."""

from .model_plan import ModelPlan

MINIMAX_H3 = ModelPlan(
    split={
        "tokens": {
            "transformer_blocks.0:hidden_states": 1,
            "rope:return": 0,
            "transformer_blocks.*:adaln_indices": 0,
            "norm_out:timestep_indices": 0,
        }
    },
    gather={
        "tokens": {"proj_out:return": 1, "audio_proj_out:return": 1, "pdd_proj_out.*:return": 1}
    },
    attention={"transformer_blocks.*.attn": "tokens", "token_refiner": None},
    processors=("MiniMaxH3AttnProcessor", "MiniMaxH3ImageAttnProcessor"),
    whole=("proj_in", "audio_proj_in", "context_embedder"),
    sparse=("tokens",),
    timestep="1 - timestep",
)
