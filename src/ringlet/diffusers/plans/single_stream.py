"""Image models with one kind of block: Ideogram 4, Krea 2 and PRX."""

from .model_plan import ModelPlan

# Its mask, which it builds from the whole `segment_ids`, is dense.
IDEOGRAM4 = ModelPlan(
    split={
        "tokens": {
            "hidden_states": 1,
            "encoder_hidden_states": 1,
            "timestep": 1,
            "position_ids": 1,
            "indicator": 1,
        }
    },
    gather={"tokens": {"return": 1}},
    attention={"layers.*.attention": "tokens"},
    processors=("Ideogram4AttnProcessor",),
)

KREA2 = ModelPlan(
    split={"tokens": {"transformer_blocks.0:hidden_states": 1, "position_ids": 0}},
    gather={"tokens": {"transformer_blocks.-1:return": 1}},  # The text is then cut off.
    attention={"transformer_blocks.*.attn": "tokens", "text_fusion": None},
    processors=("Krea2AttnProcessor",),
    whole=("img_in", "txt_in", "final_layer"),
    sparse=("tokens",),
)

PRX = ModelPlan(
    split={
        "text": {"encoder_hidden_states": 1},
        "image": {"img_in:return": 1, "pe_embedder:ids": 1},
    },
    gather={"image": {"final_layer:return": 1}},
    attention={"blocks.*.attention": "image <- text + image"},
    padding={"attention_mask": "text"},
    processors=("PRXAttnProcessor2_0",),
    may_be_empty=("text",),
)
