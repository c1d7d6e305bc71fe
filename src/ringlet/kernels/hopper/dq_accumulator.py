"""dQ in the key pass, which spares a pass of its own but adds in no fixed order.

The two warpgroups put their dS together in shared memory. A step later, when neither has to wait
for the other, each multiplies it by K for a 64 x 64 part of dQ, and adds that to fp32 sums in
global memory. A part is stored in the order of the registers, so that each addition is 16 bytes.

dS needs two slots and no barrier to free them: a warpgroup publishes a step only after it has read
the one before.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma

from ..common.sizes import Sizes
from .block_range import BlockRange, skew
from .pipeline import Pipeline, open_pipeline
from .registers import ROWS, accumulator, along


class DqAccumulator(NamedTuple):
    d_scores: Pipeline  # [keys, queries]
    sums: Any  # [batch, heads, steps, warpgroup, 64 * 64]


@gluon.jit
def open_dq(sums: gl.tensor, HALF: gl.constexpr, V: gl.constexpr) -> DqAccumulator:
    gl.static_assert(V.columns * V.width == 2 * ROWS * ROWS, "A step's dQ must be two parts.")
    LAYOUT: gl.constexpr = gl.NVMMASharedLayout(128, 16)
    slots = gl.allocate_shared_memory(HALF, [2, 2 * ROWS, V.columns], LAYOUT)
    return DqAccumulator(open_pipeline(slots, 2, 0), sums)


@gluon.jit
def write(dq: DqAccumulator, d_scores: gl.tensor, number: gl.tensor, GROUP: gl.constexpr) -> None:
    dq.d_scores.slot(number).slice(GROUP * ROWS, ROWS).store(d_scores)
    fence_async_shared()


@gluon.jit
def start(
    dq: DqAccumulator,
    keys: gl.shared_memory_descriptor,
    number: gl.tensor,
    GROUP: gl.constexpr,
    V: gl.constexpr,
) -> gl.tensor:
    """The warpgroups divide the head size between them if it is 128, and otherwise the queries."""
    dq.d_scores.wait(number)
    d_scores = dq.d_scores.slot(number)
    if V.width == 128:
        keys = keys.slice(GROUP * ROWS, ROWS, dim=1)
    else:
        d_scores = d_scores.slice(GROUP * ROWS, ROWS, dim=1)
    return warpgroup_mma(
        d_scores.permute([1, 0]), keys, accumulator(ROWS), use_acc=False, is_async=True
    )


@gluon.jit
def part_of(
    sizes: Sizes,
    block_range: BlockRange,
    head: gl.tensor,
    left: gl.tensor,
    GROUP: gl.constexpr,
    V: gl.constexpr,
) -> gl.tensor:
    before = skew(sizes.first_column, V)
    steps = gl.cdiv(sizes.columns + before, V.columns)
    return (
        (block_range.batch * sizes.heads + head) * steps + (left + before) // V.columns
    ) * 2 + GROUP


@gluon.jit
def add(dq: DqAccumulator, values: gl.tensor, part: gl.tensor) -> None:
    """A work tile's first step has no step before it, and adds its garbage to a spare part.

    Each program has one, at a negative index, because skipping the addition crashes ptxas 12.8.
    Adding by TMA, through shared memory, is slower.
    """
    # [warp, r + 8, r, strip, c, column] becomes [strip, warp, lane, register].
    values = values.reshape([4, 2, 8, 8, 4, 2]).permute(3, 0, 2, 4, 1, 5).reshape([8, 4, 32, 4])
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 1, 1, 4], [1, 1, 32, 1], [1, 4, 1, 1], [3, 2, 1, 0])
    values = gl.convert_layout(values, LAYOUT, assert_trivial=True)
    inside = (along(1, 4, LAYOUT) * 32 + along(2, 32, LAYOUT)) * 4 + along(3, 4, LAYOUT)
    pointers = dq.sums + part.to(gl.int64) * (ROWS * ROWS) + inside + along(0, 8, LAYOUT) * 512
    gl.atomic_add(pointers, values, sem="relaxed")
