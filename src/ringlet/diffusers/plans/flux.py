"""FLUX.1, FLUX.2 and Chroma."""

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
