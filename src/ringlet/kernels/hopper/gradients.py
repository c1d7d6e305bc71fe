"""The backward pass of one tile of rows: loading it, and summing and storing its gradients.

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

from ..sizes import Sizes
from ..softcap import LOG2_E, tanh
from . import dropout, masking, shared_dq, tickets
from .compat import sync_partition
from .pipeline import give_turn, wait_for_turn
from .registers import ROWS, accumulator, accumulator_layout, as_operand, opaque
from .results import store_rows
from .walk import Extras, Variant, Walk, is_edge, left_of, lists_runs


class Job(NamedTuple):
    """What every partition of the kernel is given."""

    own: Any  # two Channels, or one for dV alone
    streamed: Any  # two Channels
    statistics: Any  # points to the LSE in base 2, and to delta = dO . O
    streamed_statistics: Any  # the same in shared memory, beside the first streamed tile
    results: Any  # one for each sum
    dq: Any  # a `SharedDq`, if the key pass adds to dQ
    span: Any  # the query heads that a tile of keys sums over
    sizes: Sizes
    extras: Extras
    mail: tickets.Mail


@gluon.constexpr_function
def takes_turns(variant: Variant) -> bool:
    """Note [Taking turns] gains a tenth in this case, and loses up to as much in the others."""
    return variant.width == 64 and variant.adds_dq and not (variant.dropout or variant.softcap)


@gluon.constexpr_function
def sums_dv(variant: Variant) -> bool:
    return variant.rows_are_keys and not variant.skips_dv


@gluon.constexpr_function
def is_cramped(variant: Variant) -> bool:
    return variant.width == 256 and not variant.skips_dk


@gluon.jit
def _statistics(
    job: Job, walk: Walk, head: gl.tensor, queries: gl.tensor, count: gl.tensor
) -> gl.tuple:
    offsets = (walk.batch.to(gl.int64) * job.sizes.heads + head) * count + queries
    real = (queries >= 0) & (queries < count)
    lse = gl.load(job.statistics[0] + offsets, real, float("inf"))
    return lse * LOG2_E, gl.load(job.statistics[1] + offsets, real, 0.0)


@gluon.jit
def load(
    job: Job,
    sources: gl.tuple,
    walk: Walk,
    tiles_done: gl.tensor,
    number: gl.tensor,
    V: gl.constexpr,
) -> None:
    first_head = walk.head * job.span
    kv_head = first_head // job.sizes.group
    own_head = kv_head if V.rows_are_keys else first_head
    for index in range(walk.steps * job.span):
        tickets.ask_in_walk(job.mail, walk.steps * job.span - index)
        head = first_head + index // walk.steps if V.rows_are_keys else kv_head
        left = left_of(job.extras, walk, index % walk.steps, V)
        if V.rows_are_keys:
            queries = left + gl.arange(0, V.columns, gl.BlockedLayout([1], [32], [1], [0]))
            statistics = _statistics(job, walk, head, queries, job.sizes.columns)
            job.streamed[0].reserve(number)
            for side in gl.static_range(2):
                slot = job.streamed[0].index(number)
                job.streamed_statistics[side].index(slot).store(statistics[side])
            sync_partition()
        for side in gl.static_range(2):
            job.streamed[side].load(number, sources[2 + side], walk.batch, head, left)
        if index == 0:  # The last walk frees its own tiles later than a slot for this step.
            for side in gl.static_range(len(job.own)):
                job.own[side].load(tiles_done, sources[side], walk.batch, own_head, walk.top)
        number += 1


@gluon.jit
def _receive_own(
    job: Job, walk: Walk, tiles_done: gl.tensor, GROUP: gl.constexpr, V: gl.constexpr
) -> None:
    for side in gl.static_range(len(job.own)):
        job.own[side].wait(tiles_done)
        if V.packed or V.key_mask:
            if walk.inner_begin >= walk.inner_end:  # as it is if any row sees nothing
                tile = job.own[side].tile(tiles_done)
                masking.clear_rows(tile, job.sizes, job.extras, walk, GROUP, V)


@gluon.jit
def _receive_step(
    job: Job,
    channels: gl.tuple,
    walk: Walk,
    left: gl.tensor,
    edge: gl.tensor,
    number: gl.tensor,
    V: gl.constexpr,
) -> None:
    for side in gl.static_range(len(channels)):
        channels[side].wait(number)
    if V.packed or lists_runs(V):
        if edge if lists_runs(V) else left + V.columns > walk.end:
            for side in gl.static_range(len(channels)):
                tile = channels[side].tile(number)
                masking.clear_columns(tile, job.sizes, job.extras, walk, left, V)


@gluon.jit
def _own_tile(job: Job, number: gl.tensor, SIDE: gl.constexpr) -> gl.shared_memory_descriptor:
    # The index is 0. If the compiler knew, it would keep every wgmma's descriptor in registers.
    slot = job.own[SIDE].slots.index(opaque(number) >> 31)
    return slot.reshape([slot.shape[2], slot.shape[3]])


@gluon.jit
def _start_product(
    job: Job,
    number: gl.tensor,
    SIDE: gl.constexpr,
    GROUP: gl.constexpr,
    V: gl.constexpr,
) -> gl.tensor:
    own = _own_tile(job, number, SIDE).slice(GROUP * ROWS, ROWS)
    streamed = job.streamed[SIDE].tile(number).permute([1, 0])
    return warpgroup_mma(own, streamed, accumulator(V.columns), use_acc=False, is_async=True)


@gluon.jit
def _start_sum(
    job: Job, matrix: gl.tensor, total: gl.tensor, number: gl.tensor, SIDE: gl.constexpr
) -> gl.tensor:
    operand = as_operand(matrix, total.shape[1])
    return warpgroup_mma(operand, job.streamed[SIDE].tile(number), total, is_async=True)


@gluon.jit
def _statistic(
    job: Job, of_rows: gl.tuple, number: gl.tensor, SIDE: gl.constexpr, V: gl.constexpr
) -> gl.tensor:
    """The LSE or delta, ready to broadcast over scores."""
    if V.rows_are_keys:
        vector = job.streamed_statistics[SIDE].index(job.streamed[0].index(number))
        return vector.load(gl.SliceLayout(0, accumulator_layout(V.columns)))[None, :]
    else:
        return of_rows[SIDE][:, None]


@gluon.jit
def differentiate(
    job: Job,
    walk: Walk,
    tiles_done: gl.tensor,
    number: gl.tensor,
    GROUP: gl.constexpr,
    V: gl.constexpr,
) -> gl.tuple:
    """One warpgroup's two sums, over one step or more. Those that it skips stay 0."""
    extras, sizes = job.extras, job.sizes
    HALF: gl.constexpr = job.own[0].slots.dtype
    seed = gl.load(extras.seed) if V.dropout else 0
    ROW_LAYOUT: gl.constexpr = gl.SliceLayout(1, accumulator_layout(V.columns))
    rows = walk.top + GROUP * ROWS + gl.arange(0, ROWS, ROW_LAYOUT)
    of_rows = 0 if V.rows_are_keys else _statistics(job, walk, walk.head, rows, sizes.rows)
    _receive_own(job, walk, tiles_done, GROUP, V)
    first_sum, second_sum = accumulator(V.width), accumulator(V.width)
    head, step, last_part = walk.head * job.span, gl.to_tensor(0), -1 - gl.program_id(0)
    at_once = (job.streamed[0],) if is_cramped(V) else job.streamed

    for _ in range(walk.steps * job.span):
        left = left_of(extras, walk, step, V)
        edge = is_edge(extras, walk, step, left, V)
        _receive_step(job, at_once, walk, left, edge, number, V)
        if takes_turns(V):
            wait_for_turn(GROUP)
        pending_scores = _start_product(job, number, 0, GROUP, V)
        if is_cramped(V):
            _receive_step(job, (job.streamed[1],), walk, left, edge, number, V)
        if not V.skips_dk:
            pending_d_weights = _start_product(job, number, 1, GROUP, V)
        words = dropout.draw(seed, sizes, walk, head, left, GROUP, V) if V.dropout else 0

        scores = warpgroup_mma_wait(0 if V.skips_dk else 1, deps=[pending_scores])
        if V.softcap:
            scores = tanh(scores * extras.before_tanh)
        if edge:
            scores = masking.hide(scores, sizes, extras, walk, step, left, GROUP, V)
        weights = gl.exp2(scores * extras.scale - _statistic(job, of_rows, number, 0, V))
        survivors = weights.to(HALF)
        if V.dropout:
            survivors = dropout.drop(survivors, dropout.masks(words, V))
        if V.softcap:
            weights *= gl.maximum(1 - scores * scores, 0.0)

        if not V.skips_dk:
            d_weights = warpgroup_mma_wait(0, deps=[pending_d_weights])
            if is_cramped(V):
                job.streamed[1].release(number)
            if V.dropout:
                d_weights = dropout.drop(d_weights, dropout.masks(words, V)) * extras.rescale
            d_scores = (weights * (d_weights - _statistic(job, of_rows, number, 1, V))).to(HALF)
        if takes_turns(V):
            give_turn(1 - GROUP)

        if V.adds_dq:
            pending_dq = shared_dq.start(job.dq, _own_tile(job, number, 0), number - 1, GROUP, V)
        if sums_dv(V):
            pending_second = _start_sum(job, survivors, second_sum, number, 1)
        if not V.skips_dk:
            pending_first = _start_sum(job, d_scores, first_sum, number, 0)
        if V.adds_dq:
            shared_dq.write(job.dq, d_scores, number, GROUP)
            dq = warpgroup_mma_wait(2, deps=[pending_dq])
            job.dq.d_scores.publish(number)
            shared_dq.add(job.dq, dq, last_part)
            last_part = shared_dq.part_of(sizes, walk, head, left, GROUP, V)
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
            head += (step == walk.steps).to(gl.int32)
            step = gl.where(step == walk.steps, 0, step)

    if not V.skips_dk:
        job.own[1].release(tiles_done)
    if V.adds_dq:
        pending_dq = shared_dq.start(job.dq, _own_tile(job, number, 0), number - 1, GROUP, V)
        dq = warpgroup_mma_wait(0, deps=[pending_dq])
    job.own[0].release(tiles_done)
    if V.adds_dq:
        shared_dq.add(job.dq, dq, last_part)
    return first_sum, second_sum


@gluon.jit
def store(job: Job, walk: Walk, sums: gl.tuple, GROUP: gl.constexpr, V: gl.constexpr) -> None:
    rows = walk.top + GROUP * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, sums[0].type.layout))
    wanted = (rows >= 0) & (rows < job.sizes.rows)
    for side in gl.static_range(len(job.results)):
        result = job.results[side]
        gradient = sums[side] * result.factor
        store_rows(result, walk.batch, walk.head, rows, wanted, gradient, is_cramped(V))
