"""The forward pass of one tile of queries: loading it, attending, and storing the result."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from ..sizes import Sizes
from ..softcap import tanh
from . import dropout, masking, scaling, softmax, tickets
from .compat import sync_partition
from .pipeline import Channel, give_turn, release_named, reserve_named, wait_for_turn
from .registers import ROWS, accumulator, accumulator_layout, as_operand, opaque, side_by_side
from .results import Result, load_rows, store_rows
from .softmax import CAREFUL, FIXED
from .walk import Extras, Variant, Walk, is_edge, is_scaled, left_of


class Job(NamedTuple):
    """What every partition of the kernel is given."""

    q: gl.tuple  # a Channel for each warpgroup
    k: Channel
    v: Channel
    out: Result
    lse: gl.tensor
    earlier_lse: gl.tuple  # a pointer, and the strides of batch, head and query
    sizes: Sizes
    extras: Extras
    failures: gl.shared_memory_descriptor  # see Note [Second pass]
    failures_known: gl.shared_memory_descriptor
    mail: tickets.Mail  # unless the variant is plain
    factors: scaling.Factors  # if q and k have 8 bits


@gluon.constexpr_function
def has_room_for_q(variant: Variant) -> bool:
    """Whether a warpgroup with a fixed shift can keep its queries in registers."""
    return variant.groups <= 2 and not (variant.width == 256 or variant.dropout or variant.softcap)


@gluon.constexpr_function
def waits_early(variant: Variant) -> bool:
    """Whether keys arrive soon enough to be waited for a step ahead, while the warps are idle."""
    return variant.stages > 2 and variant.groups > 1


@gluon.jit
def _load_keys(
    job: Job, k: gl.tensor, walk: Walk, step: gl.tensor, number: gl.tensor, V: gl.constexpr
) -> None:
    left = left_of(job.extras, walk, step, V)
    reserve_named(job.k, number, 0, V)
    if V.int8:
        scaling.load_step(job.factors, job.k, number, job.sizes, walk, left)
    job.k.fill(number, k, walk.batch, walk.head // job.sizes.group, left)


@gluon.jit
def load(
    job: Job,
    sources: gl.tuple,
    walk: Walk,
    tiles_done: gl.tensor,
    number: gl.tensor,
    V: gl.constexpr,
) -> None:
    q, k, v = sources
    kv_head = walk.head // job.sizes.group
    # Tiles are sent in the order in which they are used: K runs one step ahead of V.
    _load_keys(job, k, walk, 0, number, V)
    for group in gl.static_range(gl.constexpr(V.groups)):
        job.q[group].load(tiles_done, q, walk.batch, walk.head, walk.top + group * ROWS)
    for step in range(walk.steps):
        if not V.plain:
            tickets.ask_in_walk(job.mail, walk.steps - step)
        if step + 1 < walk.steps:
            _load_keys(job, k, walk, step + 1, number + 1, V)
        left = left_of(job.extras, walk, step, V)
        reserve_named(job.v, number, 1, V)
        job.v.fill(number, v, walk.batch, kv_head, left)
        number += 1


@gluon.jit
def queries_of(
    job: Job, tiles_done: gl.tensor, GROUP: gl.constexpr, MODE: gl.constexpr, V: gl.constexpr
) -> gl.tensor:
    job.q[GROUP].wait(tiles_done)
    q = job.q[GROUP].tile(tiles_done)
    if MODE != FIXED or not has_room_for_q(V):
        return q
    elif is_scaled(V):
        return q.load(gl.DotOperandLayout(0, scaling.product_layout(V.columns), 4))
    else:
        return q.load(gl.DotOperandLayout(0, accumulator_layout(V.columns), 2))


@gluon.jit
def start_scores(job: Job, q: gl.tensor, number: gl.tensor, V: gl.constexpr) -> gl.tensor:
    keys = job.k.tile(number).permute([1, 0])
    if is_scaled(V):
        return scaling.start_product(q, keys, V)
    else:
        return warpgroup_mma(q, keys, accumulator(V.columns), use_acc=False, is_async=True)


@gluon.jit
def _finish_scores(
    job: Job, product: gl.tensor, factors: gl.tensor, number: gl.tensor, V: gl.constexpr
) -> gl.tensor:
    """This releases the keys. `factors` are those of the rows, unless the scale holds them."""
    if is_scaled(V):
        product = scaling.as_scores(job.factors, product, job.k.index(number), V)
    release_named(job.k, number, 0, V)
    if factors is not None:
        product *= factors[:, None]
    return product


@gluon.jit
def _capped_and_masked(
    job: Job, scores: gl.tensor, walk: Walk, place: gl.tuple, GROUP: gl.constexpr, V: gl.constexpr
) -> gl.tensor:
    step, left, edge = place
    if V.softcap:
        scores = tanh(scores * job.extras.before_tanh)
    if edge:
        scores = masking.hide(scores, job.sizes, job.extras, walk, step, left, GROUP, V)
    return scores


@gluon.jit
def place_of(job: Job, walk: Walk, step: gl.tensor, V: gl.constexpr) -> gl.tuple:
    left = left_of(job.extras, walk, step, V)
    return step, left, is_edge(job.extras, walk, step, left, V)


@gluon.jit
def _draw(
    job: Job, seed: gl.tensor, walk: Walk, place: gl.tuple, GROUP: gl.constexpr, V: gl.constexpr
) -> gl.tuple:
    return dropout.draw(seed, job.sizes, walk, walk.head, place[1], GROUP, V) if V.dropout else 0


@gluon.jit
def _survivors(job: Job, weights: gl.tensor, words: gl.tuple, V: gl.constexpr) -> gl.tensor:
    weights = weights.to(job.v.slots.dtype)
    if V.dropout:
        weights = dropout.drop(weights, dropout.masks(words, V))
    return as_operand(weights, V.width)


@gluon.jit
def _wait_for_values(
    job: Job, walk: Walk, place: gl.tuple, number: gl.tensor, MODE: gl.constexpr, V: gl.constexpr
) -> None:
    job.v.wait(number)
    # See Note [Padding]. NaN in it fails the first pass, which therefore needn't look.
    if MODE == CAREFUL and (V.packed or V.key_mask):
        if place[2]:
            masking.clear_columns(job.v.tile(number), job.sizes, job.extras, walk, place[1], V)


@gluon.jit
def attend(
    job: Job,
    walk: Walk,
    tiles_done: gl.tensor,
    number: gl.tensor,
    GROUP: gl.constexpr,
    MODE: gl.constexpr,
    V: gl.constexpr,
) -> gl.tuple:
    """The shifts, totals and weighted sums of one warpgroup's rows, over one step or more."""
    # One or two warpgroups need to overlap their own softmax with their own products. Three keep
    # the tensor cores busy by taking turns, and have no registers to spare.
    OVERLAP: gl.constexpr = V.groups <= 2
    # FP8's scores come so soon that the softmax sets the pace. Its second half then runs after the
    # sums, where rounding the weights can hide behind it.
    IN_HALVES: gl.constexpr = V.fp8 and V.width == 128 and MODE == FIXED and has_room_for_q(V)
    Q_IN_REGISTERS: gl.constexpr = MODE == FIXED and has_room_for_q(V)
    scale, headroom = job.extras.scale, 0.0
    if MODE == CAREFUL and job.v.slots.dtype == gl.bfloat16:
        headroom = gl.ceil(gl.log2(job.sizes.columns.to(gl.float32))) + 1.0
    seed = gl.load(job.extras.seed) if V.dropout else 0
    # Folded into the scale, a factor of 0 or less turns hidden scores to NaN or inf, and so fails.
    FOLDED: gl.constexpr = MODE != CAREFUL and not V.softcap
    if is_scaled(V):
        of_rows = scaling.of_rows(job.factors, job.sizes, walk, scaling.FACTOR, GROUP, V)
        scale = scale * of_rows if FOLDED else scale
    factors = of_rows if is_scaled(V) and not FOLDED else None

    place = place_of(job, walk, 0, V)
    q = queries_of(job, tiles_done, GROUP, MODE, V)
    job.k.wait(number)
    pending_scores = start_scores(job, q, number, V)
    words = _draw(job, seed, walk, place, GROUP, V)
    product = warpgroup_mma_wait(0, deps=[pending_scores])
    if Q_IN_REGISTERS:
        job.q[GROUP].release(tiles_done)
    scores = _finish_scores(job, product, factors, number, V)
    scores = _capped_and_masked(job, scores, walk, place, GROUP, V)
    shift = softmax.row_shift(scores, scale, MODE)
    only_edges = place[2]  # so some row may have seen nothing yet
    weights = softmax.weigh(scores, shift, scale, headroom, MODE)
    totals = softmax.lane_sums(weights)
    weighted = accumulator(V.width)
    operand = _survivors(job, weights, words, V)  # Carried in fp32, the weights would spill.
    _wait_for_values(job, walk, place, number, MODE, V)
    if waits_early(V):
        job.k.wait(number + 1, walk.steps > 1)

    for step in range(1, walk.steps):
        here = place_of(job, walk, step, V)
        if not waits_early(V):
            job.k.wait(number + 1)
        if V.groups > 1:
            wait_for_turn(GROUP)
        next_scores = start_scores(job, q, number + 1, V)
        pending_sums = warpgroup_mma(operand, job.v.tile(number), weighted, is_async=True)
        if V.groups > 1:
            give_turn((GROUP + 1) % V.groups)
        sync_partition()  # Triton wants one in each step, and here the warps are idle anyway.
        if waits_early(V):
            job.k.wait(number + 2, step + 1 < walk.steps)
        next_words = _draw(job, seed, walk, here, GROUP, V)
        product = warpgroup_mma_wait(1, deps=[next_scores])
        scores = _finish_scores(job, product, factors, number + 1, V)
        scores = _capped_and_masked(job, scores, walk, here, GROUP, V)
        if MODE != FIXED:
            raised = gl.maximum(shift, softmax.row_shift(scores, scale, MODE))
            decay = softmax.decay(shift, raised, scale, MODE)
            totals = softmax.times_rows(totals, decay)
            shift = raised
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
            _wait_for_values(job, walk, here, number + 1, MODE, V)
        weighted = warpgroup_mma_wait(0, deps=[pending_sums])
        release_named(job.v, number, 1, V)
        if IN_HALVES:
            late, totals = softmax.weigh_half(scores, 1, shift, scale, totals)
            fresh = side_by_side(early, late)
        if MODE != FIXED:
            weighted = softmax.times_rows(weighted, decay)
        operand = _survivors(job, fresh, next_words, V)
        if not OVERLAP:
            _wait_for_values(job, walk, here, number + 1, MODE, V)
        number += 1

    if not Q_IN_REGISTERS:
        job.q[GROUP].release(tiles_done)
    last_sums = warpgroup_mma(operand, job.v.tile(number), weighted, is_async=True)
    ROW_LAYOUT: gl.constexpr = gl.SliceLayout(1, weighted.type.layout)
    total = gl.convert_layout(gl.sum(totals, 1), ROW_LAYOUT)
    shift = gl.convert_layout(shift, ROW_LAYOUT)
    if MODE == CAREFUL:
        shift = shift * scale + headroom
    weighted = warpgroup_mma_wait(0, deps=[last_sums])
    release_named(job.v, number, 1, V)
    return shift, total, weighted


