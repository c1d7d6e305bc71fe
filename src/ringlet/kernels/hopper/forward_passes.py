"""The forward's two passes over a tile, whichever scheduler hands it out."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from .block_range import BlockRange
from .int8_mainloop import attend_int8
from .mainloop import Params, attend
from .panels import padded_width
from .registers import ROWS, accumulator_layout
from .softmax import FIXED

# Note [Second pass]
# A row that the first pass can't trust gets NaN for its LSE, and sets the bit of its item, modulo
# 32. When all warpgroups have finished, the program reads those bits and goes through the marked
# items again with the CAREFUL softmax. Only the rows with a NaN are stored, so that the others
# keep their bits.


@gluon.jit
def attend_tile(
    params: Params,
    block_range: BlockRange,
    tiles_done: gl.tensor,
    number: gl.tensor,
    is_second_pass: gl.tensor,
    GROUP: gl.constexpr,
    MODE: gl.constexpr,
    V: gl.constexpr,
) -> gl.tuple:
    if V.int8 and MODE == FIXED:
        shift, total, sums = attend_int8(params, block_range, tiles_done, number, GROUP, V)
        return shift, total, sums, gl.zeros_like(shift)
    else:
        return attend(params, block_range, tiles_done, number, is_second_pass, GROUP, MODE, V)


@gluon.jit
def no_failures(V: gl.constexpr) -> gl.tensor:
    return gl.zeros(
        [ROWS], gl.int32, gl.SliceLayout(1, accumulator_layout(padded_width(V.value_width)))
    )


@gluon.jit
def report(params: Params, failures: gl.tensor, GROUP: gl.constexpr) -> None:
    params.failures.index(GROUP).store(failures)
    mbarrier.arrive(params.failures_known.index(0))


@gluon.jit
def failed_items(params: Params) -> gl.tensor:
    mbarrier.wait(params.failures_known.index(0), 0)
    # Every warp reads all rows, so that the reduction stays within the warp.
    LAYOUT: gl.constexpr = gl.DistributedLinearLayout(
        [[1]], [[2], [4], [8], [16], [32]], [[0], [0]] if gl.num_warps() == 4 else [], [], [ROWS]
    )
    bits = gl.zeros([ROWS], gl.int32, LAYOUT)
    for group in gl.static_range(len(params.q)):
        bits |= params.failures.index(group).load(LAYOUT)
    return gl.reduce_or(bits, 0)
