"""The soft cap's tanh, for both Triton and Gluon. The hardware's own has only 11 bits."""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    # The formula with exp loses its relative precision near 0, where the series takes over.
    square = x * x
    series = 62 / 2835 - square * (1382 / 155925)
    series = x + x * square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * series)))
    return tl.where(square < 0.1, series, 1 - 2 / (tl.exp2(x * (2 * LOG2_E)) + 1))
