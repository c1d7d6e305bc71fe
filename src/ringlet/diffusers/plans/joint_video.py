"""The video models whose attention joins text and video: Hunyuan, Mochi, CogVideoX and others."""

from dataclasses import replace

from .model_plan import ModelPlan

_TEXT = {"transformer_blocks.0:encoder_hidden_states": 1}
_VIDEO = {"transformer_blocks.0:hidden_states": 1, "rope:return": 0}

HUNYUAN_VIDEO = ModelPlan(
    split={
        "text": _TEXT,
        "video": {
            **_VIDEO,
            "transformer_blocks.*:num_tokens": "first",
            "single_transformer_blocks.*:num_tokens": "first",
        },
    },
    gather={"video": {"proj_out:return": 1}},
    attention={
        "transformer_blocks.*.attn": "video + text",
        "single_transformer_blocks.*.attn": "video + text",
        "context_embedder": None,
    },
    processors=("HunyuanVideoAttnProcessor2_0",),
    whole=("x_embedder", "image_embedder", "context_embedder_2"),
    sparse=("video",),
)

HUNYUAN_VIDEO_15 = replace(
    HUNYUAN_VIDEO, processors=("HunyuanVideo15AttnProcessor2_0",), may_be_empty=("text",)
)

PAN2 = ModelPlan(
    split={"text": _TEXT, "video": _VIDEO},
    gather={"video": {"proj_out:return": 1}},
    attention={"transformer_blocks.*.attn": "video + text", "context_refiner": None},
    processors=("PAN2AttnProcessor",),
    whole=("x_embedder", "context_embedder"),
    may_be_empty=("text",),
    sparse=("video",),
)

MOCHI = replace(
    PAN2,
    attention={"transformer_blocks.*.attn1": "video + text", "time_embed": None},
    processors=("MochiAttnProcessor2_0",),
    whole=("patch_embed",),
    timestep="1000 - timestep",
)

COGVIDEOX = ModelPlan(
    split={
        "text": _TEXT,
        "video": {"transformer_blocks.0:hidden_states": 1, "image_rotary_emb": 0},
    },
    gather={"video": {"proj_out:return": 1}},
    attention={"transformer_blocks.*.attn1": "text + video"},
    processors=("CogVideoXAttnProcessor2_0", "FusedCogVideoXAttnProcessor2_0"),
    whole=("patch_embed", "embedding_dropout"),
    may_be_empty=("text",),
    sparse=("video",),
)

EASYANIMATE = replace(
    COGVIDEOX,
    split={
        "text": _TEXT,
        "video": {"transformer_blocks.0:hidden_states": 1, "rope_embedding:return": 0},
    },
    processors=("EasyAnimateAttnProcessor2_0",),
    whole=("text_proj", "text_proj_t5"),
)
