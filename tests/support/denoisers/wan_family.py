"""Wan and its descendants."""

import functools

import torch

from tests.support.cases import noise

from .inputs import (
    HEADS,
    TEXT_WIDTH,
    TIMESTEP,
    WIDTH,
    prompt,
    video,
)
from .registry import case


@case("WanTransformer3DModel")
def wan(text, side):
    config = {**HEADS, "in_channels": 4, "out_channels": 4, "text_dim": TEXT_WIDTH}
    config |= {"freq_dim": 16, "ffn_dim": 32, "num_layers": 2}
    given = {"hidden_states": video(side), "encoder_hidden_states": prompt(text)}
    return config, given | {"timestep": 1000 * TIMESTEP}


@case("WanTransformer3DModel", "from an image")
@case("ChronoEditTransformer3DModel")
def wan_from_an_image(text, side):
    config, given = wan(512, side)
    return config | {"image_dim": 8, "added_kv_proj_dim": WIDTH}, given | {
        "encoder_hidden_states_image": noise(2, text, 8),
        "timestep": 100 * noise(2, 3 * side).abs(),
    }


@case("WanVACETransformer3DModel")
def wan_vace(text, side):
    config, given = wan(text, side)
    config |= {"vace_layers": [0, 1], "vace_in_channels": 6}
    return config, given | {"control_hidden_states": video(side, frames=2, channels=6)}


@case("HeliosTransformer3DModel")
def helios(text, side):
    config, given = wan(text, side)
    config |= {"rope_dim": (4, 6, 6), "is_amplify_history": True}
    for term, frames in {"short": 3, "mid": 2, "long": 4}.items():
        given[f"latents_history_{term}"] = video(side, frames, seed=frames)
        given[f"indices_latents_history_{term}"] = torch.arange(frames).expand(2, -1)
    return config, given


@case("SkyReelsV2Transformer3DModel")
def skyreels(text, side):
    config, given = wan_from_an_image(text, side)
    return config, given | {"timestep": 1000 * TIMESTEP}


@case("SkyReelsV2Transformer3DModel", "with diffusion forcing and a causal mask")
def skyreels_forcing(text, side):
    config, given = wan(text, side)
    config |= {"num_frame_per_block": 3, "inject_sample_info": True}
    given |= {"hidden_states": video(side, frames=9), "timestep": 100 * noise(2, 9).abs()}
    return config, given | {"enable_diffusion_forcing": True, "fps": [1]}


@case("WanAnimateTransformer3DModel")
def wan_animate(text, side):
    config, given = wan(text, side)
    config |= {"in_channels": 12, "latent_channels": 4, "image_dim": 8}
    config |= {"motion_encoder_size": 4, "motion_encoder_channel_sizes": {"4": 4}}
    config |= {"motion_style_dim": 8, "motion_dim": 4, "motion_encoder_dim": 8}
    config |= {"face_encoder_hidden_dim": 8, "inject_face_latents_blocks": 1}
    return config, given | {
        "hidden_states": video(side, frames=5, channels=12),
        "pose_hidden_states": video(side, frames=4, seed=3),
        "face_pixel_values": noise(2, 3, 13, 4, 4),
        "encoder_hidden_states_image": noise(2, 3, 8),
    }


def builds_its_mask_eagerly(model):
    """diffusers compiles the making of a FlexAttention mask, which takes many seconds."""
    model.create_mask = functools.partial(_eagerly, type(model).create_mask, None)


def _eagerly(function, *args):
    with torch.compiler.set_stance("force_eager"):
        return function(*args)


@case("WanAnimate2Transformer3DModel")
def wan_animate_2(text, side, frames=3):
    from diffusers.models.transformers.transformer_wan_animate_2 import WanAnimate2KVCache

    config = {"dim": WIDTH, "num_heads": 3, "in_dim": 6, "out_dim": 4, "text_dim": TEXT_WIDTH}
    config |= {"text_len": 9, "freq_dim": 16, "ffn_dim": 32, "num_layers": 2}
    config |= {"refer_stride": 2, "use_img_emb": False}
    return config, {
        "hidden_states": list(video(side, frames)),
        "condition_latents": list(video(side, frames, channels=2, seed=3)),
        "encoder_hidden_states": list(prompt(text)),
        "timestep": 1000 * TIMESTEP,
        "kv_cache": WanAnimate2KVCache(2),
        "kv_cache_mode": "extract",
        "seq_len": frames * side,
        "offset_grid_sizes": torch.tensor([[frames, 1, side]] * 2),
    }


@case("WanAnimate2Transformer3DModel", "from its cache", adjust=builds_its_mask_eagerly)
def wan_animate_2_cached(text, side):
    """The last frames have no reference, and everything is smaller than its fixed size."""
    config, given = wan_animate_2(text, side, frames=5)
    for seed, layer in enumerate(given["kv_cache"].layer_caches):
        layer.store(*noise(2, 2, 2 * (side - 1), 3, 16, seed=seed))
    given |= {"kv_cache_mode": "cached", "origin_len": 17, "origin_area": (16, 16 * 8)}
    return config, given | {"reference_grid_sizes": torch.tensor([[2, 1, side - 1]] * 2)}
