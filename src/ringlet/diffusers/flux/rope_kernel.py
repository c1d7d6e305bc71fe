"""From projections to attention's input in one pass: bias, RMS norm, RoPE and pack."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

_TILE, _WARPS = 1024, 2  # elements, and the warps that share them


class Operand(NamedTuple):
    """One of q, k and v. Heads take two dimensions, so that a pack's are a strided view."""

    x: Tensor  # [batch, tokens, ranks, heads, size]
    bias: Tensor | None  # broadcast to the same
    weight: Tensor | None  # [size], for a norm
    eps: float
    out: Tensor


@triton.jit
def _at(strided: tl.tuple, index: tl.tuple) -> tl.tensor:
    pointers, strides = strided
    for dim in tl.static_range(len(index)):
        pointers = pointers + index[dim] * strides[dim]
    return pointers


@triton.jit(do_not_specialize=["tokens"])  # A new length mustn't compile it again.
def norm_and_rope(
    operands: tl.tuple,  # Each tensor comes with its strides, and an absent one is an empty tuple.
    cosines: tl.tuple,
    sines: tl.tuple,
    tokens: tl.tensor,
    RANKS: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    TILES: tl.constexpr = (RANKS * HEADS + ROWS - 1) // ROWS
    place, tile = tl.program_id(0) // TILES, tl.program_id(0) % TILES
    batch, token = (place // tokens).to(tl.int64), (place % tokens).to(tl.int64)
    rows, columns = tile * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, WIDTH)[None, :]
    real, columns = (rows < RANKS * HEADS) & (columns < SIZE), columns.broadcast_to(ROWS, WIDTH)
    index = batch, token, (rows // HEADS).to(tl.int64), (rows % HEADS).to(tl.int64), columns
    cos = tl.load(_at(cosines, (token, columns)), real).to(tl.float32)
    sin = tl.load(_at(sines, (token, columns)), real).to(tl.float32)
    for n in tl.static_range(len(operands)):
        x = tl.load(_at(operands[n].x, index), real, 0.0).to(tl.float32)
        if len(operands[n].bias) > 0:
            x += tl.load(_at(operands[n].bias, index), real, 0.0).to(tl.float32)
        if len(operands[n].weight) > 0:
            x *= tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / SIZE + operands[n].eps)
            x *= tl.load(_at(operands[n].weight, (columns,)), real).to(tl.float32)
        if n < 2:
            even, odd = x.reshape(ROWS, WIDTH // 2, 2).split()
            x = x * cos + tl.join(-odd, even).reshape(ROWS, WIDTH) * sin
        tl.store(_at(operands[n].out, index), x, real)


def _strided(x: Tensor | float | None) -> Any:
    if isinstance(x, Tensor):
        return x, x.stride()
    return () if x is None else x


def apply_rope(operands: Sequence[Operand], cos: Tensor, sin: Tensor) -> None:
    """Turn neighbouring channels by angles of [tokens, size]. A third operand, v, isn't turned."""
    batch, tokens, ranks, heads, size = operands[0].x.shape
    width = triton.next_power_of_2(size)
    rows = max(_TILE // width, 1)
    norm_and_rope[(batch * tokens * triton.cdiv(ranks * heads, rows),)](
        tuple(Operand._make(map(_strided, operand)) for operand in operands),
        _strided(cos),
        _strided(sin),
        tokens,
        ranks,
        heads,
        size,
        rows,
        width,
        num_warps=_WARPS,
    )
