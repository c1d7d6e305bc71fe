"""Running real Python while Dynamo traces, which leaves nothing in the graph."""

from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import has_static_value

from ..common.named import BY_NAME

_ANY_SIZE = 17


@torch.compiler.assume_constant_result
def while_tracing(name: str, method: str, *args: Any) -> str | None:
    return getattr(BY_NAME[name], method)(*args)


def describe(x: Any) -> Any:
    """As constants. A size that isn't static is left out, because reading it would make it so."""
    if isinstance(x, Tensor):
        sizes = tuple([int(n) if has_static_value(n) else _ANY_SIZE for n in x.shape])
        return "tensor", sizes, x.dtype, x.device
    if isinstance(x, dict):
        return "dict", tuple([(key, describe(value)) for key, value in x.items()])
    if isinstance(x, (tuple, list)):
        return "tuple", tuple([describe(value) for value in x])
    return "constant", x if isinstance(x, (bool, str)) else None


def stand_in(description: Any) -> Any:
    kind, content, *others = description
    if kind == "tensor":
        return torch.zeros(content, dtype=others[0], device=others[1])
    if kind == "dict":
        return {key: stand_in(value) for key, value in content}
    return tuple(map(stand_in, content)) if kind == "tuple" else content
