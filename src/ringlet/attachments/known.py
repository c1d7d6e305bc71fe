"""The code that is known to treat each token alone, and the adapters that are known not to."""

import functools
import types
from typing import Any

from torch import nn

# PEFT's methods that pass tests/sweeps/peft_methods.py, by their packages in `peft.tuners`.
_METHODS = """
    adalora adamss adaption_prompt beft boft c3a deft delora fourierft frod glora gralora hira hra
    ia3 ln_tuning loha lokr lora miss oft osf paca peanut poly psoft pvera randlora road shira
    supertuning tinylora trainable_tokens unilora vblora vera waveft
""".split()  # noqa: SIM905
_PEFT = ("peft.utils.other.", *(f"peft.tuners.{method}." for method in _METHODS))
_LAYERS = (
    *_PEFT,
    *(f"torch.nn.modules.{x}." for x in ("linear", "sparse", "container", "module")),
    "torch.distributed.",
    "torch._dynamo.",
    "transformers.",
    "diffusers.models.",
    "bitsandbytes.nn.",
    "ringlet.",
)
_CLASSES = (nn.LayerNorm, nn.RMSNorm, nn.SiLU, nn.GELU, nn.ReLU, nn.Tanh, nn.Sigmoid, nn.Dropout)
# These move or compute weights, pass on an adapter's options, or collect outputs that we gather.
_HOOKS = (
    *_PEFT,
    "torch.distributed.",
    "torch.nn.utils.",
    "transformers.utils.output_capturing.",
    "ringlet.",
)
_DECORATORS = (
    "torch.",
    "transformers.",
    "diffusers.utils.",
    "accelerate.utils.",
    "ringlet.compiler.any_size.",
)
_ACCELERATE_HOOKS = {"ModelHook", "AlignDevicesHook", "CpuOffload", "LayerwiseCastingHook"}

_REFUSED_METHODS = {
    "lily": "Lily, whose router averages over the tokens",
    "xlora": "X-LoRA, which scales its experts by a table for the whole sequence",
    "shadow": "ShadowPEFT, which runs a second model over the sequence",
}
_REFUSED_VARIANTS = {
    "ALoraLinearVariant": "activated LoRA, which counts positions from the sequence's end",
    "VeloraLinearVariant": "VeLoRA, whose gradient depends on a mean over the tokens",
}
_VARIANTS = ("Arrow", "BdLora", "Dora", "Kasa", "MiCA", "Monteclora", "QALora")


def home_of(code: Any) -> str:
    """The Python module of a callable, with a dot. `functools.wraps` can't fake it."""
    while isinstance(code, (functools.partial, types.MethodType)):
        code = code.func if isinstance(code, functools.partial) else code.__func__
    is_function = isinstance(code, types.FunctionType)
    home = f"{code.__globals__.get('__name__') if is_function else type(code).__module__}."
    is_decorated = home.startswith(_DECORATORS) and hasattr(code, "__wrapped__")
    return home_of(code.__wrapped__) if is_decorated else home


def is_known_hook(hook: Any) -> bool:
    return home_of(hook).startswith(_HOOKS)


def forward_of(module: nn.Module) -> Any:
    """The function that computes, past the hooks of accelerate that only move or cast tensors."""
    forward = module.forward
    if home_of(forward) == "accelerate.hooks." and _only_moves(module._hf_hook):
        return module._old_forward
    return forward


def _only_moves(hook: Any) -> bool:
    if type(hook).__module__ != "accelerate.hooks":
        return False
    return type(hook).__name__ in _ACCELERATE_HOOKS or all(map(_only_moves, hook.hooks))


def is_known_module(module: nn.Module, own_code: str) -> bool:
    """`own_code` is the home of the model's class, for whose layers its plan vouches."""
    forward = forward_of(module)
    if home_of(forward).startswith("diffusers.hooks."):  # `ringlet.diffusers` checks those.
        forward = type(module).forward
    if any(getattr(forward, "__func__", forward) is kind.forward for kind in _CLASSES):
        return True
    variants = vars(module).get("lora_variant", {}).values()
    return home_of(forward).startswith((*_LAYERS, own_code)) and all(map(_is_known, variants))


def _is_known(variant: Any) -> bool:
    kind = type(variant)
    names = (*_VARIANTS, *_REFUSED_VARIANTS)
    return kind.__module__ == "peft.tuners.lora.variants" and kind.__name__.startswith(names)


def _method_of(x: Any) -> str | None:
    homes = [kind.__module__.split(".") for kind in type(x).__mro__]
    return next((home[2] for home in homes if home[:2] == ["peft", "tuners"]), None)


def may_be_refused(module: nn.Module) -> bool:
    variants = vars(module).get("lora_variant", {}).values()
    return (
        _method_of(module) in (*_REFUSED_METHODS, "pvera")
        or any(type(variant).__name__ in _REFUSED_VARIANTS for variant in variants)
        or home_of(forward_of(module)).startswith("peft.tuners.xlora.")
    )


def refused_adapter(layer: Any) -> str | None:
    """The method and what is wrong with it, if it is in use now."""
    if home_of(forward_of(layer)).startswith("peft.tuners.xlora."):
        return _REFUSED_METHODS["xlora"]
    if not hasattr(layer, "active_adapters") or layer.disable_adapters:
        return None
    method = _method_of(layer)
    for name in set(layer.active_adapters) & set(layer._all_available_adapter_names()):
        variant = type(vars(layer).get("lora_variant", {}).get(name)).__name__
        if method == "pvera" and (layer.training or layer.sample_at_inference[name]):
            return "PVeRA, which draws noise for each token unless it is in eval mode"
        if variant == "VeloraLinearVariant" and not layer.training:
            continue
        if reason := _REFUSED_METHODS.get(method or "") or _REFUSED_VARIANTS.get(variant):
            return reason
    return None
