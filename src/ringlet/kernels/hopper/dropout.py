"""Dropout in a warpgroup's registers. See Note [Dropout bits].

A thread needs two of the four words of a patch, and the lane that holds the neighbouring row needs
the other two. So each runs Philox for every second patch, and they trade.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..common.dropout import ROUNDS
from ..common.sizes import Sizes
from .block_range import BlockRange
from .registers import ROWS, accumulator_layout, along, opaque

_ROUNDS = gl.constexpr(ROUNDS)


@gluon.jit
def _philox(seed: gl.tensor, a: gl.tensor, b: gl.tensor, c: gl.tensor, d: gl.tensor) -> gl.tuple:
    # Opaque, or all the rounds' keys would be computed before the loop, and take 14 registers.
    low_key, high_key = opaque(seed.to(gl.uint32)), opaque((seed >> 32).to(gl.uint32))
    a, b, c, d = a.to(gl.uint32), b.to(gl.uint32), c.to(gl.uint32), d.to(gl.uint32)
    for _ in gl.static_range(_ROUNDS):
        first, second = a.to(gl.uint64) * 0xD2511F53, c.to(gl.uint64) * 0xCD9E8D57
        a = (second >> 32).to(gl.uint32) ^ b ^ low_key
        c = (first >> 32).to(gl.uint32) ^ d ^ high_key
        b, d = second.to(gl.uint32), first.to(gl.uint32)
        low_key, high_key = low_key + 0x9E3779B9, high_key + 0xBB67AE85
    return a, b, c, d


@gluon.jit
def _trade(for_even_row: gl.tensor, for_odd_row: gl.tensor, odd: gl.tensor) -> gl.tensor:
    """From words of every second patch, this row's word of each patch."""
    sent = gl.where(odd, for_even_row, for_odd_row)
    swap: gl.constexpr = "shfl.sync.bfly.b32 $0, $1, 4, 31, -1;"
    received = gl.inline_asm_elementwise(swap, "=r,r", [sent], gl.uint32, False, 1)
    both = gl.join(gl.where(odd, received, for_even_row), gl.where(odd, for_odd_row, received))
    return both.permute(0, 1, 2, 4, 3).reshape([4, 8, 2 * sent.shape[2], 4])


@gluon.jit
def _compare_bytes(word: gl.tensor, threshold: gl.tensor) -> gl.tensor:
    """Each byte's top bit becomes the carry of byte + (256 - threshold): whether it is kept."""
    addend = (256 - threshold).to(gl.uint32) * 0x01010101
    carry_in = (word & 0x7F7F7F7F) + (addend & 0x7F7F7F7F)
    return word & addend | (word | addend) & carry_in


@gluon.jit
def draw(
    seed: gl.tensor,
    sizes: Sizes,
    block_range: BlockRange,
    head: gl.tensor,
    left: gl.tensor,
    GROUP: gl.constexpr,
    V: gl.constexpr,
) -> gl.tuple:
    """The words of even and of odd columns, as [warp, row, patch, lane]."""
    PAIRS: gl.constexpr = V.columns // 32
    LAYOUT: gl.constexpr = gl.BlockedLayout(
        [1, 1, PAIRS, 1], [1, 8, 1, 4], [4, 1, 1, 1], [3, 2, 1, 0]
    )
    row = along(1, 8, LAYOUT)
    rows = (
        (sizes.first_row + block_range.top + GROUP * ROWS >> 2)
        + along(0, 4, LAYOUT) * 4
        + (row >> 1)
    )
    columns = (sizes.first_column + left >> 2) + ((row & 1) * 4 + along(3, 4, LAYOUT))
    columns += along(2, PAIRS, LAYOUT) * 8
    rows, columns = gl.broadcast(rows, columns)
    if V.rows_are_keys:
        a, c, b, d = _philox(seed, rows, columns, sizes.first_head + head, block_range.batch)
    else:
        a, b, c, d = _philox(seed, columns, rows, sizes.first_head + head, block_range.batch)
    even, odd = _trade(a, c, row & 1 != 0), _trade(b, d, row & 1 != 0)
    return _compare_bytes(even, sizes.threshold), _compare_bytes(odd, sizes.threshold)


@gluon.constexpr_function
def _spread_signs(byte: int) -> str:
    return f"prmt.b32 $0, $1, $2, {0xCC88 + 0x1111 * byte};"


@gluon.jit
def _pair_masks(words: gl.tuple, BYTE: gl.constexpr) -> gl.tensor:
    return gl.inline_asm_elementwise(_spread_signs(BYTE), "=r,r,r", words, gl.int32, True, 1)


@gluon.jit
def masks(words: gl.tuple, V: gl.constexpr) -> gl.tensor:
    """For each weight, the mask of its pair of columns: 16 ones for each that is kept."""
    LOWER: gl.constexpr = 1 if V.rows_are_keys else 2  # the byte of row r + 8
    upper = gl.join(_pair_masks(words, 0), _pair_masks(words, 3 - LOWER))
    lower = gl.join(_pair_masks(words, LOWER), _pair_masks(words, 3))
    pairs = gl.join(upper, lower)
    whole = gl.join(pairs, pairs).permute(0, 5, 1, 2, 4, 3, 6).reshape([ROWS, V.columns])
    return gl.convert_layout(whole, accumulator_layout(V.columns), assert_trivial=True)


@gluon.jit
def drop(x: gl.tensor, masks: gl.tensor) -> gl.tensor:
    if x.dtype == gl.float32:
        odd = gl.arange(0, x.shape[1], gl.SliceLayout(0, x.type.layout)) & 1
        return gl.where(masks & (1 << 16 * odd)[None, :] != 0, x, 0.0)
    else:
        both: gl.constexpr = "and.b32 $0, $1, $2;"
        return gl.inline_asm_elementwise(both, "=r,r,r,r", [x, masks], x.dtype, True, 2)
