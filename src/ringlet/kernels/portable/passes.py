"""The three passes: the output, dQ, and dK with dV.

Backward computes the weights twice, once for each kind of row. That needs no atomics, so the
gradients of q, k and v repeat bit for bit.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..common.sizes import Sizes
from ..common.softcap import LOG2_E
from . import tiles
from .tiles import Extras, Strided


class Tensors(NamedTuple):
    """Strided [batch, tokens, heads, size], except for two that are [batch, heads, queries]."""

    q: Any
    k: Any
    v: Any
    out: Any
    lse: Any
    delta: Any = 0  # dout . out, which the dQ pass leaves for the other
    dout: Any = 0
    dq: Any = 0
    dk: Any = 0
    dv: Any = 0


@triton.jit
def _like_k(
    x: Strided, at: tl.tuple, start: tl.tensor, wanted: tl.tensor, V: tl.constexpr
) -> tl.tensor:
    return tiles.load(x, at[0], at[1], start, wanted, V.head_size, V.head_width)


@triton.jit
def _like_v(
    x: Strided, at: tl.tuple, start: tl.tensor, wanted: tl.tensor, V: tl.constexpr
) -> tl.tensor:
    return tiles.load(x, at[0], at[1], start, wanted, V.value_size, V.value_width)


@triton.jit
def _weights(extras: Extras, scores: tl.tensor, lse: tl.tensor, V: tl.constexpr) -> tl.tensor:
    if V.added_mask:  # The LSE may be too close to the largest float to be scaled.
        return tl.exp2((scores - lse) * LOG2_E)
    else:
        return tl.exp2(scores * (tiles.score_unit(extras, V) * LOG2_E) - lse * LOG2_E)


@triton.jit
def output_pass(t: Tensors, extras: Extras, sizes: Sizes, V: tl.constexpr) -> None:
    batch, head, top = tiles.locate(sizes, sizes.heads, V)
    block_range = tiles.find_block_range(extras, sizes, batch, top, V)
    listed = tiles.find_list(extras, sizes, batch, head, top, V)
    kv_head = (batch, head // sizes.group)
    q = _like_k(t.q, (batch, head), top, block_range.first < block_range.stop, V)
    unit = tiles.score_unit(extras, V)
    highest = tl.full([V.rows], -3.4028234663852886e38, tl.float32)
    total = tl.full([V.rows], 0, tl.float32)
    weighted = tl.full([V.rows, V.value_width], 0, tl.float32)
    for EDGE in tl.static_range(2):
        for index in range(tiles.tile_count(block_range, listed, EDGE, V)):
            left, wanted, cells = tiles.next_columns(
                extras, block_range, listed, batch, index, EDGE, V
            )
            place = (batch, head, left, wanted, cells)
            k = _like_k(t.k, kv_head, left, wanted, V)
            scores, _ = tiles.scores_of(extras, block_range, q, k, place, EDGE, V)
            raised = tl.maximum(highest, tl.max(scores, 1))
            weights = tl.exp2((scores - raised[:, None]) * (unit * LOG2_E))
            decay = tl.exp2((highest - raised) * (unit * LOG2_E))
            highest, total = raised, total * decay + tl.sum(weights, 1)
            if V.dropout:
                weights = tl.where(tiles.kept(extras, sizes, block_range, place, V), weights, 0.0)
            v = _like_v(t.v, kv_head, left, wanted, V)
            weighted = tiles.gemm(weights, v, weighted * decay[:, None])

    real = (block_range.rows >= 0) & (block_range.rows < sizes.rows)
    out = weighted * (extras.rescale / tl.where(total == 0, 1.0, total))[:, None]
    tiles.store(t.out, batch, head, top, real, out, V.value_size)
    lse = highest * unit + tl.log(total)
    tl.store(t.lse + (batch * sizes.heads + head) * sizes.rows + block_range.rows, lse, real)


@triton.jit
def query_pass(t: Tensors, extras: Extras, sizes: Sizes, V: tl.constexpr) -> None:
    batch, head, top = tiles.locate(sizes, sizes.heads, V)
    block_range = tiles.find_block_range(extras, sizes, batch, top, V)
    listed = tiles.find_list(extras, sizes, batch, head, top, V)
    kv_head = (batch, head // sizes.group)
    real, seeing = (
        (block_range.rows >= 0) & (block_range.rows < sizes.rows),
        block_range.first < block_range.stop,
    )
    q = _like_k(t.q, (batch, head), top, seeing, V)
    dout = _like_v(t.dout, (batch, head), top, seeing, V)
    out = _like_v(t.out, (batch, head), top, seeing, V)
    delta = tl.sum(dout.to(tl.float32) * out.to(tl.float32), 1)
    statistics = (batch * sizes.heads + head) * sizes.rows + block_range.rows
    tl.store(t.delta + statistics, delta, real)
    lse = tl.load(t.lse + statistics, real, float("inf"))
    dq = tl.full([V.rows, V.head_width], 0, tl.float32)
    for EDGE in tl.static_range(2):
        for index in range(tiles.tile_count(block_range, listed, EDGE, V)):
            left, wanted, cells = tiles.next_columns(
                extras, block_range, listed, batch, index, EDGE, V
            )
            place = (batch, head, left, wanted, cells)
            k, v = _like_k(t.k, kv_head, left, wanted, V), _like_v(t.v, kv_head, left, wanted, V)
            scores, slope = tiles.scores_of(extras, block_range, q, k, place, EDGE, V)
            d_weights = tiles.gemm(dout, v.T)
            if V.dropout:
                keep = tiles.kept(extras, sizes, block_range, place, V)
                d_weights = tl.where(keep, d_weights * extras.rescale, 0.0)
            d_scores = _weights(extras, scores, lse[:, None], V) * (d_weights - delta[:, None])
            if V.mask_grad:
                tiles.add_mask_gradient(extras, block_range, place, d_scores, V)
            dq = tiles.gemm(d_scores * slope, k, dq)
    tiles.store(t.dq, batch, head, top, real, dq * extras.scale, V.head_size)


@triton.jit
def key_pass(t: Tensors, extras: Extras, sizes: Sizes, V: tl.constexpr) -> None:
    batch, kv_head, top = tiles.locate(sizes, sizes.heads // sizes.group, V)
    block_range = tiles.find_block_range(extras, sizes, batch, top, V)
    k = _like_k(t.k, (batch, kv_head), top, block_range.first < block_range.stop, V)
    v = _like_v(t.v, (batch, kv_head), top, block_range.first < block_range.stop, V)
    dk = tl.full([V.rows, V.head_width], 0, tl.float32)
    dv = tl.full([V.rows, V.value_width], 0, tl.float32)
    # One loop over heads and tiles together keeps the loads pipelined across heads. But with lists,
    # each head may have its own tiles.
    LISTED: tl.constexpr = V.bool_mask or V.block_mask
    at_once = 1 if LISTED else sizes.group
    for member in range(sizes.group if LISTED else 1):
        first_head = kv_head * sizes.group + member
        listed = tiles.find_list(extras, sizes, batch, first_head, top, V)
        for EDGE in tl.static_range(2):
            count = tiles.tile_count(block_range, listed, EDGE, V)
            for index in range(count * at_once):
                head = first_head + index // count
                left, wanted, cells = tiles.next_columns(
                    extras, block_range, listed, batch, index % count, EDGE, V
                )
                place = (batch, head, left, wanted, cells)
                q = _like_k(t.q, (batch, head), left, wanted, V)
                dout = _like_v(t.dout, (batch, head), left, wanted, V)
                statistics = (batch * sizes.heads + head) * sizes.columns + left
                statistics += tl.arange(0, V.columns)
                lse = tl.load(t.lse + statistics, wanted, float("inf"))
                delta = tl.load(t.delta + statistics, wanted, 0.0)
                scores, slope = tiles.scores_of(extras, block_range, k, q, place, EDGE, V)
                d_weights = tiles.gemm(v, dout.T)
                weights = _weights(extras, scores, lse[None, :], V)
                surviving = weights
                if V.dropout:
                    keep = tiles.kept(extras, sizes, block_range, place, V)
                    d_weights = tl.where(keep, d_weights * extras.rescale, 0.0)
                    surviving = tl.where(keep, weights, 0.0)
                dv = tiles.gemm(surviving, dout, dv)
                dk = tiles.gemm(weights * (d_weights - delta[None, :]) * slope, q, dk)
    real = (block_range.rows >= 0) & (block_range.rows < sizes.rows)
    tiles.store(t.dk, batch, kv_head, top, real, dk * extras.scale, V.head_size)
    tiles.store(t.dv, batch, kv_head, top, real, dv * extras.rescale, V.value_size)


# The sizes are passed one by one because Triton would compile again for each value in a tuple
# that is 1 or a multiple of 16.
@triton.jit(do_not_specialize=Sizes._fields)
def portable_attention(
    tensors: Tensors,
    extras: Extras,
    rows: tl.int32,
    columns: tl.int32,
    heads: tl.int32,
    group: tl.int32,
    lo: tl.int32,
    hi: tl.int32,
    first_head: tl.int32,
    first_row: tl.int32,
    first_column: tl.int32,
    threshold: tl.int32,
    PASS: tl.constexpr,
    V: tl.constexpr,
) -> None:
    sizes = Sizes(
        rows, columns, heads, group, lo, hi, first_head, first_row, first_column, threshold
    )
    PASS(tensors, extras, sizes, V)
