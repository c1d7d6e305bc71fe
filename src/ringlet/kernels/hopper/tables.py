"""Small kernels that turn a key mask and packed lengths into tables, on the device."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...packing import Packing
from ..sizes import Sizes

# A record starts with a word for each of a row's four lanes, with a bit for each of its columns.
RECORD = tl.constexpr(8)
LEFT = tl.constexpr(4)
PARTLY_HIDDEN = tl.constexpr(5)
BEFORE = tl.constexpr(6)

_NO_LIMIT = 2**30


@triton.jit(do_not_specialize=["keys", "skew", "runs"], do_not_specialize_on_alignment=["key_mask"])
def _list_key_runs(
    key_mask: tl.tensor,
    table: tl.tensor,
    keys: tl.int32,
    skew: tl.int32,
    runs: tl.int32,
    COLUMNS: tl.constexpr,
) -> None:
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


def list_key_runs(key_mask: Tensor, columns: int, skew: int) -> Tensor:
    """int32 [batch, runs + 1, RECORD], for the runs of `columns` keys from key `-skew`.

    Record i describes the i-th run that has a visible key, except that its field BEFORE is the
    number of such runs before run i.
    """
    batch, keys = key_mask.shape
    runs = -(-(keys + skew) // columns)
    table = key_mask.new_empty(batch, runs + 1, RECORD.value, dtype=torch.int32)
    _list_key_runs[batch,](key_mask, table, keys, skew, runs, columns, num_warps=8)
    return table


@triton.jit(
    do_not_specialize=[
        "sequences",
        "depth",
        "rows",
        "first_row",
        "first_column",
        "before",
        "after",
    ],
    do_not_specialize_on_alignment=["own", "other"],
)
def _packed_bounds(
    own: tl.tensor,
    other: tl.tensor,
    bounds: tl.tensor,
    sequences: tl.int32,
    depth: tl.int32,
    rows: tl.int32,
    first_row: tl.int32,
    first_column: tl.int32,
    before: tl.int32,
    after: tl.int32,
) -> None:
    row = tl.program_id(0) * 128 + tl.arange(0, 128)
    position = first_row + row
    sequence = tl.zeros([128], tl.int32)  # the last one that starts at or before the position
    for level in range(depth):
        later = tl.minimum(sequence + (1 << (depth - 1 - level)), sequences)
        sequence = tl.where(tl.load(own + later) <= position, later, sequence)
    following = tl.minimum(sequence + 1, sequences)  # so that padding gets an empty range
    start, stop = tl.load(other + sequence), tl.load(other + following)
    diagonal = position + (stop - tl.load(own + following))
    tl.store(bounds + row, tl.maximum(start, diagonal - before) - first_column, row < rows)
    tl.store(bounds + rows + row, tl.minimum(stop, diagonal + after + 1) - first_column, row < rows)


def packed_bounds(packing: Packing, sizes: Sizes, by_keys: bool) -> Tensor:
    """`Packing.key_bounds` or `query_bounds`, counted from the block's corner, in one launch."""
    order = -1 if by_keys else 1
    own, other = (packing.cu_seqlens_q.contiguous(), packing.cu_seqlens_k.contiguous())[::order]
    reach = [_NO_LIMIT if side is None else side for side in (packing.left, packing.right)[::order]]
    bounds, sequences = own.new_empty(2, sizes.rows, dtype=torch.int32), len(own) - 1
    corner = sizes.first_row, sizes.first_column
    _packed_bounds[-(-sizes.rows // 128),](
        own, other, bounds, sequences, sequences.bit_length(), sizes.rows, *corner, *reach
    )
    return bounds
