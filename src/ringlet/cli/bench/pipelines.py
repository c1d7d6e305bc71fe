"""Whole pipelines at full size with random weights. Bytes stand in for their tokenizers' words."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import diffusers
import torch
import transformers

from .models import MODELS, building_on

_T5_XXL: dict[str, Any] = {"d_model": 4096, "d_ff": 10240, "num_layers": 24, "num_heads": 64}
_CLIP_L = {"hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12}
_FLUX_VAE = {"block_out_channels": (128, 256, 512, 512), "layers_per_block": 2}
_TINY: dict[str, dict[str, Any]] = {
    "t5": {"d_model": 4096, "d_ff": 8, "d_kv": 4, "num_layers": 1, "num_heads": 2},
    "clip": {"hidden_size": 768, "intermediate_size": 8, "num_hidden_layers": 1},
    "vae": {"block_out_channels": (4,) * 4, "norm_num_groups": 2},
}


def _flux_vae(is_tiny: bool) -> Any:
    return diffusers.AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        latent_channels=16,
        shift_factor=0.1159,
        use_quant_conv=False,
        use_post_quant_conv=False,
        **(_TINY["vae"] if is_tiny else _FLUX_VAE),
    )


def _flux(transformer: Any, is_tiny: bool) -> Any:
    tokenizer = transformers.ByT5Tokenizer(model_max_length=77)
    t5 = transformers.T5Config(
        feed_forward_proj="gated-gelu", **(_TINY["t5"] if is_tiny else _T5_XXL)
    )
    clip = transformers.CLIPTextConfig(**(_TINY["clip"] if is_tiny else _CLIP_L))
    return diffusers.FluxPipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        vae=_flux_vae(is_tiny),
        text_encoder=transformers.CLIPTextModel(clip),
        tokenizer=tokenizer,
        text_encoder_2=transformers.T5EncoderModel(t5),
        tokenizer_2=tokenizer,
        transformer=transformer,
    )


def _wan_vae(is_tiny: bool) -> Any:
    return diffusers.AutoencoderKLWan()


def _wan(transformer: Any, is_tiny: bool) -> Any:
    scheduler = diffusers.UniPCMultistepScheduler(
        prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0
    )
    return diffusers.WanPipeline(
        tokenizer=transformers.ByT5Tokenizer(),
        text_encoder=transformers.UMT5EncoderModel(transformers.UMT5Config(**_T5_XXL)),
        vae=_wan_vae(is_tiny),
        scheduler=scheduler,
        transformer=transformer,
    )


class Job(NamedTuple):
    model: str  # in `MODELS`
    pipeline: Callable[[Any, bool], Any]
    vae: Callable[[bool], Any]
    arguments: dict[str, Any]


def _square(side: int) -> dict[str, Any]:
    return {"height": side, "width": side, "num_inference_steps": 4}


def _video(height: int, width: int) -> dict[str, Any]:
    return {"height": height, "width": width, "num_frames": 81, "num_inference_steps": 20}


JOBS = {
    "flux-1024": Job("flux-1024", _flux, _flux_vae, _square(1024)),
    "flux-2048": Job("flux-2048", _flux, _flux_vae, _square(2048)),
    "wan-480p": Job("wan-480p", _wan, _wan_vae, _video(480, 832)),
    "wan-720p": Job("wan-480p", _wan, _wan_vae, _video(720, 1280)),
    "tiny": Job("tiny", _flux, _flux_vae, _square(64) | {"max_sequence_length": 8}),
}


def build_vae(name: str, device: torch.device, dtype: torch.dtype) -> tuple[Any, torch.Tensor]:
    """With the job's latent."""
    sizes = JOBS[name].arguments
    frames = [sizes["num_frames"] // 4 + 1] if "num_frames" in sizes else []
    with building_on(device, dtype):
        vae = JOBS[name].vae(name == "tiny").eval()
        return vae, torch.randn(1, 16, *frames, sizes["height"] // 8, sizes["width"] // 8)


def build_pipeline(name: str, device: torch.device, dtype: torch.dtype, layers: int | None) -> Any:
    build = MODELS[JOBS[name].model].builder(layers)
    with building_on(device, dtype):
        pipeline = JOBS[name].pipeline(build(), name == "tiny")
    pipeline.scheduler = type(pipeline.scheduler).from_config(pipeline.scheduler.config)  # in fp32
    for model in _models(pipeline):
        model.eval()
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def twin(original: Any) -> Any:
    """A copy of a pipeline or a model that has the very same weights."""
    weights = [x for model in _models(original) for x in model.parameters()]
    return copy.deepcopy(original, {id(x): x for x in weights})


def _models(owner: Any) -> list[Any]:
    parts = owner.components.values() if hasattr(owner, "components") else [owner]
    return [x for x in parts if isinstance(x, torch.nn.Module)]
