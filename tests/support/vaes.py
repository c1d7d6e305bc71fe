"""A tiny VAE of each family that Ringlet shares, and pictures and latents for it."""

from typing import NamedTuple

import diffusers
import torch

from tests.support.cases import noise


class Case(NamedTuple):
    kind: str
    config: dict
    scale: int  # pixels for each latent row
    frames: int | None = None  # of the video; None for an image
    channels: int = 3


_KL = {
    "down_block_types": ("DownEncoderBlock2D",) * 3,
    "up_block_types": ("UpDecoderBlock2D",) * 3,
    "block_out_channels": (4, 8, 8),
    "layers_per_block": 1,
    "norm_num_groups": 2,
    "latent_channels": 4,
}
_WAN = {"base_dim": 4, "z_dim": 4, "dim_mult": [1, 2, 2], "num_res_blocks": 1}
_WAN |= {"temperal_downsample": [True, True]}
_RESIDUAL = {"is_residual": True, "decoder_base_dim": 4}
_LTX = {"latent_channels": 4, "patch_size": 2, "block_out_channels": (4, 8)}
_LTX |= {"decoder_block_out_channels": (8, 16), "layers_per_block": (1, 1, 1)}
_LTX |= {"decoder_layers_per_block": (1, 1, 1), "upsample_residual": (True, True)}
_LTX |= {"spatio_temporal_scaling": (True, True), "decoder_spatio_temporal_scaling": (True, True)}
_LTX |= {"upsample_factor": (2, 2), "downsample_type": ("spatial", "spatiotemporal")}
_LTX |= {"decoder_inject_noise": (False,) * 3}
_VIDEO = {"latent_channels": 4, "layers_per_block": 1, "block_out_channels": (4, 4, 8, 8)}

CASES = {
    "FLUX.1 and SD3": Case("AutoencoderKL", _KL | {"use_quant_conv": False}, 4),
    "FLUX.2": Case("AutoencoderKLFlux2", _KL, 4),
    "Qwen-Image": Case("AutoencoderKLQwenImage", _WAN, 4, 1),
    "Qwen-Image 2.1": Case("AutoencoderKLQwenImage21", _WAN | _RESIDUAL, 4, 1, 4),
    "Wan 2.1": Case("AutoencoderKLWan", _WAN, 4, 9),
    "Wan 2.2": Case(
        "AutoencoderKLWan",
        _WAN | _RESIDUAL | {"patch_size": 2, "in_channels": 12, "out_channels": 12},
        8,
        5,
    ),
    "HunyuanVideo": Case("AutoencoderKLHunyuanVideo", _VIDEO | {"norm_num_groups": 2}, 8, 9),
    "HunyuanVideo 1.5": Case(
        "AutoencoderKLHunyuanVideo15",
        _VIDEO | {"block_out_channels": (8, 16, 16), "spatial_compression_ratio": 4},
        4,
        5,
    ),
    "HunyuanImage": Case(
        "AutoencoderKLHunyuanImage",
        {"in_channels": 3, "out_channels": 3, "latent_channels": 4, "layers_per_block": 1}
        | {"block_out_channels": (32, 32), "spatial_compression_ratio": 2, "sample_size": 64},
        2,
    ),
    "LTX": Case(
        "AutoencoderKLLTXVideo",
        _LTX
        | {"down_block_types": ("LTXVideoDownBlock3D",) * 2, "decoder_inject_noise": (True,) * 3},
        8,
        5,
    ),
    "LTX 0.9.5": Case(
        "AutoencoderKLLTXVideo",
        _LTX | {"down_block_types": ("LTXVideo095DownBlock3D",) * 2, "timestep_conditioning": True},
        8,
        5,
    ),
    "LTX-2": Case(
        "AutoencoderKLLTX2Video", _LTX | {"down_block_types": ("LTX2VideoDownBlock3D",) * 2}, 8, 5
    ),
    "CogVideoX": Case("AutoencoderKLCogVideoX", _VIDEO | {"norm_num_groups": 2}, 8, 17),
}
AVAILABLE = [name for name, case in CASES.items() if hasattr(diffusers, case.kind)]


def build(name):
    torch.manual_seed(0)
    vae = getattr(diffusers, CASES[name].kind)(**CASES[name].config).eval().requires_grad_(False)
    for path, weight in vae.named_parameters():
        if any(part in path for part in ("to_q", "to_k", "to_qkv")):
            weight.mul_(3)  # Flat attention would hide a key that is missing.
        elif "per_channel_scale" in path or weight.dim() == 1:
            weight.add_(0.2 * torch.randn_like(weight))
    return vae


def picture(name, rows, columns=2, batch=1):
    """It is bright above and dark below, so that statistics of one shard would show."""
    case = CASES[name]
    frames = () if case.frames is None else (case.frames,)
    x = noise(batch, case.channels, *frames, rows * case.scale, columns * case.scale)
    return x + torch.linspace(1, -1, x.shape[-2])[:, None]


def round_trip(vae, x):
    """The latent's distribution, and the picture that its mean decodes to."""
    torch.manual_seed(1)
    latent = vae.encode(x).latent_dist
    timestep = [torch.full((len(x),), 0.05)] if vae.config.get("timestep_conditioning") else []
    return latent.parameters, vae.decode(latent.mode(), *timestep).sample
