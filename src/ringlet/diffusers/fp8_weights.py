"""FP8 weights for a denoiser's blocks. torchao quantizes them, and runs their GEMMs."""

import functools
import importlib
from typing import Any, NoReturn

import torch
from torch import nn

from ..common.errors import UnsupportedError
from ..common.launched import also_when_launched
from ..compiler.forwards import blocks_of
from ..parallel.same_weights import has_sharded_weights
from . import internals
from .components import denoisers

_OLDEST_TORCHAO = 0, 16  # as for PEFT
_FIRST_WITH_FP8 = 8, 9  # compute capability
_ALIGNMENT = 16  # of both sides of a weight, for an FP8 GEMM
_LEAST_MAXIMUM = 1e-12  # A token of zeros would otherwise have the scale 0, and give NaN.


def check_fp8_weights(device: torch.device | str) -> None:
    """Raise if FP8 weights can't run on this device. It needs no model."""
    advice = "Run `pip install --upgrade 'ringlet[fp8]' torchao`."
    try:
        version = importlib.import_module("torchao").__version__
    except ImportError as error:
        raise UnsupportedError(f"FP8 weights need torchao ({error}). {advice}") from error
    if version[0].isdigit() and tuple(map(int, version.split(".")[:2])) < _OLDEST_TORCHAO:
        oldest = ".".join(map(str, _OLDEST_TORCHAO))
        raise UnsupportedError(f"torchao is {version}, and FP8 weights need {oldest}. {advice}")
    if reason := _why_not_device(torch.device(device)):
        raise UnsupportedError(
            f"FP8 weights need an NVIDIA GPU of compute capability 8.9 or more, such as an L40 or "
            f"an H100, but {reason}. Leave the weights in bf16."
        )


@also_when_launched
def quantize_weights(model: Any) -> None:
    """In place: FP8 for the linear layers in the blocks of a model, or of a pipeline's denoisers.

    Each row of a weight has a scale, and so has each token, whichever rank holds it. Adapters stay
    in bf16. The weights may still be on the CPU.
    """
    layers = {denoiser: _layers_of(denoiser) for denoiser in denoisers(model)}
    for device in {x.weight.device for own in layers.values() for x in own}:
        check_fp8_weights("cuda" if device.type == "cpu" else device)

    from torchao.quantization import Float8DynamicActivationFloat8WeightConfig, PerRow, quantize_

    config = Float8DynamicActivationFloat8WeightConfig(
        granularity=PerRow(),
        activation_value_lb=_LEAST_MAXIMUM,
        # It would turn on Inductor's coordinate descent for the whole process, which takes minutes.
        set_inductor_config=False,
    )
    for denoiser, own in layers.items():
        for layer in own:
            if not _is_fp8(layer):
                quantize_(layer, config)
                weight: Any = layer.weight
                # A row of zeros has been divided by its scale of 0.
                weight.qdata.view(torch.uint8).masked_fill_(weight.scale == 0, 0)
        if hasattr(denoiser, "fuse_lora"):
            denoiser.fuse_lora = functools.partial(_refuse_to_fuse, type(denoiser).__name__)


def _why_not_device(device: torch.device) -> str | None:
    if device.type != "cuda":
        return f"the device is {device}"
    if not torch.cuda.is_available() or torch.version.hip:
        return "there is none"
    if (capability := torch.cuda.get_device_capability(device)) < _FIRST_WITH_FP8:
        return f"{torch.cuda.get_device_name(device)} has {capability[0]}.{capability[1]}"
    return None


def _layers_of(model: nn.Module) -> list[nn.Linear]:
    """Those that can have FP8 weights, or have them."""
    if reason := _why_not_model(model):
        raise UnsupportedError(f"{type(model).__name__} can't get FP8 weights: {reason}")
    linear = [x for block in blocks_of(model) for x in _own_linear_layers(block)]
    aligned = [x for x in linear if not (x.in_features % _ALIGNMENT or x.out_features % _ALIGNMENT)]
    if fit := [x for x in aligned if _is_fp8(x) or _is_bf16(x)]:
        return fit
    if not aligned:
        raise UnsupportedError(
            f"{type(model).__name__} can't get FP8 weights: no block of it has a linear layer "
            f"whose sizes are multiples of {_ALIGNMENT}. Leave its weights as they are."
        )
    weight = aligned[0].weight
    raise UnsupportedError(
        f"{type(model).__name__} can't get FP8 weights: each of its own is a "
        f"{type(weight).__name__} of {weight.dtype}. Load it with torch_dtype=torch.bfloat16, and "
        "with no other quantization."
    )


def _why_not_model(model: nn.Module) -> str | None:
    if has_sharded_weights(model):
        return "shard_weights is True. Leave one of the two off."
    for path, module in model.named_modules():
        if merged := vars(module).get("merged_adapters"):
            return (
                f"the adapter {merged[0]!r} is fused into {path}, and couldn't be taken out again. "
                "Call unfuse_lora() first, or unload_lora_weights() to keep it fused for good."
            )
        is_meta = any(x.is_meta for x in module.parameters(recurse=False))
        if is_meta or "group_offloading" in internals.hooks_on(module):
            return (
                f"the weights of {path or 'the model'} are offloaded. Quantize them right after "
                "loading, and then use pipe.enable_model_cpu_offload()."
            )
    return None


def _own_linear_layers(module: Any) -> list[nn.Linear]:
    """Not those of its adapters, nor of a subclass, which may use its weight in any way."""
    if hasattr(type(module), "adapter_layer_names"):
        return _own_linear_layers(module.get_base_layer()) if hasattr(module, "base_layer") else []
    if type(module) is nn.Linear:
        return [module]
    return [x for child in module.children() for x in _own_linear_layers(child)]


def _is_bf16(layer: nn.Linear) -> bool:
    return type(layer.weight) is nn.Parameter and layer.weight.dtype == torch.bfloat16


def _is_fp8(layer: nn.Linear) -> bool:
    return type(layer.weight).__name__ == "Float8Tensor"


def _refuse_to_fuse(name: str, /, *args: Any, **kwargs: Any) -> NoReturn:
    """PEFT would raise only at the first FP8 layer, after it has fused and scaled others."""
    raise UnsupportedError(
        f"{name} has FP8 weights, into which a LoRA can't be fused. Leave it unfused, or call "
        "fuse_lora() and unload_lora_weights() before quantizing."
    )
