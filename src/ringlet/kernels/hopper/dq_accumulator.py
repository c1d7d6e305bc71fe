"""dQ in the key pass, which spares a pass of its own but adds in no fixed order.

The two warpgroups put their dS together in shared memory. A step later, when neither has to wait
for the other, each multiplies it by K for a 64 x 64 part of dQ, and adds that to fp32 sums in
global memory. At width 192, the first also takes the third part. A part is stored in the order
of the registers, so that each addition is 16 bytes.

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
    sums: Any  # [batch, heads, steps, queries in a step * width], in parts


@gluon.jit
def open_dq(sums: gl.tensor, HALF: gl.constexpr, V: gl.constexpr) -> DqAccumulator:
    LAYOUT: gl.constexpr = gl.NVMMASharedLayout(128, 16)
    slots = gl.allocate_shared_memory(HALF, [2, 2 * ROWS, V.columns], LAYOUT)
    return DqAccumulator(open_pipeline(slots, 2, 0), sums)


@gluon.jit
def write(dq: DqAccumulator, d_scores: gl.tensor, number: gl.tensor, GROUP: gl.constexpr) -> None:
    dq.d_scores.slot(number).slice(GROUP * ROWS, ROWS).store(d_scores)
    fence_async_shared()


@gluon.jit
def start(
    dq: DqAccumulator, keys: gl.tuple, number: gl.tensor, PART: gl.constexpr, V: gl.constexpr
) -> gl.tensor:
    """The parts divide the queries if the width is 64, and otherwise the width."""
    d_scores = dq.d_scores.slot(number)
    if V.width == 64:
        d_scores, panel = d_scores.slice(PART * ROWS, ROWS, dim=1), keys[0]
    elif V.width == 128:
        panel = keys[0].slice(PART * ROWS, ROWS, dim=1)
    else:
        panel = keys[PART]
    blank = accumulator(panel.shape[1])
    return warpgroup_mma(d_scores.permute([1, 0]), panel, blank, use_acc=False, is_async=True)


@gluon.jit
def place_of(
    sizes: Sizes, block_range: BlockRange, head: gl.tensor, left: gl.tensor, V: gl.constexpr
) -> gl.tensor:
    """Which of the sums a step adds to."""
    before = skew(sizes.first_column, V)
    steps = gl.cdiv(sizes.columns + before, V.columns)
    return (block_range.batch * sizes.heads + head) * steps + (left + before) // V.columns


@gluon.jit
def spare_place() -> gl.tensor:
    """A work tile's first step has no step before it, and adds its garbage here.

    Each program has its own, at a negative index. A branch round the addition would save tiles of
    one or two steps a tenth, but it costs long ones up to 2%, and spills at width 64.
    """
    return -1 - gl.program_id(0)


@gluon.jit
def add(
    dq: DqAccumulator, values: gl.tensor, place: gl.tensor, PART: gl.constexpr, V: gl.constexpr
) -> None:
    """Adding by TMA, through shared memory, is slower."""
    # [warp, r + 8, r, strip, c, column] becomes [strip, warp, lane, register].
    STRIPS: gl.constexpr = values.shape[1] // 8
    values = values.reshape([4, 2, 8, STRIPS, 4, 2]).permute(3, 0, 2, 4, 1, 5)
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 1, 1, 4], [1, 1, 32, 1], [1, 4, 1, 1], [3, 2, 1, 0])
    values = gl.convert_layout(values.reshape([STRIPS, 4, 32, 4]), LAYOUT, assert_trivial=True)
    inside = (along(1, 4, LAYOUT) * 32 + along(2, 32, LAYOUT)) * 4 + along(3, 4, LAYOUT)
    part = dq.sums + place.to(gl.int64) * (V.columns * V.width) + PART * ROWS * ROWS
    gl.atomic_add(part + inside + along(0, STRIPS, LAYOUT) * 512, values, sem="relaxed")
