"""The forward mainloop of one tile of queries: the producer's loads, and the consumers' GEMMs."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma_wait

from ..common.sizes import Sizes
from ..common.softcap import LOG2_E, tanh
from . import bias, dropout, fp8_values, masking, scaling, softmax, tile_scheduler
from .block_range import BlockRange, is_edge, left_of
from .compat import sync_partition
from .global_memory import GlobalTensor
from .panels import (
    joined,
    padded_width,
    panels_of,
    start_dots,
    start_sums,
    wait_for_sums,
    zero_sums,
)
from .pipeline import Pipeline, acquire_named, give_turn, release_named, wait_for_turn
from .registers import ROWS, accumulator_layout, as_operand, opaque, side_by_side
from .softmax import CAREFUL, FIXED
from .variant import Extras, Variant, has_bias, is_scaled


class Params(NamedTuple):
    """What every partition of the kernel is given."""

    q: gl.tuple  # a Pipeline for each warpgroup
    k: Pipeline
    v: Pipeline
    out: GlobalTensor
    lse: gl.tensor
    earlier_lse: gl.tuple  # a pointer, and the strides of batch, head and query
    sizes: Sizes
    extras: Extras
    failures: gl.shared_memory_descriptor  # see Note [Second pass]
    failures_known: gl.shared_memory_descriptor
    scheduler: tile_scheduler.TileScheduler  # unless the variant is plain
    factors: scaling.Factors  # if q and k have 8 bits
    bias: gl.shared_memory_descriptor  # a slot beside each of K's, if there is one
    v_in_16_bits: gl.shared_memory_descriptor  # its own slots, or see `fp8_values`


@gluon.constexpr_function
def has_room_for_q(variant: Variant) -> bool:
    """Whether a warpgroup with a fixed shift can keep its queries in registers."""
    if variant.width == 256 or variant.dropout or variant.softcap:
        return False
    return variant.groups <= 2 or variant.columns == 64


@gluon.constexpr_function
def waits_early(variant: Variant) -> bool:
    """Whether keys arrive soon enough to be waited for a step ahead, while the warps are idle."""
    return variant.stages > 2 and variant.groups > 1


@gluon.jit
def _load_keys(
    params: Params,
    sources: gl.tuple,
    block_range: BlockRange,
    step: gl.tensor,
    number: gl.tensor,
    V: gl.constexpr,
) -> None:
    left = left_of(params.sizes, params.extras, block_range, step, V)
    acquire_named(params.k, number, 0, V)
    if V.int8:
        scaling.load_step(params.factors, params.k, number, params.sizes, block_range, left)
    k, kv_head = sources[1], block_range.head // params.sizes.group
    if has_bias(V):
        place = block_range, (kv_head, block_range.head), left
        bias.fill_beside(
            params.k, params.bias, number, (k, sources[3]), params.sizes, params.extras, *place, V
        )
    else:
        params.k.fill(number, k, block_range.batch, kv_head, left)


@gluon.jit
def load(
    params: Params,
    sources: gl.tuple,
    block_range: BlockRange,
    tiles_done: gl.tensor,
    number: gl.tensor,
    V: gl.constexpr,
) -> None:
    q, v = sources[0], sources[2]
    kv_head = block_range.head // params.sizes.group
    # Tiles are sent in the order in which they are used: K runs one step ahead of V.
    _load_keys(params, sources, block_range, 0, number, V)
    for group in gl.static_range(gl.constexpr(V.groups)):
        params.q[group].load(
            tiles_done, q, block_range.batch, block_range.head, block_range.top + group * ROWS
        )
    for step in range(block_range.steps):
        if not V.plain:
            tile_scheduler.prefetch_in_tile(params.scheduler, block_range.steps - step)
        if step + 1 < block_range.steps:
            _load_keys(params, sources, block_range, step + 1, number + 1, V)
        left = left_of(params.sizes, params.extras, block_range, step, V)
        acquire_named(params.v, number, 1, V)
        params.v.fill(number, v, block_range.batch, kv_head, left)
        number += 1


@gluon.jit
def queries_of(
    params: Params, tiles_done: gl.tensor, GROUP: gl.constexpr, MODE: gl.constexpr, V: gl.constexpr
) -> gl.tuple:
    params.q[GROUP].wait(tiles_done)
    q = panels_of(params.q[GROUP].tiles(tiles_done), V.width)
    if MODE != FIXED or not has_room_for_q(V):
        return q
    elif is_scaled(V):
        return (q[0].load(gl.DotOperandLayout(0, scaling.gemm_layout(V.columns), 4)),)
    else:
        return [x.load(gl.DotOperandLayout(0, accumulator_layout(V.columns), 2)) for x in q]


@gluon.jit
def start_scores(params: Params, q: gl.tuple, number: gl.tensor, V: gl.constexpr) -> gl.tensor:
    keys = panels_of(params.k.tiles(number), V.width)
    if is_scaled(V):
        return scaling.start_gemm(q[0], keys[0].permute([1, 0]), V)
    else:
        return start_dots(q, keys)


@gluon.jit
def _value_tiles(params: Params, number: gl.tensor, V: gl.constexpr) -> gl.tuple:
    return (
        (fp8_values.tile(params.v_in_16_bits, number),) if V.fp8_values else params.v.tiles(number)
    )


@gluon.jit
def _start_sums(
    params: Params, weights: gl.tensor, sums: gl.tuple, number: gl.tensor, V: gl.constexpr
) -> gl.tuple:
    return start_sums(weights, panels_of(_value_tiles(params, number, V), V.value_width), sums)


@gluon.jit
def _finish_sums(params: Params, pending: gl.tuple, number: gl.tensor, V: gl.constexpr) -> gl.tuple:
    sums = wait_for_sums(0, pending)
    if not V.fp8_values:
        release_named(params.v, number, 1, V)
    return sums


@gluon.jit
def _finish_scores(
    params: Params,
    qk: gl.tensor,
    factors: gl.tensor,
    number: gl.tensor,
    GROUP: gl.constexpr,
    V: gl.constexpr,
) -> gl.tensor:
    """This releases the keys. `factors` are those of the rows, unless the scale holds them."""
    if is_scaled(V):
        qk = scaling.as_scores(params.factors, qk, params.k.index(number), V)
    if has_bias(V):
        if V.softcap:
            qk = tanh(qk * params.extras.before_tanh)
        qk = bias.add(qk, params.bias.index(params.k.index(number)), params.extras, GROUP, V)
    release_named(params.k, number, 0, V)
    if factors is not None:
        qk *= factors[:, None]
    return qk


@gluon.jit
def _capped_and_masked(
    params: Params,
    scores: gl.tensor,
    block_range: BlockRange,
    place: gl.tuple,
    GROUP: gl.constexpr,
    V: gl.constexpr,
) -> gl.tensor:
    step, left, edge = place
    if V.softcap and not has_bias(V):
        scores = tanh(scores * params.extras.before_tanh)
    if edge:
        scores = masking.hide(
            scores, params.sizes, params.extras, block_range, step, left, GROUP, V
        )
    return scores


@gluon.jit
def place_of(params: Params, block_range: BlockRange, step: gl.tensor, V: gl.constexpr) -> gl.tuple:
    left = left_of(params.sizes, params.extras, block_range, step, V)
    return step, left, is_edge(params.extras, block_range, step, left, V)


@gluon.jit
def _draw(
    params: Params,
    seed: gl.tensor,
    block_range: BlockRange,
    place: gl.tuple,
    GROUP: gl.constexpr,
    V: gl.constexpr,
) -> gl.tuple:
    return (
        dropout.draw(seed, params.sizes, block_range, block_range.head, place[1], GROUP, V)
        if V.dropout
        else 0
    )


@gluon.jit
def _survivors(params: Params, weights: gl.tensor, words: gl.tuple, V: gl.constexpr) -> gl.tensor:
    weights = weights.to(params.v_in_16_bits.dtype)
    if V.dropout:
        weights = dropout.drop(weights, dropout.masks(words, V))
    return as_operand(weights, zero_sums(V.value_width)[0].shape[1])


@gluon.jit
def _wait_for_values(
    params: Params,
    block_range: BlockRange,
    place: gl.tuple,
    number: gl.tensor,
    MODE: gl.constexpr,
    V: gl.constexpr,
) -> None:
    params.v.wait(number)
    if V.fp8_values:
        fp8_values.convert(params.v, params.v_in_16_bits, number, V)
    # See Note [Padding]. NaN in it fails the first pass, which therefore needn't look.
    if MODE == CAREFUL and (V.packed or V.key_mask):
        if place[2]:
            masking.clear_columns(
                _value_tiles(params, number, V),
                params.sizes,
                params.extras,
                block_range,
                place[1],
                V,
            )


@gluon.jit
def attend(
    params: Params,
    block_range: BlockRange,
    tiles_done: gl.tensor,
    number: gl.tensor,
    is_second_pass: gl.tensor,
    GROUP: gl.constexpr,
    MODE: gl.constexpr,
    V: gl.constexpr,
) -> gl.tuple:
    """The shifts, totals and weighted sums of one warpgroup's rows, over one step or more.

    The fourth result is for Note [Steep rows]: how far the shifts rose after the first step.
    """
    # One or two warpgroups need to overlap their own softmax with their own GEMMs. Three keep
    # the tensor cores busy by taking turns, and have no registers to spare on wide steps.
    OVERLAP: gl.constexpr = V.groups <= 2 or V.columns == 64
    # FP8's scores come so soon that the softmax sets the pace. Its second half then runs after the
    # sums, where rounding the weights can hide behind it.
    IN_HALVES: gl.constexpr = V.fp8 and V.width == 128 and MODE == FIXED and has_room_for_q(V)
    Q_IN_REGISTERS: gl.constexpr = MODE == FIXED and has_room_for_q(V)
    scale, headroom = gl.to_tensor(LOG2_E) if has_bias(V) else params.extras.scale, 0.0
    if MODE == CAREFUL and params.v_in_16_bits.dtype == gl.bfloat16:
        headroom = gl.ceil(gl.log2(params.sizes.columns.to(gl.float32))) + 1.0
        headroom = gl.where(is_second_pass, headroom, 0.0)
    seed = gl.load(params.extras.seed) if V.dropout else 0
    # Folded into the scale, a factor of 0 or less turns hidden scores to NaN or inf, and so fails.
    FOLDED: gl.constexpr = MODE != CAREFUL and not V.softcap
    if is_scaled(V):
        of_rows = scaling.of_rows(
            params.factors, params.sizes, block_range, scaling.FACTOR, GROUP, V
        )
        scale = scale * of_rows if FOLDED else scale
    factors = of_rows if is_scaled(V) and not FOLDED else None

    place = place_of(params, block_range, 0, V)
    q = queries_of(params, tiles_done, GROUP, MODE, V)
    params.k.wait(number)
    pending_scores = start_scores(params, q, number, V)
    words = _draw(params, seed, block_range, place, GROUP, V)
    qk = warpgroup_mma_wait(0, deps=[pending_scores])
    if Q_IN_REGISTERS:
        params.q[GROUP].release(tiles_done)
    scores = _finish_scores(params, qk, factors, number, GROUP, V)
    scores = _capped_and_masked(params, scores, block_range, place, GROUP, V)
    shift = softmax.row_shift(scores, scale, MODE)
    first_shift = shift
    only_edges = place[2]  # so some row may have seen nothing yet
    weights = softmax.weigh(scores, shift, scale, headroom, MODE)
    totals = softmax.lane_sums(weights)
    weighted = zero_sums(V.value_width)
    operand = _survivors(params, weights, words, V)  # Carried in fp32, the weights would spill.
    _wait_for_values(params, block_range, place, number, MODE, V)
    if waits_early(V):
        params.k.wait(number + 1, block_range.steps > 1)

    for step in range(1, block_range.steps):
        here = place_of(params, block_range, step, V)
        if not waits_early(V):
            params.k.wait(number + 1)
        if V.groups > 1:
            wait_for_turn(GROUP)
        next_scores = start_scores(params, q, number + 1, V)
        pending_sums = _start_sums(params, operand, weighted, number, V)
        if V.groups > 1:
            give_turn((GROUP + 1) % V.groups)
        sync_partition()  # Triton wants one in each step, and here the warps are idle anyway.
        if waits_early(V):
            params.k.wait(number + 2, step + 1 < block_range.steps)
        next_words = _draw(params, seed, block_range, here, GROUP, V)
        qk = warpgroup_mma_wait(len(weighted), deps=[next_scores])
        scores = _finish_scores(params, qk, factors, number + 1, GROUP, V)
        scores = _capped_and_masked(params, scores, block_range, here, GROUP, V)
        if MODE != FIXED:
            raised = gl.maximum(shift, softmax.row_shift(scores, scale, MODE))
            decay = softmax.decay(shift, raised, scale, MODE)
            totals = softmax.times_rows(totals, decay)
            shift = raised
        elif has_bias(V):  # It may hide keys in any step.
            shift = softmax.settled(shift, scores, scale)
        elif not V.plain:
            if only_edges:
                shift = softmax.settled(shift, scores, scale)
            only_edges &= here[2]
        if IN_HALVES:
            early, totals = softmax.weigh_half(scores, 0, shift, scale, totals)
        else:
            fresh = softmax.weigh(scores, shift, scale, headroom, MODE)
            totals += softmax.lane_sums(fresh)
        if OVERLAP:
            # ptxas lifts the wait for the sums above the softmax unless a branch lies between.
            # The wait for V is that branch, and the opaque move keeps the softmax in front of it.
            totals = opaque(totals)
            _wait_for_values(params, block_range, here, number + 1, MODE, V)
        weighted = _finish_sums(params, pending_sums, number, V)
        if IN_HALVES:
            late, totals = softmax.weigh_half(scores, 1, shift, scale, totals)
            fresh = side_by_side(early, late)
        if MODE != FIXED:
            weighted = [softmax.times_rows(panel, decay) for panel in weighted]
        operand = _survivors(params, fresh, next_words, V)
        if not OVERLAP:
            _wait_for_values(params, block_range, here, number + 1, MODE, V)
        number += 1

    if not Q_IN_REGISTERS:
        params.q[GROUP].release(tiles_done)
    last_sums = _start_sums(params, operand, weighted, number, V)
    ROW_LAYOUT: gl.constexpr = gl.SliceLayout(1, accumulator_layout(padded_width(V.value_width)))
    total = gl.convert_layout(gl.sum(totals, 1), ROW_LAYOUT)
    rise = gl.convert_layout((shift - first_shift) * scale, ROW_LAYOUT)
    shift = gl.convert_layout(shift, ROW_LAYOUT)
    if MODE == CAREFUL and has_bias(V):
        shift += headroom / LOG2_E
    elif MODE == CAREFUL:
        shift = shift * scale + headroom
    elif has_bias(V):  # Scores may have been too low to scale, rather than hidden.
        total = gl.where(total == 0, float("nan"), total)
    return shift, total, joined(_finish_sums(params, last_sums, number, V)), rise
