"""The host's side of the Hopper kernels. Tensors are [batch, tokens, heads, size], none empty."""

from ..compat import TESTED_ON_GPU
from .backward import backward
from .forward import Earlier, forward, launcher_of_plan

__all__ = ["TESTED_ON_GPU", "Earlier", "backward", "forward", "launcher_of_plan"]
