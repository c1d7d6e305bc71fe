"""The small kernels that run before and after the large ones, a few rows to a program."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from .global_memory import UNIT, GlobalTensor
from .panels import padded_width

ROWS_AT_ONCE = tl.constexpr(32)
_PARTS_IN_WARP = 512  # floats


@triton.constexpr_function
def strips_in_row(width: int, splits: int) -> int:
    """How many programs of `combine_splits` share a row. Both arguments are powers of 2."""
    return min(max(width * splits // _PARTS_IN_WARP, 1), width // UNIT.value)


@triton.jit
def _pointers(
    x: GlobalTensor, batch: tl.tensor, head: tl.tensor, rows: tl.tensor, columns: tl.tensor
) -> tl.tensor:
    offsets = batch.to(tl.int64) * x.strides[0] + head.to(tl.int64) * x.strides[2]
    offsets += rows.to(tl.int64) * x.strides[1]
    return x.data + offsets[:, None] * UNIT + columns[None, :]


@triton.jit
def _load(
    x: GlobalTensor,
    batch: tl.tensor,
    head: tl.tensor,
    rows: tl.tensor,
    real: tl.tensor,
    columns: tl.tensor,
) -> tl.tensor:
    wanted = real[:, None] & (columns < x.size * UNIT)[None, :]
    return tl.load(_pointers(x, batch, head, rows, columns), wanted, 0.0).to(tl.float32)


@triton.jit
def _store(
    x: GlobalTensor,
    batch: tl.tensor,
    head: tl.tensor,
    rows: tl.tensor,
    real: tl.tensor,
    columns: tl.tensor,
    values: tl.tensor,
) -> None:
    wanted = real[:, None] & (columns < x.size * UNIT)[None, :]
    tl.store(_pointers(x, batch, head, rows, columns), values * x.factor, wanted)


@triton.jit
def clear_semaphores(first: tl.tensor, count: tl.tensor, stride: tl.tensor) -> None:
    """For Stream-K or the tile queue. Unlike torch's fill, it lets the next kernel start early."""
    gdc_launch_dependents()
    gdc_wait()  # The kernel before may still be using this memory.
    for start in range(0, count, 128):
        index = start + tl.arange(0, 128)
        tl.store(first + index * stride, 0, index < count)


@triton.jit
def backward_preprocess(
    out: GlobalTensor,
    dout: GlobalTensor,
    statistics: tl.tuple,
    dq_accum: tl.tensor,
    counts: tl.tensor,
    heads: tl.tensor,
    queries: tl.tensor,
    padded_queries: tl.tensor,
    WIDTH: tl.constexpr,  # of the values
    DQ_WIDTH: tl.constexpr,  # or 0, if there are no sums
) -> None:
    """Compute delta, and clear the sums of dQ and the queues' counts."""
    gdc_launch_dependents()
    program, in_head = tl.program_id(0), tl.cdiv(padded_queries, ROWS_AT_ONCE)
    head, rows = program // in_head, program % in_head * ROWS_AT_ONCE + tl.arange(0, ROWS_AT_ONCE)
    offsets, real = head.to(tl.int64) * queries + rows, rows < queries
    left = _load(out, head // heads, head % heads, rows, real, tl.arange(0, WIDTH))
    right = _load(dout, head // heads, head % heads, rows, real, tl.arange(0, WIDTH))
    padding = tl.load(statistics[0] + offsets, real) == float("inf")
    tl.store(statistics[1] + offsets, tl.where(padding, 0.0, tl.sum(left * right, 1)), real)
    if DQ_WIDTH:
        SIZE: tl.constexpr = ROWS_AT_ONCE * DQ_WIDTH
        index = tl.arange(0, padded_width(SIZE))
        tl.store(dq_accum + program.to(tl.int64) * SIZE + index, 0.0, index < SIZE)
    if program == 0:
        tl.store(counts + tl.arange(0, 4), 0)


@triton.jit
def backward_postprocess(
    dq_accum: tl.tensor,
    dq: GlobalTensor,
    heads: tl.tensor,
    queries: tl.tensor,
    padded_queries: tl.tensor,
    skew: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    """Put 64 rows of `dq_accumulator`'s sums in order."""
    gdc_wait()
    program, in_head = tl.program_id(0), padded_queries // 64
    head, rows = program // in_head, program % in_head * 64 - skew + tl.arange(0, 64)
    PADDED: tl.constexpr = padded_width(WIDTH)
    index = tl.arange(0, 64 * PADDED)
    sums = tl.load(dq_accum + program.to(tl.int64) * (64 * WIDTH) + index, index < 64 * WIDTH)
    sums = sums.reshape(PADDED // 8, 4, 8, 4, 2, 2).permute(1, 4, 2, 0, 3, 5).reshape(64, PADDED)
    real = (rows >= 0) & (rows < queries)
    _store(dq, head // heads, head % heads, rows, real, tl.arange(0, PADDED), sums)


@triton.jit
def combine_splits(
    parts: GlobalTensor,
    lse_parts: tl.tensor,
    out: GlobalTensor,
    lse: tl.tensor,
    heads: tl.tensor,
    queries: tl.tensor,
    splits: tl.tensor,
    WIDTH: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """Merge a strip of one query's results over runs of keys, which each have a set of batches.

    A program is one warp. Reducing across four warps takes about three times as long.
    """
    gdc_wait()  # It is launched while the forward kernel still runs.
    gdc_launch_dependents()
    STRIPS: tl.constexpr = strips_in_row(WIDTH, SPLITS)
    query, strip = tl.program_id(0) // STRIPS, tl.program_id(0) % STRIPS
    batch, head, row = query // queries // heads, query // queries % heads, query % queries
    batches = tl.num_programs(0) // STRIPS // queries // heads
    columns = strip * (WIDTH // STRIPS) + tl.arange(0, WIDTH // STRIPS)
    runs, real = batch + batches * tl.arange(0, SPLITS), tl.arange(0, SPLITS) < splits
    own_lse = tl.load(lse_parts + (runs * heads + head) * queries + row, real, float("-inf"))
    values = _load(parts, runs, head, row, real, columns)
    highest = tl.maximum(tl.max(own_lse, 0), -3.4e38)
    weights = tl.exp(own_lse - highest)
    total = tl.sum(weights, 0)
    weights = tl.where(total == 0, 0.0, weights / total)
    rows = row + tl.arange(0, 1)
    merged = tl.sum(values * weights[:, None], 0)[None, :]
    _store(out, batch, head, rows, rows >= 0, columns, merged)
    tl.store(lse + query, highest + tl.log(total), strip == 0)
