"""FLUX, its ControlNet and its descendants."""

import functools

import torch

from tests.support.cases import noise

from .inputs import (
    HEADS,
    TEXT_WIDTH,
    TIMESTEP,
    grid,
    padding,
    prompt,
    residuals,
)
from .registry import case


def like_flux(text, side, axes=3):
    config = {**HEADS, "in_channels": 4, "num_layers": 2, "num_single_layers": 2}
    config |= {
        "joint_attention_dim": TEXT_WIDTH,
        "axes_dims_rope": (4, 6, 6) if axes == 3 else (4,) * 4,
    }
    given = {"hidden_states": noise(2, 3 * side, 4), "encoder_hidden_states": prompt(text)}
    given |= {"timestep": TIMESTEP, "img_ids": grid(3, side, axes), "txt_ids": grid(1, text, axes)}
    return config, given


@case("FluxTransformer2DModel")
def flux(text, side):
    config, given = like_flux(text, side)
    mask = torch.cat([padding(text), torch.ones(2, 3 * side)], 1).bool()[:, None, None]
    return config | {"pooled_projection_dim": 8}, given | {
        "pooled_projections": noise(2, 8),
        "joint_attention_kwargs": {"attention_mask": mask},
        "controlnet_block_samples": residuals(3 * side),
        "controlnet_single_block_samples": residuals(3 * side, 1),
    }


@case("Flux2Transformer2DModel")
def flux2(text, side):
    config, given = like_flux(text, side, axes=4)
    given |= {name: given[name].expand(2, -1, -1) for name in ("img_ids", "txt_ids")}
    return config, given | {"guidance": TIMESTEP}


@case("ChromaTransformer2DModel")
def chroma(text, side, dtype=torch.bool):
    config, given = like_flux(text, side)
    config |= {
        "approximator_num_channels": 8,
        "approximator_hidden_dim": 16,
        "approximator_layers": 1,
    }
    mask = torch.cat([padding(text), torch.ones(2, 3 * side)], 1).to(dtype)
    return config, given | {"attention_mask": mask, "controlnet_block_samples": residuals(3 * side)}


case("ChromaTransformer2DModel", "float mask")(functools.partial(chroma, dtype=torch.float32))


case("LongCatImageTransformer2DModel")(like_flux)
case("OvisImageTransformer2DModel")(like_flux)


@case("BriaTransformer2DModel")
def bria(text, side):
    config, given = like_flux(text, side)
    return config, given | {"controlnet_block_samples": residuals(3 * side)}


@case("BriaFiboTransformer2DModel")
def bria_fibo(text, side):
    config, given = like_flux(text, side)
    mask = torch.cat([padding(text), torch.ones(2, 3 * side)], 1).bool()[:, None, None]
    given |= {"text_encoder_layers": list(noise(4, 2, text, 8))}
    given |= {"joint_attention_kwargs": {"attention_mask": mask}}
    return config | {"text_encoder_dim": 8}, given


@case("FluxControlNetModel")
def flux_controlnet(text, side):
    config, given = like_flux(text, side)
    given |= {"pooled_projections": noise(2, 8), "controlnet_cond": noise(2, 3 * side, 4, seed=4)}
    return config | {"pooled_projection_dim": 8}, given | {"conditioning_scale": 0.7}


@case("FluxControlNetModel", "union with a hint block")
def flux_controlnet_union(text, side):
    config, given = flux_controlnet(text, side)
    config |= {"num_mode": 3, "conditioning_embedding_channels": 4, "num_single_layers": 0}
    given |= {"controlnet_mode": torch.tensor([[2], [0]])}
    return config, given | {"controlnet_cond": noise(2, 3, 24, 8 * side)}


@case("Flux3Transformer2DModel")
def flux3(text, side):
    config, given = like_flux(text, side, axes=4)
    return config | {"cond_in_channels": 6, "timestep_channels": 16}, given


@case("Flux3Transformer2DModel", "with a reference")
def flux3_with_a_reference(text, side):
    config, given = flux3(text, side)
    tokens = 10 - side  # fewer than four ranks in the second call
    given |= {"image_cond_hidden_states": noise(2, tokens, 6), "target_timestep": TIMESTEP / 2}
    return config | {"flow_map": True}, given | {"image_cond_ids": grid(1, tokens, 4) + 1}
