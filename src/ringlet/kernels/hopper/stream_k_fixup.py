"""Stream-K's fix-up: programs pass the partial results of a shared tile through a workspace.

Each warpgroup of each program has one record: a semaphore, its rows' shifts and totals, and their
weighted sums. The host has `rowwise.clear_semaphores` run before each launch that shares tiles.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .compat import sync_partition
from .softmax import times_rows

_SEMAPHORE_FLOATS = gl.constexpr(32)  # a cache line of its own


@gluon.constexpr_function
def record_floats(rows: int, width: int) -> int:
    return _SEMAPHORE_FLOATS.value + rows * (width + 2)


@gluon.jit
def _in_strips(matrix: gl.tensor) -> gl.tensor:
    return matrix.reshape([matrix.shape[0], matrix.shape[1] // 8, 8])


@gluon.jit
def _fields(workspace: gl.tensor, record: gl.tensor, weighted: gl.tensor) -> gl.tuple:
    ROWS: gl.constexpr = weighted.shape[0]
    WIDTH: gl.constexpr = weighted.shape[1]
    start = workspace + record * record_floats(ROWS, WIDTH)
    shifts = start + _SEMAPHORE_FLOATS + gl.arange(0, ROWS, gl.SliceLayout(1, weighted.type.layout))
    # The sums are stored in strips of 8 columns. A thread's addresses then differ by constants;
    # otherwise the compiler computes all of them before the main loop, and spills them.
    STRIPS: gl.constexpr = _in_strips(weighted).type.layout
    rows = gl.arange(0, ROWS, gl.SliceLayout(1, gl.SliceLayout(2, STRIPS)))[:, None, None]
    strips = gl.arange(0, WIDTH // 8, gl.SliceLayout(0, gl.SliceLayout(2, STRIPS)))[None, :, None]
    columns = gl.arange(0, 8, gl.SliceLayout(0, gl.SliceLayout(1, STRIPS)))[None, None, :]
    sums = start + _SEMAPHORE_FLOATS + 2 * ROWS + (rows * 8 + columns) + strips * (ROWS * 8)
    return start.to(gl.pointer_type(gl.int32)), shifts, shifts + ROWS, sums


@gluon.jit
def publish(
    workspace: gl.tensor, record: gl.tensor, shift: gl.tensor, total: gl.tensor, weighted: gl.tensor
) -> None:
    semaphore, shifts, totals, sums = _fields(workspace, record, weighted)
    gl.store(shifts, shift)
    gl.store(totals, total)
    gl.store(sums, _in_strips(weighted))
    sync_partition()
    gl.atomic_xchg(semaphore, 1, sem="release", scope="gpu")


@gluon.jit
def absorb(
    workspace: gl.tensor, record: gl.tensor, shift: gl.tensor, total: gl.tensor, weighted: gl.tensor
) -> gl.tuple:
    """Wait for a record, and return these sums with its own added."""
    semaphore, shifts, totals, sums = _fields(workspace, record, weighted)
    while gl.atomic_cas(semaphore, 1, 0, sem="acquire", scope="gpu") != 1:
        pass
    their_shift = gl.load(shifts, cache_modifier=".cg")
    their_total = gl.load(totals, cache_modifier=".cg")
    their_sums = gl.load(sums, cache_modifier=".cg").reshape(weighted.shape)
    their_sums = gl.convert_layout(their_sums, weighted.type.layout, assert_trivial=True)
    merged = gl.maximum(shift, their_shift)
    ours = gl.exp2(shift - merged)
    theirs = gl.exp2(their_shift - merged)
    weighted = times_rows(weighted, ours) + times_rows(their_sums, theirs)
    return merged, total * ours + their_total * theirs, weighted
