"""What the forward and backward passes share: finding, loading and scoring tiles.

A program owns one tile of rows, which are queries or (for dK and dV) keys, and visits the tiles of
the other kind, its columns. The band, packing and padding all reduce to one range of columns for
each row. The tiles inside every row's range need no masking, and those outside all are skipped:

    . e e i i i e . .        i  interior
    . . e i i i e e .        e  edge

With a bool mask or a block mask, both kinds of tile come from a list: see Note [Tile lists].
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..common import tile_lists
from ..common.dropout import PATCH_SPAN, ROUNDS
from ..common.mask_bits import from_words
from ..common.sizes import Sizes
from ..common.softcap import tanh

_ROUNDS, _PATCH_SPAN = tl.constexpr(ROUNDS), tl.constexpr(PATCH_SPAN)
_FAR = tl.constexpr(2**30)


@dataclass(frozen=True)
class Variant:
    """All that is fixed when a pass is compiled."""

    rows: int
    columns: int
    head_size: int
    value_size: int
    head_width: int  # those two, rounded up by `tile_widths`
    value_width: int
    rows_are_keys: bool
    key_mask: bool
    bool_mask: bool
    block_mask: bool
    mask_mod: bool  # the block mask has partial blocks
    added_mask: bool
    mask_grad: bool
    mask_grad_shared: bool  # by all rows
    packed: bool
    softcap: bool
    dropout: bool


class Strided(NamedTuple):
    data: Any
    strides: Any


class Extras(NamedTuple):
    """A call's options. Those that the variant lacks hold stand-ins."""

    scale: Any
    softcap: Any
    rescale: Any  # of the weights that dropout keeps
    seed: Any
    bounds: Any  # int32 [2, rows], as `Packing` numbers the columns
    key_mask: Any  # Strided [batch, keys]
    mask: Any  # Strided [batch, heads, rows, columns]
    mask_grad: Any
    lists: Any  # `TileLists`


class BlockRange(NamedTuple):
    """A program's rows, and the columns that they see."""

    top: Any  # the first row
    rows: Any
    first: Any  # for each row, its range of columns
    stop: Any
    begin: Any  # the range of all rows together
    end: Any
    edge_begin: Any  # where the tiles start and end: edge, interior, edge
    interior_begin: Any
    interior_end: Any
    edges: Any  # the number of edge tiles


