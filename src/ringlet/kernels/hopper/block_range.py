"""Which blocks of columns a tile of rows visits. Rows are queries, or for dK and dV, keys.

The band, packing and padding reduce to one range of columns for each row. The mainloop takes one
step for each block in the union of those ranges. Only the edges, which are the blocks that reach
outside their intersection, need masking:

    . e e i i i e . .        i  inner
    . . e i i i e e .        e  edge

With a key mask, steps come from a list of the runs of keys that aren't wholly hidden. With a
bool mask or a block mask, they come from the tile's own list: see Note [Tile lists].
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..common import tile_lists
from ..common.sizes import Sizes
from .registers import ROWS
from .tables import BEFORE, LEFT, PARTLY_HIDDEN, RECORD
from .variant import Extras, has_bias, lists_runs, lists_tiles, skew_mask

_FAR = gl.constexpr(2**30)


class BlockRange(NamedTuple):
    """A work tile: which rows it has, and the blocks of columns that they visit."""

    batch: Any
    head: Any
    top: Any  # the first row
    start: Any  # the first column, or with a list, where its first step is
    steps: Any
    inner_begin: Any  # the columns that all rows see
    inner_end: Any
    end: Any  # no row sees this column, or any after it
    slot: Any  # the batch of the result, of which each split of the keys has its own


@gluon.jit
def skew(first: gl.tensor, V: gl.constexpr) -> gl.tensor:
    """Tiles start this far before 0, so that they hold whole patches of dropout bits."""
    return first & skew_mask(V)


@gluon.jit
def shown_keys(extras: Extras, batch: gl.tensor, keys: gl.tensor, count: gl.tensor) -> gl.tensor:
    inside = (keys >= 0) & (keys < count)
    return gl.load(extras.key_mask + batch.to(gl.int64) * count + keys, inside, 0) != 0


@gluon.jit
def row_ranges(
    sizes: Sizes, extras: Extras, batch: gl.tensor, rows: gl.tensor, V: gl.constexpr
) -> gl.tuple:
    """The first column that each row sees, and the one after its last."""
    real = (rows >= 0) & (rows < sizes.rows)
    first = gl.maximum(rows + sizes.lo, 0)
    stop = gl.where(real, gl.minimum(rows + sizes.hi + 1, sizes.columns), 0)
    if V.packed:
        first = gl.maximum(first, gl.load(extras.bounds + rows, real, 0))
        stop = gl.minimum(stop, gl.load(extras.bounds + sizes.rows + rows, real, 0))
    if V.key_mask and V.rows_are_keys:
        stop = gl.where(shown_keys(extras, batch, rows, sizes.rows), stop, 0)
    return first, stop


@gluon.jit
def find_block_range(
    sizes: Sizes, extras: Extras, batch: gl.tensor, head: gl.tensor, top: gl.tensor, V: gl.constexpr
) -> BlockRange:
    """Run by one warp."""
    begin, end = gl.to_tensor(_FAR), gl.to_tensor(0)
    inner_begin, inner_end = end, begin
    for group in gl.static_range(gl.constexpr(V.groups)):
        rows = top + group * ROWS + gl.arange(0, ROWS, gl.BlockedLayout([1], [32], [1], [0]))
        first, stop = row_ranges(sizes, extras, batch, rows, V)
        begin = gl.minimum(begin, gl.min(gl.where(first < stop, first, _FAR), 0))
        end = gl.maximum(end, gl.max(gl.where(first < stop, stop, 0), 0))
        if not V.adds_dq:  # Rows outside the tensor aren't stored, so they needn't be masked.
            real = (rows >= 0) & (rows < sizes.rows)
            first, stop = gl.where(real, first, 0), gl.where(real, stop, _FAR)
        inner_begin = gl.maximum(inner_begin, gl.max(first, 0))
        inner_end = gl.minimum(inner_end, gl.min(stop, 0))

    IS_ON_GRID: gl.constexpr = lists_runs(V) or V.adds_dq or V.int8 or has_bias(V)
    ALIGN: gl.constexpr = V.columns if IS_ON_GRID else skew_mask(V) + 1
    before = skew(sizes.first_column, V)
    start = (gl.minimum(begin, end) + before) // ALIGN * ALIGN
    steps = gl.where(begin < end, gl.cdiv(end + before - start, V.columns), 0)
    if lists_tiles(V):
        strides = extras.lists.strides
        own = batch * strides[0] + head * strides[1] + gl.cdiv(top, ROWS * V.groups) * strides[2]
        start = own + tile_lists.FIRST_ENTRY
        steps = gl.load(extras.lists.entries + own + tile_lists.COUNT)
    elif lists_runs(V):
        records = batch * (gl.cdiv(sizes.columns + before, V.columns) + 1)
        counts = extras.key_runs + (records + start // V.columns) * RECORD + BEFORE
        skipped = gl.load(counts)
        start, steps = records + skipped, gl.load(counts + steps * RECORD) - skipped
    else:
        start -= before
    return BlockRange(batch, head, top, start, steps, inner_begin, inner_end, end, batch)


@gluon.jit
def split_block_range(
    block_range: BlockRange,
    split: gl.tensor,
    splits: gl.tensor,
    batches: gl.tensor,
    V: gl.constexpr,
) -> BlockRange:
    """One of several runs of a range's steps, as even as they can be."""
    first, stop = block_range.steps * split // splits, block_range.steps * (split + 1) // splits
    start = block_range.start + first * (1 if lists_runs(V) or lists_tiles(V) else V.columns)
    inner = block_range.inner_begin, block_range.inner_end
    slot = split * batches + block_range.batch
    return BlockRange(
        block_range.batch,
        block_range.head,
        block_range.top,
        start,
        stop - first,
        *inner,
        block_range.end,
        slot,
    )


@gluon.jit
def run_record(extras: Extras, block_range: BlockRange, step: gl.tensor) -> gl.tensor:
    return extras.key_runs + (block_range.start + step) * RECORD


@gluon.jit
def list_entry(extras: Extras, block_range: BlockRange, step: gl.tensor) -> gl.tensor:
    return gl.load(extras.lists.entries + (block_range.start + step))


@gluon.jit
def left_of(
    sizes: Sizes, extras: Extras, block_range: BlockRange, step: gl.tensor, V: gl.constexpr
) -> gl.tensor:
    """A step's first column."""
    if lists_tiles(V):
        index = list_entry(extras, block_range, step) >> tile_lists.INDEX_SHIFT
        return index * V.columns - skew(sizes.first_column, V)
    elif lists_runs(V):
        return gl.load(run_record(extras, block_range, step) + LEFT)
    else:
        return block_range.start + step * V.columns


@gluon.jit
def is_edge(
    extras: Extras, block_range: BlockRange, step: gl.tensor, left: gl.tensor, V: gl.constexpr
) -> gl.tensor:
    edge = left + V.columns > block_range.inner_end
    if not V.plain:
        edge |= left < block_range.inner_begin
    if lists_tiles(V):
        edge |= list_entry(extras, block_range, step) & tile_lists.PARTIAL != 0
    elif lists_runs(V):
        edge |= gl.load(run_record(extras, block_range, step) + PARTLY_HIDDEN) != 0
    return edge
