"""Small kernels that turn a key mask and packed lengths into tables, on the device."""

import triton
import triton.language as tl

# A record starts with a word for each of a row's four lanes, with a bit for each of its columns.
RECORD = tl.constexpr(8)
LEFT = tl.constexpr(4)
PARTLY_HIDDEN = tl.constexpr(5)
BEFORE = tl.constexpr(6)


@triton.jit
def list_key_runs(
    key_mask: tl.tensor,
    table: tl.tensor,
    keys: tl.tensor,
    skew: tl.tensor,
    runs: tl.tensor,
    COLUMNS: tl.constexpr,
) -> None:
    """Fill [batch, runs + 1, RECORD], for the runs of `COLUMNS` keys from key `-skew`.

    Record i describes the i-th run that has a visible key, except that its field BEFORE is the
    number of such runs before run i.
    """
    key_mask += tl.program_id(0).to(tl.int64) * keys
    table += tl.program_id(0) * (runs + 1) * RECORD
    lanes, bits = tl.arange(0, 4)[None, :], tl.arange(0, COLUMNS // 4)[None, None, :]
    listed = 0
    for first in range(0, runs + 1, 32):
        run = first + tl.arange(0, 32)
        left = run * COLUMNS - skew
        key = (left[:, None] + 2 * lanes)[:, :, None] + (bits // 2 * 8 + bits % 2)
        shown = (tl.load(key_mask + key, (key >= 0) & (key < keys), 0) != 0).to(tl.int32)
        count = tl.sum(tl.sum(shown, 2), 1)
        wanted = (count > 0).to(tl.int32)
        before = listed + tl.cumsum(wanted, 0) - wanted
        listed += tl.sum(wanted, 0)
        tl.store(table + run * RECORD + BEFORE, before, run <= runs)
        record = table + before * RECORD
        tl.store(record[:, None] + lanes, tl.sum(shown << bits, 2), count[:, None] > 0)
        tl.store(record + LEFT, left, count > 0)
        tl.store(record + PARTLY_HIDDEN, COLUMNS - count, count > 0)


@triton.jit
def _stored_before(position: tl.tensor, runs: tl.tuple) -> tl.tensor:
    count = tl.zeros_like(position)
    for run in tl.static_range(len(runs)):
        count += tl.minimum(tl.maximum(position, runs[run][0]), runs[run][1]) - runs[run][0]
    return count


@triton.jit
def packed_bounds(
    own: tl.tensor,
    other: tl.tensor,
    bounds: tl.tensor,
    sequences: tl.tensor,
    depth: tl.tensor,
    rows: tl.tensor,
    corner: tl.tuple,
    reach: tl.tuple,
    row_runs: tl.tuple,
    column_runs: tl.tuple,
) -> None:
    """`Packing.key_bounds`, counted from the block's corner. A run is a start and a stop."""
    row = tl.program_id(0) * 128 + tl.arange(0, 128)
    position = corner[0] + row_runs[0][0] + row
    for run in tl.static_range(1, len(row_runs)):
        gap = row_runs[run][0] - row_runs[run - 1][1]
        position += tl.where(position >= row_runs[run - 1][1], gap, 0)
    sequence = tl.zeros([128], tl.int32)  # the last one that starts at or before the position
    for level in range(depth):
        later = tl.minimum(sequence + (1 << (depth - 1 - level)), sequences)
        sequence = tl.where(tl.load(own + later) <= position, later, sequence)
    following = tl.minimum(sequence + 1, sequences)  # so that padding gets an empty range
    start, stop = tl.load(other + sequence), tl.load(other + following)
    diagonal = position + (stop - tl.load(own + following))
    start, stop = tl.maximum(start, diagonal - reach[0]), tl.minimum(stop, diagonal + reach[1] + 1)
    tl.store(bounds + row, _stored_before(start, column_runs) - corner[1], row < rows)
    tl.store(bounds + rows + row, _stored_before(stop, column_runs) - corner[1], row < rows)
