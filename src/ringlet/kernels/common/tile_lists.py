"""From a bool mask or a block mask to the tiles that a kernel visits, on the device.

Note [Tile lists]
Each tile of rows gets a list of the tiles of columns in which it sees anything. The band, packing
and padding count too. A list starts with two counts, and its full tiles come before its partial
ones:

    full | all | entry, entry, ...

An entry is a tile's index, a flag for a partial tile, and a pattern. A block mask is constant in
cells of 64 x 64 global positions, and a tile touches at most 3 x 3 of them wherever a shard starts.
So the pattern's nine bits describe it, and a partial tile of a block mask reads no more memory.

A dense mask is first reduced to each tile's state. For `hopper` it is also packed into bits, as one
word for each thread and row. Nothing is read on the host, so a mask may change inside a CUDA graph.
The tiles that a `mask_mod` decides get bits of their own: see Note [Partial blocks].
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...common.errors import UnsupportedError
from ...masks import block_sparse
from .call import Call
from .mask_bits import pack_partial_tiles, span, to_words
from .sizes import Sizes

FULL_COUNT, COUNT, FIRST_ENTRY = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)
PARTIAL, PATTERN_SHIFT, INDEX_SHIFT = tl.constexpr(1), tl.constexpr(1), tl.constexpr(10)
CELL = tl.constexpr(block_sparse.CELL)
_SEES_SOME, _MISSES_SOME = tl.constexpr(1), tl.constexpr(2)  # a tile's state
_FAR, _AT_ONCE = tl.constexpr(2**30), tl.constexpr(128)
_PAIRS_AT_ONCE = 4096  # Each has two addresses, which must fit in registers.


class TileLists(NamedTuple):
    entries: Any
    strides: Any  # of the batch, the head and the tile of rows
    bits: Any  # four words for each row and tile of columns
    bit_strides: Any  # of the batch, the head, the tile of columns and the row


class TileListsWithSlots(NamedTuple):
    """For a call with partial blocks. Other calls' kernels don't get the last three arguments."""

    entries: Any
    strides: Any
    bits: Any
    bit_strides: Any
    slots: Any  # laid out like `entries`
    slot_bits: Any  # four words for each row of a slot's tile
    slot_strides: Any  # of the slot, the batch and the head


class Tiles(NamedTuple):
    """How a kernel divides its block."""

    rows: int
    columns: int
    row_skew: int  # Tiles start this far before 0.
    column_skew: int
    by_keys: bool  # The rows are keys.


def is_listed(call: Call) -> bool:
    return call.block_mask is not None or _has_bool_mask(call)


def differs_by_head(call: Call) -> bool:
    if call.partial_blocks is not None and call.partial_blocks.blocks.shape[2] > 1:
        return True
    mask = call.mask if call.block_mask is None else call.block_mask.keep
    return mask is not None and is_listed(call) and mask.shape[1] > 1


def _has_bool_mask(call: Call) -> bool:
    return call.mask is not None and call.mask.dtype == torch.bool


def tile_lists(
    call: Call, sizes: Sizes, tiles: Tiles, bounds: Any, wants_bits: bool, fills: bool = True
) -> TileLists | TileListsWithSlots:
    """`bounds` are those of packed sequences, from the block's corner, or None.

    Without `fills`, nothing is launched, which is enough to compile a kernel for.
    """
    keep = None if call.block_mask is None else call.block_mask.keep
    dense = call.mask if _has_bool_mask(call) else None
    cells = [size // CELL.value for size in call.block_mask.sizes] if call.block_mask else [1, 1]
    of_rows, of_columns = None, call.key_mask
    if tiles.by_keys:
        keep, dense, cells = _transposed(keep), _transposed(dense), cells[::-1]
        of_rows, of_columns = of_columns, of_rows
    given = [x for x in (keep, dense, call.key_mask) if x is not None]
    batch, heads = max(map(len, given)), max(x.shape[1] for x in given if x.dim() == 4)
    row_tiles = -(-(sizes.rows + tiles.row_skew) // tiles.rows)
    column_tiles = -(-(sizes.columns + tiles.column_skew) // tiles.columns)
    # Triton compiles again for a stride that stops being a multiple of 16.
    length = -(-(FIRST_ENTRY.value + column_tiles) // 16) * 16
    if batch * heads * row_tiles * length >= 2**31:  # The kernels index the lists in 32 bits.
        raise UnsupportedError(
            f"mask has {batch * heads} different patterns of {row_tiles} x {column_tiles} tiles, "
            "which is more than one call can list. Attend with fewer heads at a time."
        )
    entries = given[0].new_empty((batch, heads, row_tiles, length), dtype=torch.int32)
    states, bits, slots = None, None, _NO_SLOTS
    if call.partial_blocks is not None:
        slots = _slots_for(call.partial_blocks, entries, sizes, tiles)
    if fills:
        with torch.cuda.device(entries.get_device()):
            if dense is not None or of_columns is not None:
                states, bits = _states_and_bits(dense, of_columns, sizes, tiles, wants_bits)
            list_tiles[batch * heads * row_tiles,](
                *(entries, length, heads, row_tiles, column_tiles),
                *(states, *_strides(states, 4), keep, *_strides(keep, 4), *cells),
                *(of_rows, *_strides(of_rows, 2), bounds),
                *(sizes.rows, sizes.columns, sizes.lo, sizes.hi),
                *(sizes.first_row, sizes.first_column, tiles.row_skew, tiles.column_skew),
                *(slots.places, *_strides(slots.places, 4), slots.of_entries, slots.owners),
                *(*slots.spans, tiles.rows, tiles.columns),
            )
            if slots is not _NO_SLOTS:
                _fill_slots(slots, (heads, row_tiles, column_tiles), sizes, tiles)
    lists = entries, _strides(entries, 4)[:3], 0 if bits is None else bits, _strides(bits, 5)[:4]
    if slots is _NO_SLOTS:
        return TileLists(*lists)
    return TileListsWithSlots(*lists, slots.of_entries, slots.bits, _strides(slots.bits, 5)[:3])


class _Slots(NamedTuple):
    """See Note [Partial blocks]."""

    places: Any = None  # These two are `PartialBlocks`, by rows and columns.
    blocks: Any = None
    spans: tuple[int, int] = (1, 1)
    of_entries: Any = None
    owners: Any = None  # A tile is numbered through all the lists.
    bits: Any = None


_NO_SLOTS = _Slots()


def _slots_for(
    partial: block_sparse.PartialBlocks, entries: Tensor, sizes: Sizes, tiles: Tiles
) -> _Slots:
    places, blocks = (x.mT for x in partial) if tiles.by_keys else partial
    count, batch, heads, height, width = blocks.shape
    spans = (
        span(height, tiles.rows, sizes.first_row - tiles.row_skew),
        span(width, tiles.columns, sizes.first_column - tiles.column_skew),
    )
    owners = entries.new_full((count * spans[0] * spans[1],), -1)
    bits = entries.new_empty((len(owners), batch, heads, tiles.rows, 4))
    return _Slots(places, blocks, spans, torch.empty_like(entries), owners, bits)


def _fill_slots(slots: _Slots, counts: tuple[int, int, int], sizes: Sizes, tiles: Tiles) -> None:
    places, blocks, bits = slots.places, slots.blocks, slots.bits
    pack_partial_tiles[bits.shape[:3].numel(),](
        *(bits, *bits.shape[1:3], slots.owners, *counts),
        *(places, *_strides(places, 4), blocks, *_strides(blocks, 5), *blocks.shape[3:]),
        *(sizes.rows, sizes.columns, sizes.first_row, sizes.first_column),
        *(tiles.row_skew, tiles.column_skew, tiles.rows, tiles.columns),
        min(tiles.rows, _PAIRS_AT_ONCE // tiles.columns),
        num_warps=8,
    )


def _transposed(mask: Tensor | None) -> Tensor | None:
    return None if mask is None else mask.mT


def _strides(x: Tensor | None, dims: int) -> tuple[int, ...]:
    """0 where it is broadcast."""
    if x is None:
        return (0,) * dims
    return tuple([stride * (size > 1) for size, stride in zip(x.shape, x.stride(), strict=True)])


def _states_and_bits(
    dense: Tensor | None, key_mask: Tensor | None, sizes: Sizes, tiles: Tiles, wants_bits: bool
) -> tuple[Tensor, Tensor | None]:
    """Where the masks are broadcast, so are these, and their memory stays that of the masks."""
    given = [x for x in (dense, key_mask) if x is not None]
    shape = (1, 1, 1, 1) if dense is None else dense.shape
    batch, heads = max(map(len, given)), shape[1]
    rows, row_skew, height = (sizes.rows, tiles.row_skew, tiles.rows) if shape[2] > 1 else (1, 0, 1)
    columns, column_skew = sizes.columns, tiles.column_skew
    if shape[3] == 1 and key_mask is None:
        columns, column_skew = tiles.columns, 0
    counts = -(-(rows + row_skew) // height), -(-(columns + column_skew) // tiles.columns)
    states = given[0].new_empty((batch, heads, *counts), dtype=torch.uint8)
    bits = None
    if wants_bits:
        bits = states.new_empty((batch, heads, counts[1], rows, 4), dtype=torch.int32)
    pack_mask[states.numel(),](
        *(states, bits, dense, _strides(dense, 4), key_mask, _strides(key_mask, 2), heads, *counts),
        *(rows, columns, row_skew, column_skew, height, tiles.columns),
        num_warps=8 if height > 64 else 4,
    )
    return states, bits


@triton.jit(do_not_specialize=["heads", "row_tiles", "column_tiles"])
def pack_mask(
    states: tl.tensor,
    bits: tl.tensor,
    dense: tl.tensor,
    strides: tl.tuple,
    key_mask: tl.tensor,
    key_strides: tl.tuple,
    heads: tl.int32,
    row_tiles: tl.int32,
    column_tiles: tl.int32,
    rows: tl.int32,
    columns: tl.int32,
    row_skew: tl.int32,
    column_skew: tl.int32,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """One program for each tile."""
    program = tl.program_id(0)
    column_tile, row_tile = program % column_tiles, program // column_tiles % row_tiles
    head = (program // (column_tiles * row_tiles)).to(tl.int64)  # counted through the batch
    row = row_tile * ROWS - row_skew + tl.arange(0, ROWS)[:, None]
    column = column_tile * COLUMNS - column_skew + tl.arange(0, COLUMNS)[None, :]
    real_row, real_column = (row >= 0) & (row < rows), (column >= 0) & (column < columns)
    inside = real_row & real_column
    shown = inside
    if dense is not None:
        dense += head // heads * strides[0] + head % heads * strides[1]
        offsets = row.to(tl.int64) * strides[2] + column.to(tl.int64) * strides[3]
        shown = tl.load(dense + offsets, inside, 0) != 0
    if key_mask is not None:
        key_mask += head // heads * key_strides[0] + column.to(tl.int64) * key_strides[1]
        shown &= tl.load(key_mask, real_column, 0) != 0
    sees, misses = tl.max(shown.to(tl.int32)), tl.max((inside & ~shown).to(tl.int32))
    tl.store(states + program, (sees * _SEES_SOME + misses * _MISSES_SOME).to(tl.uint8))
    if bits is not None:
        words = to_words(shown, ROWS, COLUMNS)
        bits += ((head * column_tiles + column_tile) * rows + row) * 4 + tl.arange(0, 4)[None, :]
        tl.store(bits, words, real_row)


@triton.jit
def _cell(corner: tl.tensor, stop: tl.tensor, cells: tl.tensor, NUMBER: tl.constexpr) -> tuple:
    """The block of a tile's nth cell, and whether the tile reaches it. Positions are global."""
    cell = corner // CELL + NUMBER
    return (cell // cells).to(tl.int64), cell * CELL < stop


_LIST_INTEGERS = """
    length heads row_tiles column_tiles state_batch state_head state_row state_column keep_batch
    keep_head keep_row keep_column row_cells column_cells mask_batch mask_row rows columns lo hi
    first_row first_column row_skew column_skew place_batch place_head place_row place_column
    row_span column_span
""".split()  # noqa: SIM905


@triton.jit(do_not_specialize=_LIST_INTEGERS)
def list_tiles(
    entries: tl.tensor,
    length: tl.int32,
    heads: tl.int32,
    row_tiles: tl.int32,
    column_tiles: tl.int32,
    states: tl.tensor,
    state_batch: tl.int32,  # These are strides.
    state_head: tl.int32,
    state_row: tl.int32,
    state_column: tl.int32,
    keep: tl.tensor,
    keep_batch: tl.int64,
    keep_head: tl.int64,
    keep_row: tl.int64,
    keep_column: tl.int64,
    row_cells: tl.int32,  # in a block
    column_cells: tl.int32,
    row_mask: tl.tensor,
    mask_batch: tl.int64,
    mask_row: tl.int64,
    bounds: tl.tensor,
    rows: tl.int32,
    columns: tl.int32,
    lo: tl.int32,
    hi: tl.int32,
    first_row: tl.int32,
    first_column: tl.int32,
    row_skew: tl.int32,
    column_skew: tl.int32,
    places: tl.tensor,
    place_batch: tl.int64,
    place_head: tl.int64,
    place_row: tl.int64,
    place_column: tl.int64,
    slots: tl.tensor,
    owners: tl.tensor,
    row_span: tl.int32,
    column_span: tl.int32,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """One program for each list."""
    program = tl.program_id(0)
    entries += program.to(tl.int64) * length
    batch, head = program // (row_tiles * heads), program // row_tiles % heads
    if places is not None:
        slots += program.to(tl.int64) * length
        places += batch.to(tl.int64) * place_batch + head.to(tl.int64) * place_head
    top = program % row_tiles * ROWS - row_skew
    row = top + tl.arange(0, ROWS)
    real = (row >= 0) & (row < rows)
    first, stop = tl.maximum(row + lo, 0), tl.where(real, tl.minimum(row + hi + 1, columns), 0)
    if bounds is not None:
        first = tl.maximum(first, tl.load(bounds + row, real, 0))
        stop = tl.minimum(stop, tl.load(bounds + rows + row, real, 0))
    if row_mask is not None:
        stop = tl.where(tl.load(row_mask + batch * mask_batch + row * mask_row, real, 0), stop, 0)
    end = tl.max(tl.where(first < stop, stop, 0))
    begin = tl.minimum(tl.min(tl.where(first < stop, first, _FAR)), end)
    inner_begin, inner_end = tl.max(tl.where(real, first, 0)), tl.min(tl.where(real, stop, _FAR))
    stop_tile = tl.where(begin < end, tl.cdiv(end + column_skew, COLUMNS), 0)

    count = tl.zeros([], tl.int32)
    for is_partial in range(2):
        for start in range((begin + column_skew) // COLUMNS, stop_tile, _AT_ONCE):
            tile = start + tl.arange(0, _AT_ONCE)
            left = tile * COLUMNS - column_skew
            sees, misses = tile < stop_tile, (left < inner_begin) | (left + COLUMNS > inner_end)
            pattern = tl.zeros_like(tile)
            first_place = pattern - 1
            if states is not None:
                place = batch * state_batch + head * state_head + program % row_tiles * state_row
                state = tl.load(states + place + tile * state_column, sees, 0).to(tl.int32)
                sees, misses = state & _SEES_SOME != 0, misses | (state & _MISSES_SOME != 0)
            if keep is not None:
                bottom = first_row + tl.minimum(top + ROWS, rows)
                right = first_column + tl.minimum(left + COLUMNS, columns)
                for bit in tl.static_range(9):
                    i, has_rows = _cell(first_row + top, bottom, row_cells, bit // 3)
                    j, has_columns = _cell(first_column + left, right, column_cells, bit % 3)
                    offsets = batch * keep_batch + head * keep_head + i * keep_row + j * keep_column
                    touched = sees & has_rows & has_columns
                    kept = tl.load(keep + offsets, touched, 0) != 0
                    pattern |= kept.to(tl.int32) << bit
                    misses |= touched & ~kept
                    if places is not None:
                        offsets = i * place_row + j * place_column
                        wanted = touched & (first_place < 0)
                        first_place = tl.load(places + offsets, wanted, first_place)
                sees &= pattern != 0
            if places is not None:
                misses |= first_place >= 0
            chosen = (sees & (misses.to(tl.int32) == is_partial)).to(tl.int32)
            entry = tile << INDEX_SHIFT | pattern << PATTERN_SHIFT | is_partial * PARTIAL
            position = FIRST_ENTRY + count + tl.cumsum(chosen, 0) - 1
            tl.store(entries + position, entry, chosen != 0)
            if places is not None:
                slot = first_place * row_span + program % row_tiles % row_span
                slot = tl.where(first_place < 0, -1, slot * column_span + tile % column_span)
                tl.store(slots + position, slot, chosen != 0)
                # Lists that differ only by the key mask share slots, and any may be the owner.
                tl.store(owners + slot, program * column_tiles + tile, (chosen != 0) & (slot >= 0))
            count += tl.sum(chosen, 0)
        tl.store(entries + tl.where(is_partial == 0, FULL_COUNT, COUNT), count)
