"""Hiding scores at the edges of a block range, and clearing the padding that tiles carry in."""

import math

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from ..common import tile_lists
from ..common.sizes import Sizes
from .block_range import BlockRange, list_entry, row_ranges, run_record, shown_keys
from .compat import sync_partition
from .registers import ROWS, along, by_lane, opaque
from .variant import Extras, hides_columns, lists_runs, lists_tiles, reads_bits


@gluon.jit
def _bits_before(column: gl.tensor, lanes: gl.tensor) -> gl.tensor:
    """A thread has one bit for each of its columns. Set the bits of those before this one."""
    column = gl.maximum(column, 0)
    count = (column >> 3) * 2 + gl.minimum(gl.maximum((column & 7) - 2 * lanes, 0), 2)
    return gl.where(count < 32, (1 << (count & 31)) - 1, -1)


@gluon.jit
def _in_kept_cells(
    entry: gl.tensor,
    sizes: Sizes,
    top: gl.tensor,
    rows: gl.tensor,
    left: gl.tensor,
    lanes: gl.tensor,
) -> gl.tensor:
    CELL: gl.constexpr = tile_lists.CELL
    row_of_cells = (((sizes.first_row + top) & (CELL - 1)) + (rows - top)) // CELL
    kept = entry >> (tile_lists.PATTERN_SHIFT + 3 * row_of_cells)
    border = CELL - ((sizes.first_column + left) & (CELL - 1))
    first, first_two = _bits_before(border, lanes), _bits_before(border + CELL, lanes)
    return (
        (-(kept & 1) & first)
        | (-(kept >> 1 & 1) & (first_two ^ first))
        | (-(kept >> 2 & 1) & ~first_two)
    )


@gluon.jit
def _packed_bits(
    entry: gl.tensor,
    sizes: Sizes,
    extras: Extras,
    block_range: BlockRange,
    rows: gl.tensor,
    lanes: gl.tensor,
) -> gl.tensor:
    strides, index = extras.lists.bit_strides, entry >> tile_lists.INDEX_SHIFT
    tile = block_range.batch.to(gl.int64) * strides[0] + block_range.head.to(gl.int64) * strides[1]
    tile += index.to(gl.int64) * strides[2]
    rows = gl.minimum(gl.maximum(rows, 0), sizes.rows - 1)  # The others are hidden anyway.
    return gl.load(extras.lists.bits + tile + (rows * strides[3] + lanes))


@gluon.jit
def _in_slot(
    extras: Extras, block_range: BlockRange, step: gl.tensor, rows: gl.tensor, lanes: gl.tensor
) -> gl.tensor:
    """The pairs that partial blocks don't hide. See Note [Partial blocks]."""
    slot, strides = (
        gl.load(extras.lists.slots + (block_range.start + step)),
        extras.lists.slot_strides,
    )
    tile = block_range.batch.to(gl.int64) * strides[1] + block_range.head.to(gl.int64) * strides[2]
    tile += gl.maximum(slot, 0).to(gl.int64) * strides[0]
    words = gl.load(extras.lists.slot_bits + tile + ((rows - block_range.top) * 4 + lanes))
    return words | (slot >> 31)  # A tile without a slot has -1.


@gluon.jit
def hide(
    scores: gl.tensor,
    sizes: Sizes,
    extras: Extras,
    block_range: BlockRange,
    step: gl.tensor,
    left: gl.tensor,
    GROUP: gl.constexpr,
    V: gl.constexpr,
    HIDDEN: gl.constexpr = -math.inf,
) -> gl.tensor:
    """The scores of an edge, with `HIDDEN` where they are hidden."""
    # Without a side effect in the caller's branch, the compiler would mask at every step.
    left = opaque(left)
    split = by_lane(scores)
    LAYOUT: gl.constexpr = split.type.layout
    lanes = along(2, 4, LAYOUT)
    if V.plain:
        visible = _bits_before(block_range.end - left, lanes)
    else:
        # If these rows were known before the loop, their ranges would take registers all along.
        rows = opaque(block_range.top) + GROUP * ROWS + along(0, ROWS, LAYOUT)
        first, stop = row_ranges(sizes, extras, block_range.batch, rows, V)
        visible = _bits_before(stop - left, lanes) & ~_bits_before(first - left, lanes)
    if lists_tiles(V):
        entry = list_entry(extras, block_range, step)
        if V.block_mask:
            visible &= _in_kept_cells(entry, sizes, block_range.top, rows, left, lanes)
        if reads_bits(V):
            visible &= _packed_bits(entry, sizes, extras, block_range, rows, lanes)
        if V.mask_mod:
            visible &= _in_slot(extras, block_range, step, rows, lanes)
    elif lists_runs(V):
        visible &= gl.load(run_record(extras, block_range, step) + lanes)
    bit = 1 << along(1, V.columns // 8, LAYOUT) * 2 + along(3, 2, LAYOUT)
    split = gl.where(visible & bit != 0, split, HIDDEN)
    return gl.convert_layout(split.reshape(scores.shape), scores.type.layout, assert_trivial=True)


# Note [Padding]
# Padding may hold NaN, which a weight of 0 doesn't hide, so it is cleared in shared memory.
# Warpgroups may clear one tile at the same time, because they all write the same values.

_BY_ROW = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
_PART = gl.constexpr(32)  # rows at a time, to spare registers


@gluon.jit
def _keep_rows(tiles: gl.tuple, FIRST: gl.constexpr, wanted: gl.tensor) -> None:
    for index in gl.static_range(len(tiles)):
        part = tiles[index].slice(FIRST, _PART)
        values = part.load(_BY_ROW)
        part.store(gl.where(wanted[:, None], values, gl.zeros_like(values)))


@gluon.jit
def clear_columns(
    tiles: gl.tuple,
    sizes: Sizes,
    extras: Extras,
    block_range: BlockRange,
    left: gl.tensor,
    V: gl.constexpr,
) -> None:
    """In a step's tile, clear the tokens that lie past the range or that the key mask hides."""
    for first in gl.static_range(0, gl.constexpr(V.columns), _PART):
        tokens = left + first + gl.arange(0, _PART, gl.SliceLayout(1, _BY_ROW))
        wanted = tokens < block_range.end
        if hides_columns(V):
            wanted &= shown_keys(extras, block_range.batch, tokens, sizes.columns)
        _keep_rows(tiles, first, wanted)
    fence_async_shared()
    sync_partition()


@gluon.jit
def clear_rows(
    tiles: gl.tuple,
    sizes: Sizes,
    extras: Extras,
    block_range: BlockRange,
    GROUP: gl.constexpr,
    V: gl.constexpr,
) -> None:
    """In a program's own tile, clear this warpgroup's tokens that see nothing."""
    for offset in gl.static_range(GROUP * ROWS, (GROUP + 1) * ROWS, _PART):
        tokens = block_range.top + offset + gl.arange(0, _PART, gl.SliceLayout(1, _BY_ROW))
        first, stop = row_ranges(sizes, extras, block_range.batch, tokens, V)
        _keep_rows(tiles, offset, first < stop)
    fence_async_shared()
    sync_partition()
