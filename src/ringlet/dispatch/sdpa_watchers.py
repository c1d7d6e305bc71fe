"""Finding what watches torch's attention: a `TorchFunctionMode`, or a patch of the function."""

from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack

from .sdpa import TORCH_SDPA, scaled_dot_product_attention


class OwnMode(TorchFunctionMode):
    """A mode of Ringlet's, which is no watcher."""


def watchers() -> list[Any]:
    """In the order in which they see a call."""
    patch = F.scaled_dot_product_attention
    found = [] if patch is TORCH_SDPA or patch is scaled_dot_product_attention else [patch]
    if torch._C._len_torch_function_stack():
        for mode in _get_current_function_mode_stack()[::-1]:
            # torch's own, such as `with torch.device(...)`, leave attention alone.
            if not (isinstance(mode, OwnMode) or type(mode).__module__.startswith("torch.")):
                found.append(mode)
    return found
