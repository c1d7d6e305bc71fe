"""GELU's approximation by tanh, for both Triton and Gluon. The hardware's tanh has only 11 bits."""

import triton
import triton.language as tl

from .softcap import LOG2_E

_LINEAR = tl.constexpr(-2 * 0.7978845608028654 * LOG2_E.value)
_CUBIC = tl.constexpr(_LINEAR.value * 0.044715)


@triton.jit
def gelu_divisor(x: tl.tensor) -> tl.tensor:
    """The GELU is x over this, which makes its tanh a sigmoid."""
    return 1 + tl.exp2(x * (_LINEAR + _CUBIC * (x * x)))
