"""Reading the arguments of a decoder's forward, and of the model round it."""

import inspect
from typing import Any

from torch import Tensor, nn


class Signatures:
    """The parameters of some modules' forwards, read once so that a compiled hook can use them."""

    def __init__(self, *modules: nn.Module) -> None:
        self._names = {
            type(x): list(inspect.signature(type(x).forward).parameters) for x in modules
        }

    def named(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
        return {**dict(zip(self.of(module), args, strict=False)), **kwargs}

    def of(self, module: nn.Module) -> list[str]:
        # FSDP2 gives a module a new subclass.
        return next(names for kind, names in self._names.items() if isinstance(module, kind))[1:]


def name_of_cache(decoder: nn.Module) -> str:
    """transformers has renamed this argument."""
    names = inspect.signature(type(decoder).forward).parameters
    return "cache" if "cache" in names else "past_key_values"


def tokens_of(given: dict[str, Any]) -> tuple[str, Any]:
    name = "inputs_embeds" if given.get("input_ids") is None else "input_ids"
    return name, given.get(name)


def cache_of(given: dict[str, Any]) -> Any:
    cache = given.get("past_key_values")
    return given.get("cache") if cache is None else cache


def has_cache(given: dict[str, Any]) -> bool:
    return bool(given.get("use_cache")) or cache_of(given) is not None


def check_length(name: str, x: Tensor | None, tokens: Tensor, earlier: int = 0) -> None:
    """`earlier` tokens are in a cache."""
    if x is not None and (x.dim() != 2 or x.shape[1] != earlier + tokens.shape[1]):
        cached = f" after the cache's {earlier}" if earlier else ""
        raise ValueError(
            f"{name} has shape {list(x.shape)}, but the input has {tokens.shape[1]} tokens"
            f"{cached}. Pass it whole, as [batch, tokens]."
        )