@gluon.jit
def store(
    job: Job,
    walk: Walk,
    shift: gl.tensor,
    total: gl.tensor,
    weighted: gl.tensor,
    GROUP: gl.constexpr,
    MODE: gl.constexpr,
    V: gl.constexpr,
) -> None:
    rows = walk.top + GROUP * ROWS + gl.arange(0, ROWS, total.type.layout)
    wanted = (rows >= 0) & (rows < job.sizes.rows)
    lse_at = (
        job.lse + (walk.slot.to(gl.int64) * job.sizes.heads + walk.head) * job.sizes.rows + rows
    )
    if MODE == CAREFUL:
        first_try = gl.load(lse_at, wanted, 0.0, volatile=True)
        wanted = first_try != first_try
    lse = (shift + gl.log2(total)) * 0.6931471805599453
    factor = gl.where(total == 0, 0.0, job.out.factor / total)
    if V.merges_lse:
        earlier_at, batch_stride, head_stride, row_stride = job.earlier_lse
        earlier_at += walk.batch.to(gl.int64) * batch_stride + walk.head.to(gl.int64) * head_stride
        earlier_at += rows * row_stride
        earlier = gl.load(earlier_at, wanted & (walk.slot == walk.batch), float("-inf"))
        lse, own_share, earlier_share = softmax.merged(lse, earlier)
        factor *= own_share
    out = softmax.times_rows(weighted, factor)
    gl.store(lse_at, lse, wanted)
    if V.merges_out:
        if MODE != CAREFUL:  # The second pass will need what is there.
            wanted &= total == total
        out += softmax.times_rows(
            load_rows(job.out, walk.batch, walk.head, rows, wanted, out), earlier_share
        )
        gl.store(earlier_at, lse, wanted)
    store_rows(job.out, walk.slot, walk.head, rows, wanted, out)
