"""The int8 mainloop of the first pass, with an exponential that takes one instruction.

Note [Approximate exponential]
The bits of a float rise almost linearly with its logarithm. So an integer score, times an integer
slope, plus an integer, is already the bits of its weight, to within 3%: closer than e4m3 would
round it. Converting the score and taking a real exponential would cost more than int8 gains.

The shift is fixed, as in Note [Fixed shift]. A weight more than 2**127 from it has its sign bit
set, which fails the row. From 2**383 the bits wrap round and look right again, so a row also fails
unless the norms of its query and keys rule that out.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from . import masking, scaling
from .block_range import BlockRange
from .compat import sync_partition
from .mainloop import Params, has_room_for_q, place_of, queries_of, start_scores
from .pipeline import give_turn, release_named, wait_for_turn
from .registers import ROWS, accumulator, accumulator_layout, as_operand, by_lane
from .scaling import FACTOR, NORM
from .softmax import FIXED, UNSET

_ONE = gl.constexpr(2**23)  # in the bits of an fp32, a factor of 2
_LOWEST = gl.constexpr(-(2**31))
_EXCESS = gl.constexpr(0.0537)  # log2 of the mean of a weight over its true value
_REACH = gl.constexpr(340.0)  # 383, less what rounding to int8 can add to two norms


class Rows(NamedTuple):
    """What a thread knows of its rows. All but the shift is [rows, lanes]."""

    shift: Any  # a whole number, so that a weight's error doesn't depend on it
    totals: Any
    signs: Any  # all weights, ORed
    key_norm: Any  # the largest so far


@gluon.jit
def _across_lanes(x: gl.tensor, like: gl.tensor) -> gl.tensor:
    x = gl.convert_layout(x, gl.SliceLayout(1, like.type.layout))
    return gl.broadcast(x[:, None], like)[0]


@gluon.jit
def _weigh(
    params: Params,
    qk: gl.tensor,
    scale: gl.tensor,
    rows: Rows,
    unsettled: gl.tensor,
    block_range: BlockRange,
    place: gl.tuple,
    number: gl.tensor,
    GROUP: gl.constexpr,
    V: gl.constexpr,
) -> gl.tuple:
    """The bits of the weights, as fp32's. This releases the keys."""
    step, left, edge = place
    shift, slot = rows.shift, params.k.index(number)
    factor = scaling.of_lanes(params.factors, slot, FACTOR, rows.totals)
    key_norm = gl.maximum(rows.key_norm, scaling.of_lanes(params.factors, slot, NORM, rows.totals))
    release_named(params.k, number, 0, V)

    scores = gl.convert_layout(qk, accumulator_layout(V.columns), assert_trivial=True)
    if unsettled:
        if edge:
            scores = masking.hide(
                scores, params.sizes, params.extras, block_range, step, left, GROUP, V, _LOWEST
            )
        highest = gl.max(gl.max(by_lane(scores), 3), 1)
        highest = gl.where(highest == _LOWEST, float("-inf"), highest.to(gl.float32) * factor)
        highest = gl.convert_layout(gl.max(highest, 1), shift.type.layout) * scale
        shift = gl.where(shift == UNSET, gl.maximum(gl.floor(highest), UNSET), shift)
    slope = (_across_lanes(scale * _ONE, rows.totals) * factor + 0.5).to(gl.int32)
    base = _across_lanes((127 - shift.to(gl.int32)) * _ONE, rows.signs)
    bits = scores * scaling.over_scores(slope, V) + scaling.over_scores(base, V)
    if edge:
        bits = masking.hide(bits, params.sizes, params.extras, block_range, step, left, GROUP, V, 0)
    return bits, Rows(shift, rows.totals, rows.signs, key_norm)


@gluon.jit
def _pack(bits: gl.tensor) -> gl.tensor:
    """Pairs of bf16 weights, as [rows, strips, lanes]. Carried as bf16, they would be repacked."""
    upper_halves: gl.constexpr = "prmt.b32 $0, $1, $2, 0x7632;"
    even, odd = gl.split(by_lane(bits))
    return gl.inline_asm_elementwise(upper_halves, "=r,r,r", [even, odd], gl.int32, True, 1)


