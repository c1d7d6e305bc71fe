"""A tile of a mask as bits: four words for each row, one for each thread that holds that row.

Note [Partial blocks]
In a partial block of a `BlockMask`, each pair is shown or hidden on its own. A shard, or dropout's
skew, puts tiles across the borders of blocks, so the bits are packed again for each tiling. Only a
tile that touches a partial block gets any, in a slot that follows from the first such block:

    slot = (the block's place, row tile % row span, column tile % column span)

A span is the most tiles that one block can touch. So no two tiles share a slot, the number of slots
is known on the host, and their memory follows the partial blocks. Beside each entry of a tile list
lies its slot, or -1, and each slot names the tile that owns it, or -1.
"""

import math

import triton
import triton.language as tl


def span(block: int, tile: int, start: int) -> int:
    """For blocks that start at 0, and tiles that start at `start`."""
    step = math.gcd(block, tile)
    return -(-(tile - step + -start % step + block) // tile)


@triton.jit
def _bit_of_column(COLUMNS: tl.constexpr) -> tl.tensor:
    """Of each 8 columns, a row's four threads hold two each."""
    strips, pair = tl.arange(0, COLUMNS // 8), tl.arange(0, 2)
    return 2 * strips[None, :, None, None] + pair[None, None, None, :]


@triton.jit
def to_words(shown: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    index = tl.arange(0, COLUMNS)[None, :]
    placed = shown.to(tl.int32) << (index // 8 * 2 + index % 2)
    return tl.sum(tl.sum(placed.reshape(ROWS, COLUMNS // 8, 4, 2), 3), 1)


@triton.jit
def from_words(words: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    return (words[:, None, :, None] >> _bit_of_column(COLUMNS) & 1).reshape(ROWS, COLUMNS) != 0


_INTEGERS = """
    bit_batch bit_heads heads row_tiles column_tiles place_batch place_head place_row place_column
    block_place block_batch block_head block_row block_column height width rows columns first_row
    first_column row_skew column_skew
""".split()  # noqa: SIM905


@triton.jit(do_not_specialize=_INTEGERS)
def pack_partial_tiles(
    bits: tl.tensor,
    bit_batch: tl.int32,  # These two are sizes of `bits`, and of `blocks`.
    bit_heads: tl.int32,
    owners: tl.tensor,
    heads: tl.int32,  # of the lists
    row_tiles: tl.int32,
    column_tiles: tl.int32,
    places: tl.tensor,
    place_batch: tl.int64,  # These are strides.
    place_head: tl.int64,
    place_row: tl.int64,
    place_column: tl.int64,
    blocks: tl.tensor,
    block_place: tl.int64,
    block_batch: tl.int64,
    block_head: tl.int64,
    block_row: tl.int64,
    block_column: tl.int64,
    height: tl.int32,  # of a block
    width: tl.int32,
    rows: tl.int32,
    columns: tl.int32,
    first_row: tl.int32,
    first_column: tl.int32,
    row_skew: tl.int32,
    column_skew: tl.int32,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    AT_ONCE: tl.constexpr,  # rows
) -> None:
    """One program for each slot, batch entry and head of `bits`."""
    program = tl.program_id(0)
    owner = tl.load(owners + program // (bit_batch * bit_heads))
    if owner >= 0:
        bits += program.to(tl.int64) * (ROWS * 4)
        head = (owner // (column_tiles * row_tiles)).to(tl.int64)  # counted through the batch
        places += head // heads * place_batch + head % heads * place_head
        head = (program % (bit_batch * bit_heads)).to(tl.int64)
        blocks += head // bit_heads * block_batch + head % bit_heads * block_head
        column = owner % column_tiles * COLUMNS - column_skew + tl.arange(0, COLUMNS)[None, :]
        real_column = (column >= 0) & (column < columns)
        j, inner_column = (first_column + column) // width, (first_column + column) % width
        for start in range(0, ROWS, AT_ONCE):
            index = start + tl.arange(0, AT_ONCE)[:, None]
            row = owner // column_tiles % row_tiles * ROWS - row_skew + index
            i, inner_row = (first_row + row) // height, (first_row + row) % height
            inside = (row >= 0) & (row < rows) & real_column
            place = tl.load(places + i * place_row + j * place_column, inside, -1).to(tl.int64)
            offsets = place * block_place + inner_row * block_row + inner_column * block_column
            shown = tl.load(blocks + offsets, place >= 0, 1) != 0
            words = to_words(shown, AT_ONCE, COLUMNS)
            tl.store(bits + index * 4 + tl.arange(0, 4)[None, :], words)
