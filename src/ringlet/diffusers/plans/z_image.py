"""Z-Image. It refines the image alone, then packs it with the caption into a new sequence."""

from .model_plan import ModelPlan

Z_IMAGE = ModelPlan(
    split={
        "image": {
            "noise_refiner.0:x": 1,
            "noise_refiner.*:freqs_cis": 1,
            "noise_refiner.*:noise_mask": 1,
        },
        "tokens": {
            "layers.0:x": 1,
            "layers.*:freqs_cis": 1,
            "layers.*:noise_mask": 1,
            "all_final_layer.*:noise_mask": 1,
            "controlnet_block_samples": 1,
        },
    },
    gather={"image": {"noise_refiner.-1:return": 1}, "tokens": {"all_final_layer.*:return": 1}},
    attention={
        "noise_refiner.*.attention": "image",
        "layers.*.attention": "tokens",
        "context_refiner": None,
        "siglip_refiner": None,
    },
    processors=("ZSingleStreamAttnProcessor",),
    whole=("all_x_embedder", "cap_embedder"),
)
