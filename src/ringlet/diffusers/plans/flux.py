"""FLUX.1."""

from .model_plan import ModelPlan

FLUX = ModelPlan(
    streams={
        "text": {"encoder_hidden_states": 1, "txt_ids": -2},
        "image": {
            "hidden_states": 1,
            "img_ids": -2,
            "controlnet_block_samples": 1,
            "controlnet_single_block_samples": 1,
        },
    },
    output=("image", 1),
    processors=("FluxAttnProcessor",),
)