@triton.jit
def _skew(first: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """Tiles start this far before 0, so that they hold whole patches of dropout bits."""
    return first % _PATCH_SPAN if V.dropout else 0


@triton.jit
def locate(sizes: Sizes, heads: tl.tensor, V: tl.constexpr) -> tuple:
    """This program's batch entry, head and first row. Under a causal mask, long tiles go first."""
    skew = _skew(sizes.first_row, V)
    tiles = tl.cdiv(sizes.rows + skew, V.rows)
    head, tile = tl.program_id(0) // tiles, tl.program_id(0) % tiles
    if not V.rows_are_keys:
        tile = tiles - 1 - tile
    return (head // heads).to(tl.int64), (head % heads).to(tl.int64), tile * V.rows - skew


@triton.jit
def _visible_keys(
    extras: Extras, batch: tl.tensor, keys: tl.tensor, inside: tl.tensor
) -> tl.tensor:
    data, strides = extras.key_mask
    return tl.load(data + batch * strides[0] + keys.to(tl.int64) * strides[1], inside, 0) != 0


@triton.jit
def _span_of_key_mask(extras: Extras, batch: tl.tensor, keys: tl.tensor) -> tuple:
    """The range from the first visible key to the last, and whether it has gaps."""
    first, stop, count = tl.full([], _FAR, tl.int32), tl.zeros([], tl.int32), tl.zeros([], tl.int32)
    for start in range(0, keys, 2048):
        run = start + tl.arange(0, 2048)
        visible = _visible_keys(extras, batch, run, run < keys)
        first = tl.minimum(first, tl.min(tl.where(visible, run, _FAR)))
        stop = tl.maximum(stop, tl.max(tl.where(visible, run + 1, 0)))
        count += tl.sum(visible.to(tl.int32))
    return first, stop, count < stop - first


@triton.jit
def find_block_range(
    extras: Extras, sizes: Sizes, batch: tl.tensor, top: tl.tensor, V: tl.constexpr
) -> BlockRange:
    rows = top + tl.arange(0, V.rows)
    real = (rows >= 0) & (rows < sizes.rows)
    first = tl.maximum(rows + sizes.lo, 0)
    stop = tl.where(real, tl.minimum(rows + sizes.hi + 1, sizes.columns), 0)
    if V.packed:
        bounds = extras.bounds + rows
        first = tl.maximum(first, tl.load(bounds, real, 0) - sizes.first_column)
        stop = tl.minimum(stop, tl.load(bounds + sizes.rows, real, 0) - sizes.first_column)
    gaps = False
    if V.key_mask:
        if V.rows_are_keys:
            stop = tl.where(_visible_keys(extras, batch, rows, real), stop, 0)
        else:
            first_key, stop_key, gaps = _span_of_key_mask(extras, batch, sizes.columns)
            first, stop = tl.maximum(first, first_key), tl.minimum(stop, stop_key)

    end = tl.max(tl.where(first < stop, stop, 0))
    begin = tl.minimum(tl.min(tl.where(first < stop, first, _FAR)), end)
    skew = _skew(sizes.first_column, V)
    first_tile = (begin + skew) // V.columns
    stop_tile = tl.where(begin < end, tl.cdiv(end + skew, V.columns), first_tile)
    first_interior = tl.cdiv(tl.max(tl.where(real, first, 0)) + skew, V.columns)
    first_interior = tl.minimum(tl.maximum(first_interior, first_tile), stop_tile)
    stop_interior = (tl.min(tl.where(real, stop, _FAR)) + skew) // V.columns
    stop_interior = tl.minimum(stop_interior, stop_tile)
    stop_interior = tl.where(gaps, first_interior, tl.maximum(stop_interior, first_interior))
    return BlockRange(
        top,
        rows,
        first,
        stop,
        begin,
        end,
        first_tile * V.columns - skew,
        first_interior * V.columns - skew,
        stop_interior * V.columns - skew,
        stop_tile - first_tile - (stop_interior - first_interior),
    )


@triton.jit
def find_list(
    extras: Extras, sizes: Sizes, batch: tl.tensor, head: tl.tensor, top: tl.tensor, V: tl.constexpr
) -> tl.tuple:
    """Where this tile's list is, and how to place its entries. Without a list, stand-ins."""
    if V.bool_mask or V.block_mask:
        entries, strides = extras.lists.entries, extras.lists.strides
        own = batch * strides[0] + head * strides[1] + tl.cdiv(top, V.rows) * strides[2]
        return entries + own, _skew(sizes.first_column, V), sizes.first_row, sizes.first_column, own
    else:
        return 0, 0, 0, 0, 0


@triton.jit
def tile_count(
    block_range: BlockRange, listed: tl.tuple, EDGE: tl.constexpr, V: tl.constexpr
) -> tl.tensor:
    if V.bool_mask or V.block_mask:
        full = tl.load(listed[0] + tile_lists.FULL_COUNT)
        return tl.load(listed[0] + tile_lists.COUNT) - full if EDGE else full
    elif EDGE:
        return block_range.edges
    else:
        return (block_range.interior_end - block_range.interior_begin) // V.columns


@triton.jit
def next_columns(
    extras: Extras,
    block_range: BlockRange,
    listed: tl.tuple,
    batch: tl.tensor,
    index: tl.tensor,
    EDGE: tl.constexpr,
    V: tl.constexpr,
) -> tuple:
    """The first column of an edge or interior tile, which to load, and its kept cells and slot.

    Padding may hold NaN, and a weight of 0 wouldn't hide that, so it is loaded as zeros.
    """
    cells = (0, 0, 0, 0)
    if V.bool_mask or V.block_mask:
        skipped = tl.load(listed[0] + tile_lists.FULL_COUNT) if EDGE else 0
        entry = tl.load(listed[0] + tile_lists.FIRST_ENTRY + skipped + index)
        left = (entry >> tile_lists.INDEX_SHIFT) * V.columns - listed[1]
        slot = 0
        if V.mask_mod and EDGE:
            slot = tl.load(
                extras.lists.slots + listed[4] + tile_lists.FIRST_ENTRY + skipped + index
            )
        pattern = entry >> tile_lists.PATTERN_SHIFT
        cells = (pattern, listed[2] + block_range.top, listed[3] + left, slot)
    elif EDGE:
        left = block_range.edge_begin + index * V.columns
        left += tl.where(
            left < block_range.interior_begin,
            0,
            block_range.interior_end - block_range.interior_begin,
        )
    else:
        left = block_range.interior_begin + index * V.columns
    if EDGE:
        columns = left + tl.arange(0, V.columns)
        wanted = (columns >= block_range.begin) & (columns < block_range.end)
        if V.key_mask and not V.rows_are_keys:
            wanted = _visible_keys(extras, batch, columns, wanted)
    else:
        wanted = tl.full([V.columns], True, tl.int1)
    return left, wanted, cells


@triton.jit
def _in_kept_cells(cells: tl.tuple, V: tl.constexpr) -> tl.tensor:
    pattern, top, left, _ = cells
    rows = (top % tile_lists.CELL + tl.arange(0, V.rows)) // tile_lists.CELL
    columns = (left % tile_lists.CELL + tl.arange(0, V.columns)) // tile_lists.CELL
    return pattern >> (3 * rows[:, None] + columns[None, :]) & 1 != 0


@triton.jit
def _in_slot(
    extras: Extras, batch: tl.tensor, head: tl.tensor, slot: tl.tensor, V: tl.constexpr
) -> tl.tensor:
    """The pairs that partial blocks don't hide. See Note [Partial blocks]."""
    bits, strides = extras.lists.slot_bits, extras.lists.slot_strides
    bits += slot.to(tl.int64) * strides[0] + batch * strides[1] + head * strides[2]
    offsets = tl.arange(0, V.rows)[:, None] * 4 + tl.arange(0, 4)[None, :]
    return from_words(tl.load(bits + offsets, slot >= 0, -1), V.rows, V.columns)


@triton.jit
def _addresses(
    x: Strided,
    batch: tl.tensor,
    head: tl.tensor,
    start: tl.tensor,
    wanted: tl.tensor,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tuple:
    corner = x.data + batch * x.strides[0] + tl.cast(start, tl.int64) * x.strides[1]
    tokens = tl.arange(0, wanted.shape[0]).to(tl.int64)[:, None]
    features = tl.arange(0, WIDTH)[None, :]
    offsets = tokens * x.strides[1] + features.to(tl.int64) * x.strides[3]
    inside = wanted[:, None]
    if SIZE < WIDTH:
        inside = inside & (features < SIZE)
    return corner + head * x.strides[2] + offsets, inside


@triton.jit
def load(
    x: Strided,
    batch: tl.tensor,
    head: tl.tensor,
    start: tl.tensor,
    wanted: tl.tensor,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    addresses, inside = _addresses(x, batch, head, start, wanted, SIZE, WIDTH)
    return tl.load(addresses, inside, 0.0)


@triton.jit
def store(
    x: Strided,
    batch: tl.tensor,
    head: tl.tensor,
    start: tl.tensor,
    wanted: tl.tensor,
    tile: tl.tensor,
    SIZE: tl.constexpr,
) -> None:
    addresses, inside = _addresses(x, batch, head, start, wanted, SIZE, tile.shape[1])
    tl.store(addresses, tile.to(x.data.dtype.element_ty), inside)


@triton.jit
def gemm(a: tl.tensor, b: tl.tensor, total: tl.tensor = None) -> tl.tensor:
    return tl.dot(a.to(b.dtype), b, total, input_precision="ieee")


@triton.jit
def _mask_addresses(
    mask: Strided,
    batch: tl.tensor,
    head: tl.tensor,
    block_range: BlockRange,
    left: tl.tensor,
    wanted: tl.tensor,
) -> tuple:
    rows = block_range.rows.to(tl.int64)[:, None]
    columns = (left + tl.arange(0, wanted.shape[0])).to(tl.int64)[None, :]
    addresses = mask.data + batch * mask.strides[0] + head * mask.strides[1]
    addresses += rows * mask.strides[2] + columns * mask.strides[3]
    return addresses, (block_range.first < block_range.stop)[:, None] & wanted[None, :]


@triton.jit
def add_mask_gradient(
    extras: Extras, block_range: BlockRange, place: tl.tuple, d_scores: tl.tensor, V: tl.constexpr
) -> None:
    batch, head, left, wanted, _ = place
    addresses, inside = _mask_addresses(extras.mask_grad, batch, head, block_range, left, wanted)
    if V.mask_grad_shared:  # One addition for each row would be slow, and its rounding would grow.
        d_scores = tl.sum(tl.where(inside, d_scores, 0.0), 0)[None, :]
        inside = (block_range.rows == tl.maximum(block_range.top, 0))[:, None] & wanted[None, :]
    tl.atomic_add(addresses, d_scores, inside, sem="relaxed")


@triton.jit
def score_unit(extras: Extras, V: tl.constexpr) -> tl.tensor:
    """What scores must still be multiplied by. Left for later, it joins another multiplication."""
    return 1.0 if V.softcap or V.added_mask else extras.scale


@triton.jit
def scores_of(
    extras: Extras,
    block_range: BlockRange,
    own: tl.tensor,
    other: tl.tensor,
    place: tl.tuple,
    EDGE: tl.constexpr,
    V: tl.constexpr,
) -> tuple:
    """A tile's scores in `score_unit`s, -inf where hidden, and the slope of the soft cap."""
    batch, head, left, wanted, cells = place
    scores = gemm(own, other.T)
    slope = 1.0
    if V.softcap:
        capped = tanh(scores * (extras.scale / extras.softcap))
        scores, slope = capped * extras.softcap, 1 - capped * capped
    elif V.added_mask:
        scores *= extras.scale
    if V.added_mask or (V.bool_mask and EDGE):
        addresses, inside = _mask_addresses(extras.mask, batch, head, block_range, left, wanted)
        entries = tl.load(addresses, inside, 0)
        if V.added_mask:
            scores += entries.to(tl.float32)
        else:
            scores = tl.where(entries != 0, scores, float("-inf"))
    if EDGE:
        columns = (left + tl.arange(0, V.columns))[None, :]
        visible = (columns >= block_range.first[:, None]) & (columns < block_range.stop[:, None])
        if V.key_mask:
            visible = visible & wanted[None, :]
        if V.block_mask:
            visible = visible & _in_kept_cells(cells, V)
        if V.mask_mod:
            visible = visible & _in_slot(extras, batch, head, cells[3], V)
        scores = tl.where(visible, scores, float("-inf"))
    return scores, slope


@triton.jit
def _kept_bytes(word: tl.tensor, threshold: tl.tensor) -> tl.tensor:
    bytes_ = word[:, :, :, :, None] >> (8 * tl.arange(0, 4)).to(tl.uint32) & 255
    return (bytes_.to(tl.int32) >= threshold).to(tl.int8)


@triton.jit
def kept(
    extras: Extras, sizes: Sizes, block_range: BlockRange, place: tl.tuple, V: tl.constexpr
) -> tl.tensor:
    """Which of a tile's weights survive. See Note [Dropout bits]."""
    batch, head, left = place[0], place[1], place[2]
    zeros = tl.full([V.rows // 4, V.columns // 4], 0, tl.int32)
    rows = zeros + (sizes.first_row + block_range.top) // 4 + tl.arange(0, V.rows // 4)[:, None]
    columns = zeros + (sizes.first_column + left) // 4 + tl.arange(0, V.columns // 4)[None, :]
    heads, batches = zeros + (sizes.first_head + head).to(tl.int32), zeros + batch.to(tl.int32)
    seed = tl.load(extras.seed)
    if V.rows_are_keys:
        a, b, c, d = tl.philox(seed, rows, columns, heads, batches, _ROUNDS)
    else:
        a, b, c, d = tl.philox(seed, columns, rows, heads, batches, _ROUNDS)
    keep = _kept_bytes(tl.join(tl.join(a, b), tl.join(c, d)), sizes.threshold)
    # The last four dimensions are bit 0 of the key, then of the query; bit 3 of the query, the key.
    keep = keep.reshape(V.rows // 16, 4, V.columns // 16, 4, 2, 2, 2, 2)
    if V.rows_are_keys:
        keep = keep.permute(0, 7, 1, 4, 2, 6, 3, 5)
    else:
        keep = keep.permute(0, 6, 1, 5, 2, 7, 3, 4)
    return keep.reshape(V.rows, V.columns) != 0
