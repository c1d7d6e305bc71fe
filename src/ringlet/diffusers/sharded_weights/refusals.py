"""What can't be combined with sharded weights, because it also decides where they are or how."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from .. import internals

_LEAVE_OFF = "or leave shard_weights off"
_OFFLOAD_SHARDS = f"Use pipe.enable_model_cpu_offload(), which moves the shards, {_LEAVE_OFF}."
GROUP_OFFLOADING = f"group offloading, which moves whole weights. {_OFFLOAD_SHARDS}"
LAYERWISE_CASTING = f"layerwise casting, which replaces whole weights. Leave it out, {_LEAVE_OFF}."
_HOOKS = {"GroupOffloadingHook": GROUP_OFFLOADING, "LayerwiseCastingHook": LAYERWISE_CASTING}


def unfit_hook(model: nn.Module, modules: Iterable[nn.Module]) -> str | None:
    for module in modules:
        attributes = vars(module)
        if "_hf_hook" in attributes and not (module is model and is_offloaded_whole(model)):
            return f"sequential offloading or a device_map, which place weights. {_OFFLOAD_SHARDS}"
        if "_diffusers_hook" in attributes:
            for hook in internals.hooks_on(module).values():
                if reason := _HOOKS.get(type(hook).__name__):
                    return reason
    return None


def is_offloaded_whole(model: nn.Module) -> bool:
    kind = type(vars(model).get("_hf_hook"))
    return (kind.__module__, kind.__name__) == ("accelerate.hooks", "CpuOffload")


def unfit_weight(model: Any) -> str | None:
    """Of a model that Ringlet hasn't sharded."""
    whole = f"Load it in bf16, fp16 or fp32, {_LEAVE_OFF}."
    if getattr(model, "hf_quantizer", None) is not None:
        return f"quantized weights, which are more than rows. {whole}"
    for name, x in model.named_parameters():
        if type(x).__name__ in ("DTensor", "FlatParameter") or hasattr(x, "_fsdp_flattened"):
            return (
                f"{name}, which FSDP or tensor parallelism has already sharded. Load it again "
                f"without that, {_LEAVE_OFF}."
            )
        if type(x) not in (Tensor, nn.Parameter) or (x.is_floating_point() and x.itemsize == 1):
            return f"the quantized weight {name}, a {type(x).__name__} of {x.dtype}. {whole}"
        if x.is_meta:
            return f"{name} on the meta device, with no values. Load its weights first."
    return None
