"""FLUX 1 to 3, its ControlNet, and its descendants: Chroma, LongCat-Image, Ovis and Bria."""

from dataclasses import replace

import torch

from .model_plan import ModelPlan

FLUX = ModelPlan(
    split={
        "text": {"encoder_hidden_states": 1, "txt_ids": -2},
        "image": {
            "hidden_states": 1,
            "img_ids": -2,
            "controlnet_block_samples": 1,
            "controlnet_single_block_samples": 1,
        },
    },
    gather={"image": {"return": 1}},
    attention={
        "transformer_blocks.*.attn": "text + image",
        "single_transformer_blocks.*.attn": "text + image",
    },
    processors=("FluxAttnProcessor",),
    may_be_empty=("text", "image"),
    sparse=("image",),
)

FLUX2 = replace(
    FLUX,
    processors=("Flux2AttnProcessor", "Flux2ParallelSelfAttnProcessor"),
    refuse=("kv_cache", "kv_cache_mode"),
)

# Chroma adds a float mask to the scores, which hides no key, so that one has to stay dense.
CHROMA = replace(
    FLUX,
    padding={"attention_mask": ("text + image", torch.bool)},
    whole=("distilled_guidance_layer",),
)

LONGCAT_IMAGE = replace(FLUX, processors=("LongCatImageAttnProcessor",))
OVIS_IMAGE = replace(FLUX, processors=("OvisImageAttnProcessor",))
BRIA = replace(FLUX, processors=("BriaAttnProcessor",))
BRIA_FIBO = replace(
    FLUX,
    split={**FLUX.split, "text": {**FLUX.split["text"], "text_encoder_layers": -2}},
    processors=("BriaFiboAttnProcessor", "BriaAttnProcessor"),
)

# A union of ControlNets puts a token for its mode before the text, so the text is split after that.
FLUX_CONTROLNET = replace(
    FLUX,
    split={
        "text": {"transformer_blocks.0:encoder_hidden_states": 1},
        "image": {"hidden_states": 1, "controlnet_x_embedder:return": 1},
        "text + image": {"pos_embed:return": 0},
    },
    gather={"image": {"controlnet_blocks.*:return": 1, "controlnet_single_blocks.*:return": 1}},
    whole=("context_embedder", "controlnet_mode_embedder", "input_hint_block"),
)

FLUX3 = ModelPlan(
    split={
        "text": {"encoder_hidden_states": 1, "txt_ids": -2},
        "image": {"hidden_states": 1, "img_ids": -2},
        "reference": {"image_cond_hidden_states": 1, "image_cond_ids": -2},
    },
    gather={"image": {"return": 1}},
    attention={
        "txt_mode_blocks.*.attn": "text",
        "mode_blocks.image.*.attn": "image",
        "mode_blocks.image_cond.*.attn": "reference",
        "single_transformer_blocks.*.attn": "text + image + reference",
    },
    processors=("Flux3AttnProcessor",),
    may_be_padded=("text", "reference"),  # Each first attends to itself alone.
    may_be_absent=("reference",),
    sparse=("image", "reference"),
)
