"""Deciding from how a model computes attention which masks it gets, and where Ringlet may run."""

from collections.abc import Iterator
from typing import Any

from torch import nn
from transformers.modeling_utils import PreTrainedModel

from .attention import NAME, TRIED
from .bytecode import methods_of
from .trial import Differs, eager_functions, is_causal_unmasked
from .visibility import FAMILIES, MASK_STYLE, MASK_STYLES


class Part:
    """A model and its layers. Each model inside it is a part of its own."""

    def __init__(self, model: Any) -> None:
        self.model, self.layers = model, list(_layers(model))
        self.methods = {kind: methods_of(kind) for kind in dict.fromkeys(map(type, self.layers))}
        self.code = [code for methods in self.methods.values() for code in methods]
        inside = (x for layer in self.layers for x in layer.children())
        children = [Part(x) for x in inside if isinstance(x, PreTrainedModel)]
        self.nested: list[Part] = [x for child in children for x in (child, *child.nested)]
        self.reaches_interface: bool = any(code.calls_interface for code in self.code) or any(
            child.reaches_interface for child in children
        )
        self._builds_causal_masks = any(code.builds_causal_masks for code in self.code)
        # Whether the masks that it builds meet only the libraries' own code.
        self._is_stock = all(
            code.is_stock
            or not (code.builds_masks or code.calls_interface or code.attends or code.takes_mask)
            # The model's own arguments are the user's masks, not the ones that it builds.
            or (kind is type(model) and not code.builds_masks)
            for kind, methods in self.methods.items()
            for code in methods
        )
        self._is_family = model.config.model_type in FAMILIES

    def review(self) -> Iterator[tuple[Any, str]]:
        """Prepare what Ringlet can run. Yields each config that must do without it, and why."""
        for part in (*self.nested, self):
            # A user's own layers may get masks that are built out of sight.
            has_own_layers = not part._is_stock and any(x.calls_interface for x in part.code)
            if has_own_layers or any(code.builds_masks for code in part.code):
                part._set_mask_style()
            for layer in part.layers:
                config: Any = getattr(layer, "config", None)
                config = config if hasattr(config, "_attn_implementation") else part.model.config
                try:
                    if config._attn_implementation == NAME:
                        part._check(layer)
                except Differs as how:
                    yield config, f"{type(layer).__name__} {how}"

    def _check(self, layer: nn.Module) -> None:
        for code in self.methods[type(layer)]:
            # A test for "eager" alone treats Ringlet as sdpa, and one for "sdpa" alone as eager.
            is_listed = any(not isinstance(x, str) and "eager" in x for x in code.compared)
            has_no_path = "sdpa" in code.compared or not self.model._supports_sdpa
            if is_listed or ("eager" in code.compared and has_no_path and not code.calls_interface):
                raise Differs("takes another path for implementations that it doesn't know by name")
            if code.calls_interface:
                functions, is_trusted = eager_functions(code), self._trusts_is_causal(layer)
                if not (functions or is_trusted) and "get_interface" in code.names:
                    raise Differs("has an eager function that Ringlet can't find, and so can't try")
                answers = [is_causal_unmasked(layer, code, function) for function in functions]
                setattr(layer, TRIED, None if is_trusted or not answers else answers[0])

    def _trusts_is_causal(self, layer: nn.Module) -> bool:
        """Eager attention never reads `is_causal`, so it is often wrong where nothing needs it."""
        model = self.model
        if self._is_stock and all(code.is_stock for code in self.methods[type(model)]):
            return self._builds_causal_masks and (model._supports_sdpa or self._is_family)
        is_meant = model._supports_flash_attn or model._supports_attention_backend
        return model._supports_sdpa or (is_meant and hasattr(layer, "is_causal"))

    def _set_mask_style(self) -> None:
        style = self._mask_style()
        # It may build masks for the models inside it, with their configs.
        for part in (self, *self.nested) if style == "eager" else (self,):
            config = part.model.config
            styles = style, getattr(config, MASK_STYLE, style)  # Another model may share it.
            setattr(config, MASK_STYLE, max(styles, key=MASK_STYLES.index))

    def _mask_style(self) -> str:
        """See Note [Mask styles]."""
        kind = type(self.model)
        if not self.reaches_interface or any("sdpa" in code.compared for code in self.code):
            return "eager"
        served = [part for part in self.nested if not part._builds_causal_masks]
        if self._builds_causal_masks and any(part._has_causal_layers() for part in served):
            return "eager"  # Those are causal only by the masks that it hands them.
        if self._is_stock:
            if self._is_family:
                return "described"
            is_vouched = kind._supports_sdpa
        else:  # What transformers says of its own layers doesn't hold for those that replace them.
            speaker = next(base for base in kind.__mro__ if "_supports_sdpa" in vars(base))
            is_vouched = kind._supports_sdpa and not speaker.__module__.startswith("transformers.")
        if not is_vouched:
            return "eager"
        # Some models that claim sdpa would lose a causal mask that came as None.
        is_causal = any(part._has_causal_layers() for part in (self, *self.nested))
        is_causal |= any("is_causal" in x.constants for x in self.code if x.builds_causal_masks)
        loses_it = not is_causal or any(code.computes_mask for code in self.code)
        return "sdpa unless causal" if loses_it and self._builds_causal_masks else "sdpa"

    def _has_causal_layers(self) -> bool:
        return any(
            getattr(layer, "is_causal", True)
            for layer in self.layers
            if any(code.calls_interface for code in self.methods[type(layer)])
        )


def _layers(module: nn.Module) -> Iterator[nn.Module]:
    yield module
    for child in module.children():
        if not isinstance(child, PreTrainedModel):
            yield from _layers(child)
