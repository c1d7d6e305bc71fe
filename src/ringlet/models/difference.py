"""How far a model's output is from another's, and whether rounding explains it."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

# The relative difference in one forward that rounding can explain.
_ROUNDING = {torch.float64: 1e-5, torch.float32: 1e-5, torch.float16: 0.005, torch.bfloat16: 0.04}
_QUANTIZING = 0.03  # and what rounding q, k and v to 8 bits can add


@dataclass(frozen=True)
class Difference:
    """True if rounding explains it. The figures are those of the output that differs most."""

    relative: float  # the norm of the difference, over that of the unsharded output
    absolute: float  # in any one element
    tolerance: float  # for `relative`

    def __bool__(self) -> bool:
        return self.relative <= self.tolerance

    def __str__(self) -> str:
        return (
            f"The outputs differ by {self.relative:.1e}, which is {'within' if self else 'beyond'} "
            f"rounding ({self.tolerance:.0e}). No element differs by more than {self.absolute:.1e}."
        )


def tolerance_of(model: torch.nn.Module, quantized: bool) -> float:
    """That of its coarsest weights. Weights of 8 bits are computed with in 16."""
    dtypes = {p.dtype for p in model.parameters()}
    device = next(model.parameters()).device.type
    if device != "meta" and torch.is_autocast_enabled(device):
        dtypes.add(torch.get_autocast_dtype(device))
    rounding = max(_ROUNDING.get(dtype, _ROUNDING[torch.bfloat16]) for dtype in dtypes)
    return rounding + quantized * _QUANTIZING


def compare(output: Any, expected: Any, tolerance: float) -> Difference:
    if isinstance(output, dict):  # Given labels, a parallel decoder leaves out its logits.
        output, expected = list(output.values()), [expected[name] for name in output]
    figures = []
    for x, y in zip(tree_leaves(output), tree_leaves(expected), strict=True):
        if isinstance(x, Tensor) and x.numel():
            y = y.cpu().double()
            error = x.cpu().double() - y if x.shape == y.shape else torch.tensor(torch.inf)
            figures.append([error.norm() / y.norm().clamp(min=1e-300), error.abs().max()])
    relative, absolute = torch.tensor(figures, dtype=torch.float64).amax(0).tolist()  # NaN wins.
    return Difference(relative, absolute, tolerance)
