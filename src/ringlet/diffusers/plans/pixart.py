"""PixArt."""

from .model_plan import ModelPlan

PIXART = ModelPlan(
    split={"image": {"pos_embed:return": 1}},
    gather={"image": {"proj_out:return": 1}},
    attention={
        "transformer_blocks.*.attn1": "image",
        "transformer_blocks.*.attn2": "image <- text",
    },
    padding={"attention_mask": "image", "encoder_attention_mask": "text"},
    processors=("AttnProcessor2_0", "FusedAttnProcessor2_0"),
    whole=("caption_projection",),
    sparse=("image",),
)
