"""Wan and its descendants: VACE, ChronoEdit, Helios, the two Animates and SkyReels V2."""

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
    sparse=("video",),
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

# The face adapter's processor finds each token's frame itself, and its keys stay whole.
WAN_ANIMATE = replace(
    WAN,
    attention={**WAN.attention, "face_adapter.*": "video"},
    processors=(*WAN.processors, "WanAnimateFaceBlockAttnProcessor"),
    whole=(
        *WAN.whole,
        "pose_patch_embedding",
        "motion_encoder",
        "face_encoder",
        *[f"face_adapter.*.{name}" for name in ("pre_norm_kv", "to_k", "to_v", "to_kv", "norm_k")],
    ),
)

WAN_ANIMATE_2 = ModelPlan(
    split={"video": {"blocks.0:hidden_states": 1}},
    gather={"video": {"head:return": 1}},
    attention={"blocks.*.self_attn": "video", "blocks.*.cross_attn": "video <- text"},
    processors=("WanAnimate2AttnProcessor", "WanAnimate2CrossAttnProcessor"),
    whole=("patch_embedding", "text_embedding", "img_emb"),
)

# With diffusion forcing, the forward itself scales the last norm by a timestep for each token.
SKYREELS_V2 = replace(
    WAN,
    split={"video": {"blocks.0:hidden_states": 1, "rope:return": 1, "blocks.*:temb": (2, 4)}},
    gather={"video": {"blocks.-1:return": 1}},
    processors=("SkyReelsV2AttnProcessor",),
    whole=("patch_embedding", "condition_embedder", "norm_out", "proj_out"),
)
