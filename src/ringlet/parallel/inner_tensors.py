"""Reaching the memory of a quantized weight, which is a tensor that only wraps others."""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any

from torch import Tensor
from torch.utils._python_dispatch import is_traceable_wrapper_subclass


def inner_names(x: Any) -> list[str]:
    """The dotted names of its plain tensors. A DTensor has none, as each rank's are its own."""
    if not is_traceable_wrapper_subclass(x) or hasattr(x, "_local_tensor"):
        return []
    parts = {name: getattr(x, name) for name in x.__tensor_flatten__()[0]}
    return [
        path
        for name, part in parts.items()
        if isinstance(part, Tensor)
        for path in [f"{name}.{inner}" for inner in inner_names(part)] or [name]
    ]


class InnerTensors:
    """It reads those of a list of weights anew each time, as moving a weight replaces them."""

    def __init__(self, weights: Sequence[Tensor]) -> None:
        self._places = [
            (index, attrgetter(name)) for index, x in enumerate(weights) for name in inner_names(x)
        ]

    def __call__(self, weights: Sequence[Tensor]) -> list[Tensor]:
        return [get(weights[index]) for index, get in self._places]
