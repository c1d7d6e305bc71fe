"""The backward mainloop of one tile of rows: the producer's loads, and the consumers' GEMMs.

Rows are keys or queries, and the two passes mirror each other:

    rows      own tiles   streamed tiles   sums
    keys      K, V        Q, dO            dK = dS Q, and dV = P dO
    queries   Q, dO       K, V             dQ = dS K

Either way, the first of each pair give the scores S, and the second the weights' gradient dP.

At width 256, the registers hold only one sum, so dK and dV get a pass each. Beside two own
tiles, the second streamed tile then has room for only one slot, and is held briefly.

Note [Lean steps]
At widths 192 and 128, dK and dV take 160 of the 216 registers that ptxas lets a wgmma write. S and
dP don't both fit beside them, so P is rounded to 16 bits before dP starts, and dS is made from the
rounded P, as it is in plain PyTorch. Dropout and a soft cap need more of P than that, and get the
separate passes of width 256. So do values that are 192 wide.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma_wait

from ..common.sizes import Sizes
from ..common.softcap import LOG2_E, tanh
from . import bias, dq_accumulator, dropout, masking, tile_scheduler
from .block_range import BlockRange, is_edge, left_of
from .compat import FITS_EARLY_DV, sync_partition
from .panels import joined, panels_of, rows_of, start_dots, start_sums, wait_for_sums, zero_sums
from .registers import ROWS, accumulator_layout, opaque, rounded_now, widened_now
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
def side_width(variant: Variant, side: int) -> int:
    return variant.value_width if side else variant.width


@gluon.constexpr_function
def sums_dv(variant: Variant) -> bool:
    return variant.rows_are_keys and not variant.skips_dv


@gluon.constexpr_function
def is_lean(variant: Variant) -> bool:
    return variant.width == 192 and sums_dv(variant) and not variant.skips_dk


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
        else:
            params.streamed[0].acquire(number)
        if has_bias(V):
            place = block_range, (head, head if V.rows_are_keys else first_head), left
            beside = params.bias, number, (sources[2], sources[4]), params.sizes, params.extras
            bias.fill_beside(params.streamed[0], *beside, *place, V)
        else:
            params.streamed[0].fill(number, sources[2], block_range.batch, head, left)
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
                tiles = params.own[side].tiles(tiles_done)
                masking.clear_rows(tiles, params.sizes, params.extras, block_range, GROUP, V)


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
                tiles = pipelines[side].tiles(number)
                masking.clear_columns(tiles, params.sizes, params.extras, block_range, left, V)


@gluon.jit
def _own_panels(params: Params, number: gl.tensor, SIDE: gl.constexpr, V: gl.constexpr) -> gl.tuple:
    # The index is 0. If the compiler knew, it would keep every wgmma's descriptor in registers.
    return panels_of(params.own[SIDE].tiles_at(opaque(number) >> 31), side_width(V, SIDE))


@gluon.jit
def _streamed_panels(
    params: Params, number: gl.tensor, SIDE: gl.constexpr, V: gl.constexpr
) -> gl.tuple:
    return panels_of(params.streamed[SIDE].tiles(number), side_width(V, SIDE))


@gluon.jit
def _start_dots(
    params: Params, number: gl.tensor, SIDE: gl.constexpr, GROUP: gl.constexpr, V: gl.constexpr
) -> gl.tensor:
    own = rows_of(_own_panels(params, number, SIDE, V), GROUP)
    return start_dots(own, _streamed_panels(params, number, SIDE, V))


@gluon.jit
def _start_sums(
    params: Params,
    weights: gl.tensor,
    sums: gl.tuple,
    number: gl.tensor,
    SIDE: gl.constexpr,
    V: gl.constexpr,
) -> gl.tuple:
    return start_sums(weights, _streamed_panels(params, number, SIDE, V), sums)


@gluon.jit
def _start_dq(params: Params, number: gl.tensor, PART: gl.constexpr, V: gl.constexpr) -> gl.tensor:
    """That of the step before this one."""
    return dq_accumulator.start(params.dq, _own_panels(params, number, 0, V), number - 1, PART, V)


@gluon.jit
def _add_dq_now(
    params: Params, number: gl.tensor, place: gl.tensor, PART: gl.constexpr, V: gl.constexpr
) -> None:
    dq = warpgroup_mma_wait(0, deps=[_start_dq(params, number, PART, V)])
    dq_accumulator.add(params.dq, dq, place, PART, V)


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
    IS_LEAN: gl.constexpr = is_lean(V)
    DV_FIRST: gl.constexpr = sums_dv(V) and (IS_LEAN or (V.width == 64 and FITS_EARLY_DV))
    ADDS_THIRD_PART: gl.constexpr = V.adds_dq and V.width == 192 and GROUP == 0
    seed = gl.load(extras.seed) if V.dropout else 0
    ROW_LAYOUT: gl.constexpr = gl.SliceLayout(1, accumulator_layout(V.columns))
    rows = block_range.top + GROUP * ROWS + gl.arange(0, ROWS, ROW_LAYOUT)
    of_rows = (
        0
        if V.rows_are_keys
        else _statistics(params, block_range, block_range.head, rows, sizes.rows, V)
    )
    _receive_own(params, block_range, tiles_done, GROUP, V)
    first_sum, second_sum = zero_sums(V.width), zero_sums(V.value_width)
    head, step, dq_at = (
        block_range.head * params.span,
        gl.to_tensor(0),
        dq_accumulator.spare_place(),
    )
    at_once = (params.streamed[0],) if is_cramped(V) else params.streamed

    for _ in range(block_range.steps * params.span):
        left = left_of(sizes, extras, block_range, step, V)
        edge = is_edge(extras, block_range, step, left, V)
        _receive_step(params, at_once, block_range, left, edge, number, V)
        pending_scores = _start_dots(params, number, 0, GROUP, V)
        if is_cramped(V):
            _receive_step(params, (params.streamed[1],), block_range, left, edge, number, V)
        if not (V.skips_dk or IS_LEAN):
            pending_d_weights = _start_dots(params, number, 1, GROUP, V)
        words = dropout.draw(seed, sizes, block_range, head, left, GROUP, V) if V.dropout else 0

        # A GEMM has a commit group for each panel, and so as many as its side has sums.
        scores = warpgroup_mma_wait(
            0 if V.skips_dk or IS_LEAN else len(second_sum), deps=[pending_scores]
        )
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
        survivors = rounded_now(weights, HALF) if IS_LEAN else weights.to(HALF)
        if V.dropout:
            survivors = dropout.drop(survivors, dropout.masks(words, V))
        if V.softcap:
            weights *= gl.maximum(1 - capped * capped, 0.0)
        if IS_LEAN:
            pending_d_weights = _start_dots(params, number, 1, GROUP, V)
        if DV_FIRST:
            pending_second = _start_sums(params, survivors, second_sum, number, 1, V)

        if not V.skips_dk:
            d_weights = warpgroup_mma_wait(len(second_sum) * DV_FIRST, deps=[pending_d_weights])
            if is_cramped(V):
                params.streamed[1].release(number)
            if V.dropout:
                d_weights = dropout.drop(d_weights, dropout.masks(words, V)) * extras.rescale
            d_weights -= _statistic(params, of_rows, number, 1, V)
            d_scores = ((widened_now(survivors) if IS_LEAN else weights) * d_weights).to(HALF)
            if V.bias_grad != "":
                place = block_range, head, left
                bias.add_gradient(of_logits * d_weights, sizes, extras, *place, GROUP, V)
        if IS_LEAN:  # dQ needs the weights' registers.
            second_sum = wait_for_sums(0, pending_second)

        if V.adds_dq:
            params.dq.d_scores.wait(number - 1)
            pending_dq = _start_dq(params, number, GROUP, V)
        if sums_dv(V) and not DV_FIRST:
            pending_second = _start_sums(params, survivors, second_sum, number, 1, V)
        if V.adds_dq:
            dq_accumulator.write(params.dq, d_scores, number, GROUP)
        if not V.skips_dk:
            pending_first = _start_sums(params, d_scores, first_sum, number, 0, V)
        if V.adds_dq:
            dq = warpgroup_mma_wait(
                len(first_sum) + len(second_sum) * (not DV_FIRST), deps=[pending_dq]
            )
            if not ADDS_THIRD_PART:
                params.dq.d_scores.commit(number)
            dq_accumulator.add(params.dq, dq, dq_at, GROUP, V)
        if sums_dv(V) and not IS_LEAN:
            second_sum = wait_for_sums(0, pending_second)
        if not V.skips_dk:
            first_sum = wait_for_sums(0, pending_first)
        for side in gl.static_range(len(at_once)):
            at_once[side].release(number)
        if ADDS_THIRD_PART:
            _add_dq_now(params, number, dq_at, 2, V)
            params.dq.d_scores.commit(number)
        if V.adds_dq:
            dq_at = dq_accumulator.place_of(sizes, block_range, head, left, V)
        number += 1
        step += 1
        if V.rows_are_keys:
            head += (step == block_range.steps).to(gl.int32)
            step = gl.where(step == block_range.steps, 0, step)

    if not V.skips_dk:
        params.own[1].release(tiles_done)
    if V.adds_dq:
        params.dq.d_scores.wait(number - 1)
        if ADDS_THIRD_PART:
            _add_dq_now(params, number, dq_at, 2, V)
        dq = warpgroup_mma_wait(0, deps=[_start_dq(params, number, GROUP, V)])
    params.own[0].release(tiles_done)
    if V.adds_dq:
        dq_accumulator.add(params.dq, dq, dq_at, GROUP, V)
    return joined(first_sum), joined(second_sum)