@gluon.jit
def _tally(pairs: gl.tensor, rows: Rows) -> Rows:
    """A step's weights are summed in bf16, as a tree: half the instructions, and under 1% off."""
    sums = pairs.permute(0, 2, 1)
    for _ in gl.static_range(4):
        halves = gl.split(sums.reshape([ROWS, 4, sums.shape[2] // 2, 2]))
        sums = gl.inline_asm_elementwise(
            "add.bf16x2 $0, $1, $2;", "=r,r,r", halves, gl.int32, True, 1
        )
    LAYOUT: gl.constexpr = rows.totals.type.layout
    both = gl.convert_layout(sums.reshape([ROWS, 4]), LAYOUT, assert_trivial=True)
    total = (both << 16).to(gl.float32, bitcast=True) + (both & -65536).to(gl.float32, bitcast=True)
    signs = gl.convert_layout(gl.reduce_or(pairs, 1), LAYOUT, assert_trivial=True)
    return Rows(rows.shift, rows.totals + total, rows.signs | signs, rows.key_norm)


@gluon.jit
def _start_sums(
    params: Params, pairs: gl.tensor, weighted: gl.tensor, number: gl.tensor, V: gl.constexpr
) -> gl.tensor:
    twice = [gl.join(pairs, pairs)]
    weights = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r", twice, gl.bfloat16, False, 2)
    operand = as_operand(weights.reshape([ROWS, V.columns]), V.width)
    return warpgroup_mma(operand, params.v.tiles(number)[0], weighted, is_async=True)


@gluon.jit
def _checked_total(
    params: Params, block_range: BlockRange, rows: Rows, GROUP: gl.constexpr, V: gl.constexpr
) -> gl.tensor:
    norm = (
        scaling.of_rows(params.factors, params.sizes, block_range, NORM, GROUP, V)
        * params.extras.scale
    )
    reach = _across_lanes(norm, rows.totals) * rows.key_norm
    reach += _across_lanes(gl.abs(rows.shift), rows.totals)
    sound = (rows.signs & (_LOWEST + 2**15) == 0) & (reach < _REACH)
    sound |= _across_lanes(rows.shift, rows.totals) == UNSET
    return gl.sum(gl.where(sound, rows.totals, float("nan")), 1)


@gluon.jit
def attend_int8(
    params: Params,
    block_range: BlockRange,
    tiles_done: gl.tensor,
    number: gl.tensor,
    GROUP: gl.constexpr,
    V: gl.constexpr,
) -> gl.tuple:
    """As `mainloop.attend`. The softmax is too short to be worth overlapping with the sums."""
    scale = (
        scaling.of_rows(params.factors, params.sizes, block_range, FACTOR, GROUP, V)
        * params.extras.scale
    )
    zeros = scaling.by_row_and_lane(V)
    rows = Rows(gl.full_like(scale, UNSET), zeros, zeros.to(gl.int32), zeros)
    place = place_of(params, block_range, 0, V)
    q = queries_of(params, tiles_done, GROUP, FIXED, V)
    params.k.wait(number)
    qk = warpgroup_mma_wait(0, deps=[start_scores(params, q, number, V)])
    if has_room_for_q(V):
        params.q[GROUP].release(tiles_done)
    bits, rows = _weigh(params, qk, scale, rows, True, block_range, place, number, GROUP, V)
    pairs = _pack(bits)
    only_edges, weighted = place[2], accumulator(V.width)
    params.v.wait(number)
    params.k.wait(number + 1, block_range.steps > 1)

    for step in range(1, block_range.steps):
        here = place_of(params, block_range, step, V)
        if V.groups > 1:
            wait_for_turn(GROUP)
        next_scores = start_scores(params, q, number + 1, V)
        pending_sums = _start_sums(params, pairs, weighted, number, V)
        if V.groups > 1:
            give_turn((GROUP + 1) % V.groups)
        sync_partition()
        params.k.wait(number + 2, step + 1 < block_range.steps)
        rows = _tally(pairs, rows)
        qk = warpgroup_mma_wait(1, deps=[next_scores])
        unsettled = False if V.plain else only_edges
        bits, rows = _weigh(
            params, qk, scale, rows, unsettled, block_range, here, number + 1, GROUP, V
        )
        only_edges &= here[2]
        params.v.wait(number + 1)
        weighted = warpgroup_mma_wait(0, deps=[pending_sums])
        release_named(params.v, number, 1, V)
        pairs = _pack(bits)
        number += 1

    if not has_room_for_q(V):
        params.q[GROUP].release(tiles_done)
    last_sums = _start_sums(params, pairs, weighted, number, V)
    rows = _tally(pairs, rows)
    ROW_LAYOUT: gl.constexpr = gl.SliceLayout(1, weighted.type.layout)
    total = gl.convert_layout(_checked_total(params, block_range, rows, GROUP, V), ROW_LAYOUT)
    weighted = warpgroup_mma_wait(0, deps=[last_sums])
    release_named(params.v, number, 1, V)
    return gl.convert_layout(rows.shift - _EXCESS, ROW_LAYOUT), total, weighted
