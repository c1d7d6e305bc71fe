"""Z-Image and Lumina 2. They refine the image alone, then pack it with the caption."""

from .model_plan import ModelPlan

# A ControlNet borrows the refiner, and adds to the image between its blocks. So each of them takes
# and returns the whole image, whichever model calls it.
Z_IMAGE = ModelPlan(
    split={
        "image": {
            "noise_refiner.*:x": 1,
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
    gather={"image": {"noise_refiner.*:return": 1}, "tokens": {"all_final_layer.*:return": 1}},
    attention={
        "noise_refiner.*.attention": "image",
        "layers.*.attention": "tokens",
        "context_refiner": None,
        "siglip_refiner": None,
    },
    processors=("ZSingleStreamAttnProcessor",),
    may_change_length=("image",),
    whole=("all_x_embedder", "cap_embedder"),
    sparse=("tokens",),
    timestep="1 - t",
)

# Its blocks pass on a stack of all their results. One variant also refines the image with
# `control_layers`, and RoPE tells each block which of the two sequences it has.
Z_IMAGE_CONTROLNET = ModelPlan(
    split={
        "image": {
            "control_noise_refiner.0:x": 1,
            "control_noise_refiner.0:c": 1,
            "control_noise_refiner.*:freqs_cis": 1,
        },
        "tokens": {
            "control_layers.*:freqs_cis": 1,
            "control_layers.0:x": 1,
            "control_layers.0:c": 1,
        },
    },
    gather={
        "image": {"control_noise_refiner.-1:return": -2},
        "tokens": {"control_layers.-1:return": -2},
    },
    attention={
        "control_noise_refiner.*.attention": "image",
        "control_layers.*.attention": "tokens",
        "noise_refiner": None,
        "context_refiner": None,
    },
    processors=Z_IMAGE.processors,
    may_change_length=("tokens",),
    whole=("control_all_x_embedder", *Z_IMAGE.whole),
    borrowed=("noise_refiner", "context_refiner"),
)

LUMINA2 = ModelPlan(
    split={
        "image": {"noise_refiner.0:hidden_states": 1, "noise_refiner.*:image_rotary_emb": 1},
        "tokens": {"layers.0:hidden_states": 1, "layers.*:image_rotary_emb": 1},
    },
    gather={"image": {"noise_refiner.-1:return": 1}, "tokens": {"norm_out:return": 1}},
    attention={"noise_refiner.*.attn": "image", "layers.*.attn": "tokens", "context_refiner": None},
    processors=("Lumina2AttnProcessor2_0",),
    whole=("rope_embedder", "x_embedder", "time_caption_embed"),
    sparse=("tokens",),
    timestep="1 - timestep",
)
