"""HunyuanImage, and the earlier HunyuanDiT with its ControlNet."""

from .model_plan import ModelPlan

HUNYUAN_IMAGE = ModelPlan(
    split={
        "text": {"transformer_blocks.0:encoder_hidden_states": 1},
        "image": {"transformer_blocks.0:hidden_states": 1, "rope:return": 0},
    },
    gather={"image": {"proj_out:return": 1}},
    attention={
        "transformer_blocks.*.attn": "image + text",
        "single_transformer_blocks.*.attn": "image + text",
        "context_embedder": None,
    },
    processors=("HunyuanImageAttnProcessor",),
    whole=("x_embedder", "context_embedder_2"),
    sparse=("image",),
)

HUNYUAN_DIT = ModelPlan(
    split={"image": {"pos_embed:return": 1, "image_rotary_emb": 0, "controlnet_block_samples": 1}},
    gather={"image": {"proj_out:return": 1, "controlnet_blocks.*:return": 1}},
    attention={
        "blocks.*.attn1": "image",
        "blocks.*.attn2": "image <- text",
        "time_extra_emb": None,
    },
    processors=(
        "HunyuanAttnProcessor2_0",
        "FusedHunyuanAttnProcessor2_0",
        "PAGHunyuanAttnProcessor2_0",
        "PAGCFGHunyuanAttnProcessor2_0",
    ),
    whole=("text_embedder",),
    sparse=("image",),
)
