"""The backward mainloop of one tile of rows: the producer's loads, and the consumers' GEMMs.

Rows are keys or queries, and the two passes mirror each other:

    rows      own tiles   streamed tiles   sums
    keys      K, V        Q, dO            dK = dS Q, and dV = P dO
    queries   Q, dO       K, V             dQ = dS K

Either way, the first of each pair give the scores S, and the second the weights' gradient dP.

At width 256, the registers hold only one sum, so dK and dV get a pass each. Beside two own
tiles, the second streamed tile then has room for only one slot, and is held briefly.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from ..common.sizes import Sizes
from ..common.softcap import LOG2_E, tanh
from . import bias, dq_accumulator, dropout, masking, tile_scheduler
from .block_range import BlockRange, is_edge, left_of
from .compat import sync_partition
from .pipeline import give_turn, wait_for_turn
from .registers import ROWS, accumulator, accumulator_layout, as_operand, opaque
from .variant import Extras, Variant, has_bias, hides_columns


class Params(NamedTuple):
    """What every partition of the kernel is given."""

    own: Any  # two Channels, or one for dV alone
    streamed: Any  # two Channels
    statistics: Any  # points to the LSE in base 2, and to delta = dO . O
    streamed_statistics: Any  # the same in shared memory, beside the first streamed tile
    results: Any  # one for each sum
    dq: Any  # a `DqAccumulator`, if the key pass adds to dQ
    span: Any  # the query heads that a tile of keys sums over
    sizes: Sizes
    extras: Extras
    scheduler: tile_scheduler.TileScheduler
    bias: Any  # a slot beside each of the first streamed tile's, if there is one


@gluon.constexpr_function
def takes_turns(variant: Variant) -> bool:
    """Note [Ping-pong] gains a tenth in this case, and loses up to as much in the others."""
    return variant.width == 64 and variant.adds_dq and not (variant.dropout or variant.softcap)


@gluon.constexpr_function
def sums_dv(variant: Variant) -> bool:
    return variant.rows_are_keys and not variant.skips_dv


@gluon.constexpr_function
def is_cramped(variant: Variant) -> bool:
    return variant.width == 256 and not variant.skips_dk


@gluon.jit
def _statistics(
    params: Params,
    block_range: BlockRange,
    head: gl.tensor,
    queries: gl.tensor,
    count: gl.tensor,
    V: gl.constexpr,
) -> gl.tuple:
    offsets = (block_range.batch.to(gl.int64) * params.sizes.heads + head) * count + queries
    real = (queries >= 0) & (queries < count)
    lse = gl.load(params.statistics[0] + offsets, real, float("inf"))
    return lse if has_bias(V) else lse * LOG2_E, gl.load(params.statistics[1] + offsets, real, 0.0)


@gluon.jit
def load(
    params: Params,
    sources: gl.tuple,
    block_range: BlockRange,
    tiles_done: gl.tensor,
    number: gl.tensor,
    V: gl.constexpr,
) -> None:
    first_head = block_range.head * params.span
    kv_head = first_head // params.sizes.group
    own_head = kv_head if V.rows_are_keys else first_head
    for index in range(block_range.steps * params.span):
        tile_scheduler.prefetch_in_tile(params.scheduler, block_range.steps * params.span - index)
        head = first_head + index // block_range.steps if V.rows_are_keys else kv_head
        left = left_of(params.sizes, params.extras, block_range, index % block_range.steps, V)
        if V.rows_are_keys:
            queries = left + gl.arange(0, V.columns, gl.BlockedLayout([1], [32], [1], [0]))
            statistics = _statistics(params, block_range, head, queries, params.sizes.columns, V)
            params.streamed[0].acquire(number)
            for side in gl.static_range(2):
                slot = params.streamed[0].index(number)
                params.streamed_statistics[side].index(slot).store(statistics[side])
            sync_partition()
        if has_bias(V):
            params.streamed[0].acquire(number)
            place = block_range, (head, head if V.rows_are_keys else first_head), left
            beside = params.bias, number, (sources[2], sources[4]), params.sizes, params.extras
            bias.fill_beside(params.streamed[0], *beside, *place, V)
        else:
            params.streamed[0].load(number, sources[2], block_range.batch, head, left)
        params.streamed[1].load(number, sources[3], block_range.batch, head, left)
        if index == 0:  # The last work tile frees its own slots later than a slot for this step.
            for side in gl.static_range(len(params.own)):
                params.own[side].load(
                    tiles_done, sources[side], block_range.batch, own_head, block_range.top
                )
        number += 1


@gluon.jit
def _receive_own(
    params: Params,
    block_range: BlockRange,
    tiles_done: gl.tensor,
    GROUP: gl.constexpr,
    V: gl.constexpr,
) -> None:
    for side in gl.static_range(len(params.own)):
        params.own[side].wait(tiles_done)
        if V.packed or V.key_mask:
            if block_range.inner_begin >= block_range.inner_end:  # as it is if any row sees nothing
                tile = params.own[side].tile(tiles_done)
                masking.clear_rows(tile, params.sizes, params.extras, block_range, GROUP, V)


@gluon.jit
def _receive_step(
    params: Params,
    pipelines: gl.tuple,
    block_range: BlockRange,
    left: gl.tensor,
    edge: gl.tensor,
    number: gl.tensor,
    V: gl.constexpr,
) -> None:
    for side in gl.static_range(len(pipelines)):
        pipelines[side].wait(number)
    if V.packed or hides_columns(V):
        if edge if hides_columns(V) else left + V.columns > block_range.end:
            for side in gl.static_range(len(pipelines)):
                tile = pipelines[side].tile(number)
                masking.clear_columns(tile, params.sizes, params.extras, block_range, left, V)


@gluon.jit
def _own_tile(params: Params, number: gl.tensor, SIDE: gl.constexpr) -> gl.shared_memory_descriptor:
    # The index is 0. If the compiler knew, it would keep every wgmma's descriptor in registers.
    slot = params.own[SIDE].slots.index(opaque(number) >> 31)
    return slot.reshape([slot.shape[2], slot.shape[3]])


@gluon.jit
def _start_gemm(
    params: Params,
    number: gl.tensor,
    SIDE: gl.constexpr,
    GROUP: gl.constexpr,
    V: gl.constexpr,
) -> gl.tensor:
    own = _own_tile(params, number, SIDE).slice(GROUP * ROWS, ROWS)
    streamed = params.streamed[SIDE].tile(number).permute([1, 0])
    return warpgroup_mma(own, streamed, accumulator(V.columns), use_acc=False, is_async=True)


@gluon.jit
def _start_sum(
    params: Params, matrix: gl.tensor, total: gl.tensor, number: gl.tensor, SIDE: gl.constexpr
) -> gl.tensor:
    operand = as_operand(matrix, total.shape[1])
    return warpgroup_mma(operand, params.streamed[SIDE].tile(number), total, is_async=True)


@gluon.jit
def _statistic(
    params: Params, of_rows: gl.tuple, number: gl.tensor, SIDE: gl.constexpr, V: gl.constexpr
) -> gl.tensor:
    """The LSE or delta, ready to broadcast over scores."""
    if V.rows_are_keys:
        vector = params.streamed_statistics[SIDE].index(params.streamed[0].index(number))
        return vector.load(gl.SliceLayout(0, accumulator_layout(V.columns)))[None, :]
    else:
        return of_rows[SIDE][:, None]


@gluon.jit
def differentiate(
    params: Params,
    block_range: BlockRange,
    tiles_done: gl.tensor,
    number: gl.tensor,
    GROUP: gl.constexpr,
    V: gl.constexpr,
) -> gl.tuple:
    """One warpgroup's two sums, over one step or more. Those that it skips stay 0."""
    extras, sizes = params.extras, params.sizes
    HALF: gl.constexpr = params.own[0].slots.dtype
    seed = gl.load(extras.seed) if V.dropout else 0
    ROW_LAYOUT: gl.constexpr = gl.SliceLayout(1, accumulator_layout(V.columns))
    rows = block_range.top + GROUP * ROWS + gl.arange(0, ROWS, ROW_LAYOUT)
    of_rows = (
        0
        if V.rows_are_keys
        else _statistics(params, block_range, block_range.head, rows, sizes.rows, V)
    )
    _receive_own(params, block_range, tiles_done, GROUP, V)
    first_sum, second_sum = accumulator(V.width), accumulator(V.width)
    head, step, last_part = block_range.head * params.span, gl.to_tensor(0), -1 - gl.program_id(0)
    at_once = (params.streamed[0],) if is_cramped(V) else params.streamed

    for _ in range(block_range.steps * params.span):
        left = left_of(sizes, extras, block_range, step, V)
        edge = is_edge(extras, block_range, step, left, V)
        _receive_step(params, at_once, block_range, left, edge, number, V)
        if takes_turns(V):
            wait_for_turn(GROUP)
        pending_scores = _start_gemm(params, number, 0, GROUP, V)
        if is_cramped(V):
            _receive_step(params, (params.streamed[1],), block_range, left, edge, number, V)
        if not V.skips_dk:
            pending_d_weights = _start_gemm(params, number, 1, GROUP, V)
        words = dropout.draw(seed, sizes, block_range, head, left, GROUP, V) if V.dropout else 0

        scores = warpgroup_mma_wait(0 if V.skips_dk else 1, deps=[pending_scores])
        if V.softcap:
            scores = tanh(scores * extras.before_tanh)
        capped = scores
        if has_bias(V):
            slot = params.bias.index(params.streamed[0].index(number))
            scores = bias.add(scores, slot, extras, GROUP, V)
        if edge:
            scores = masking.hide(scores, sizes, extras, block_range, step, left, GROUP, V)
        if has_bias(V):
            weights = gl.exp2((scores - _statistic(params, of_rows, number, 0, V)) * LOG2_E)
        else:
            weights = gl.exp2(scores * extras.scale - _statistic(params, of_rows, number, 0, V))
            capped = scores
        of_logits = weights
        survivors = weights.to(HALF)
        if V.dropout:
            survivors = dropout.drop(survivors, dropout.masks(words, V))
        if V.softcap:
            weights *= gl.maximum(1 - capped * capped, 0.0)

        if not V.skips_dk:
            d_weights = warpgroup_mma_wait(0, deps=[pending_d_weights])
            if is_cramped(V):
                params.streamed[1].release(number)
            if V.dropout:
                d_weights = dropout.drop(d_weights, dropout.masks(words, V)) * extras.rescale
            d_weights -= _statistic(params, of_rows, number, 1, V)
            d_scores = (weights * d_weights).to(HALF)
            if V.bias_grad != "":
                place = block_range, head, left
                bias.add_gradient(of_logits * d_weights, sizes, extras, *place, GROUP, V)
        if takes_turns(V):
            give_turn(1 - GROUP)

        if V.adds_dq:
            pending_dq = dq_accumulator.start(
                params.dq, _own_tile(params, number, 0), number - 1, GROUP, V
            )
        if sums_dv(V):
            pending_second = _start_sum(params, survivors, second_sum, number, 1)
        if not V.skips_dk:
            pending_first = _start_sum(params, d_scores, first_sum, number, 0)
        if V.adds_dq:
            dq_accumulator.write(params.dq, d_scores, number, GROUP)
            dq = warpgroup_mma_wait(2, deps=[pending_dq])
            params.dq.d_scores.commit(number)
            dq_accumulator.add(params.dq, dq, last_part)
            last_part = dq_accumulator.part_of(sizes, block_range, head, left, GROUP, V)
        if V.skips_dk:
            second_sum = warpgroup_mma_wait(0, deps=[pending_second])
        elif sums_dv(V):
            first_sum, second_sum = warpgroup_mma_wait(0, deps=[pending_first, pending_second])
        else:
            first_sum = warpgroup_mma_wait(0, deps=[pending_first])
        for side in gl.static_range(len(at_once)):
            at_once[side].release(number)
        number += 1
        step += 1
        if V.rows_are_keys:
            head += (step == block_range.steps).to(gl.int32)
            step = gl.where(step == block_range.steps, 0, step)

    if not V.skips_dk:
        params.own[1].release(tiles_done)
    if V.adds_dq:
        pending_dq = dq_accumulator.start(
            params.dq, _own_tile(params, number, 0), number - 1, GROUP, V
        )
        dq = warpgroup_mma_wait(0, deps=[pending_dq])
    params.own[0].release(tiles_done)
    if V.adds_dq:
        dq_accumulator.add(params.dq, dq, last_part)
    return first_sum, second_sum
