"""CogView3 Plus and CogView4."""

from dataclasses import replace

from .model_plan import ModelPlan

COGVIEW4 = ModelPlan(
    split={
        "text": {"transformer_blocks.0:encoder_hidden_states": 1},
        "image": {"transformer_blocks.0:hidden_states": 1, "rope:return": 0, "image_rotary_emb": 0},
    },
    gather={"image": {"proj_out:return": 1}},
    attention={"transformer_blocks.*.attn1": "text + image"},
    processors=("CogView4AttnProcessor",),
    may_be_empty=("text",),
    refuse=("attention_mask",),  # Its processor makes it a bias of the shard's size.
    whole=("patch_embed",),
    sparse=("image",),
)

COGVIEW3_PLUS = replace(COGVIEW4, processors=("CogVideoXAttnProcessor2_0",))
