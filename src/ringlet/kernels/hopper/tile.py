"""The forward pass of one tile of queries: loading it, attending, and storing the result."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from . import softmax
from .pipeline import Channel, give_turn, wait_for_turn
from .schedule import Schedule, Work
from .softmax import CAREFUL, FIXED

ROWS = gl.constexpr(64)  # queries for each warpgroup: the height of one wgmma


class Job(NamedTuple):
    """What every partition of the kernel is given."""

    q: gl.tuple  # a Channel for each warpgroup
    k: Channel
    v: Channel
    schedule: Schedule
    out: gl.tensor
    out_strides: gl.tuple  # of batch, head and query, counted in whole heads
    lse: gl.tensor
    workspace: gl.tensor
    heads: gl.tensor
    heads_per_kv: gl.tensor
    queries: gl.tensor
    keys: gl.tensor
    scale: gl.tensor  # includes log2(e)
    failures: gl.shared_memory_descriptor  # see Note [Second pass]
    failures_known: gl.shared_memory_descriptor


@gluon.constexpr_function
def accumulator_layout(columns: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.jit
def _locate(job: Job, tile: gl.tensor) -> gl.tuple:
    """A tile's batch entry, head and first query. Neighbours share K and V, which stay in L2."""
    tiles_in_head = gl.cdiv(job.queries, ROWS * len(job.q))
    head = tile // tiles_in_head
    return head // job.heads, head % job.heads, tile % tiles_in_head * (ROWS * len(job.q))


@gluon.jit
def load(job: Job, work: Work, tiles_done: gl.tensor, steps_done: gl.tensor) -> None:
    KEYS: gl.constexpr = job.k.slots.shape[3]
    batch, head, first_query = _locate(job, work.tile)
    kv_head = head // job.heads_per_kv
    # Tiles are sent in the order in which they are used: K runs one step ahead of V.
    job.k.send(steps_done, batch, kv_head, work.first * KEYS)
    for group in gl.static_range(len(job.q)):
        job.q[group].send(tiles_done, batch, head, first_query + group * ROWS)
    for step in range(work.first, work.stop):
        if step + 1 < work.stop:
            job.k.send(steps_done + 1, batch, kv_head, (step + 1) * KEYS)
        job.v.send(steps_done, batch, kv_head, step * KEYS)
        steps_done += 1


@gluon.jit
def _start_scores(job: Job, q: gl.tensor, number: gl.tensor) -> gl.tensor:
    KEYS: gl.constexpr = job.k.slots.shape[3]
    unused = gl.zeros([ROWS, KEYS], gl.float32, accumulator_layout(KEYS))
    keys = job.k.tile(number).permute([1, 0])
    return warpgroup_mma(q, keys, unused, use_acc=False, is_async=True)


@gluon.jit
def _opaque(x: gl.tensor) -> gl.tensor:
    """`x`, through an instruction that Triton may neither move nor drop."""
    OPERANDS: gl.constexpr = "=f,f" if x.dtype == gl.float32 else "=r,r"
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", OPERANDS, [x], x.dtype, False, 1)


@gluon.jit
def _as_operand(job: Job, weights: gl.tensor, LAYOUT: gl.constexpr) -> gl.tensor:
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, LAYOUT, 2)
    return gl.convert_layout(weights.to(job.v.slots.dtype), OPERAND, assert_trivial=True)


@gluon.jit
def _hide_tail(job: Job, scores: gl.tensor, step: gl.tensor) -> gl.tensor:
    KEYS: gl.constexpr = scores.shape[1]
    present = job.keys - step * KEYS
    if present < KEYS:
        # Without a side effect in this branch, the compiler would mask at every step instead.
        present = _opaque(present)
        columns = gl.arange(0, KEYS, gl.SliceLayout(0, scores.type.layout))
        # Bits 1 and 2 come from the lane; without them, each register's column is a constant.
        inside = (columns & ~6) < present - (columns & 6)
        scores = gl.where(inside[None, :], scores, float("-inf"))
    return scores


@gluon.jit
def attend(
    job: Job,
    work: Work,
    tiles_done: gl.tensor,
    number: gl.tensor,
    GROUP: gl.constexpr,
    MODE: gl.constexpr,
) -> gl.tuple:
    """The shifts, totals and weighted sums of one warpgroup's rows over some steps."""
    WIDTH: gl.constexpr = job.v.slots.shape[4]
    LAYOUT: gl.constexpr = accumulator_layout(WIDTH)
    # Two warpgroups need to overlap their own softmax with their own products. Three keep the
    # tensor cores busy by taking turns, and have no registers to spare.
    OVERLAP: gl.constexpr = len(job.q) == 2
    Q_IN_REGISTERS: gl.constexpr = OVERLAP and MODE == FIXED
    headroom = 0.0
    if MODE == CAREFUL and job.v.slots.dtype == gl.bfloat16:
        headroom = gl.ceil(gl.log2(job.keys.to(gl.float32))) + 1.0

    job.q[GROUP].wait(tiles_done)
    q = job.q[GROUP].tile(tiles_done)
    if Q_IN_REGISTERS:
        q = q.load(gl.DotOperandLayout(0, accumulator_layout(job.k.slots.shape[3]), 2))
    job.k.wait(number)
    scores = warpgroup_mma_wait(0, deps=[_start_scores(job, q, number)])
    if Q_IN_REGISTERS:
        job.q[GROUP].release(tiles_done)
    job.k.release(number)
    scores = _hide_tail(job, scores, work.first)
    shift = softmax.row_shift(scores, job.scale, MODE)
    weights = softmax.weigh(scores, shift, job.scale, headroom, MODE)
    totals = softmax.lane_sums(weights)
    weighted = gl.zeros([ROWS, WIDTH], gl.float32, LAYOUT)
    operand = _as_operand(job, weights, LAYOUT)  # Carried in fp32, the weights would spill.
    job.v.wait(number)

    for step in range(work.first + 1, work.stop):
        job.k.wait(number + 1)
        wait_for_turn(GROUP)
        pending_scores = _start_scores(job, q, number + 1)
        pending_sums = warpgroup_mma(operand, job.v.tile(number), weighted, is_async=True)
        give_turn((GROUP + 1) % len(job.q))
        scores = warpgroup_mma_wait(1, deps=[pending_scores])
        job.k.release(number + 1)
        scores = _hide_tail(job, scores, step)
        if MODE != FIXED:
            raised = gl.maximum(shift, softmax.row_shift(scores, job.scale, MODE))
            decay = softmax.decay(shift, raised, job.scale, MODE)
            totals = softmax.times_rows(totals, decay)
            shift = raised
        fresh = softmax.weigh(scores, shift, job.scale, headroom, MODE)
        totals += softmax.lane_sums(fresh)
        if OVERLAP:
            # ptxas lifts the wait for the sums above the softmax unless a branch lies between.
            # The wait for V is that branch, and the opaque move keeps the softmax in front of it.
            totals = _opaque(totals)
            job.v.wait(number + 1)
        weighted = warpgroup_mma_wait(0, deps=[pending_sums])
        job.v.release(number)
        if MODE != FIXED:
            weighted = softmax.times_rows(weighted, decay)
        operand = _as_operand(job, fresh, LAYOUT)
        if not OVERLAP:
            job.v.wait(number + 1)
        number += 1

    if not Q_IN_REGISTERS:
        job.q[GROUP].release(tiles_done)
    pending_sums = warpgroup_mma(operand, job.v.tile(number), weighted, is_async=True)
    ROW_LAYOUT: gl.constexpr = gl.SliceLayout(1, LAYOUT)
    total = gl.convert_layout(gl.sum(totals, 1), ROW_LAYOUT)
    shift = gl.convert_layout(shift, ROW_LAYOUT)
    if MODE == CAREFUL:
        shift = shift * job.scale + headroom
    weighted = warpgroup_mma_wait(0, deps=[pending_sums])
    job.v.release(number)
    return shift, total, weighted


@gluon.jit
def store(
    job: Job,
    tile: gl.tensor,
    shift: gl.tensor,
    total: gl.tensor,
    weighted: gl.tensor,
    GROUP: gl.constexpr,
    MODE: gl.constexpr,
) -> None:
    WIDTH: gl.constexpr = weighted.shape[1]
    batch, head, first_query = _locate(job, tile)
    batch, head = batch.to(gl.int64), head.to(gl.int64)
    rows = first_query + GROUP * ROWS + gl.arange(0, ROWS, total.type.layout)
    wanted = rows < job.queries
    lse = job.lse + (batch * job.heads + head) * job.queries + rows
    if MODE == CAREFUL:
        first_try = gl.load(lse, wanted, 0.0, volatile=True)
        wanted = first_try != first_try
    out = softmax.times_rows(weighted, 1.0 / total).to(job.out.dtype.element_ty)

    # The four lanes of a row swap columns, so that each stores 16 bytes at once.
    WIDE: gl.constexpr = _store_layout(WIDTH, out.dtype.primitive_bitwidth)
    WIDE_ROWS: gl.constexpr = gl.SliceLayout(1, WIDE)
    offsets = batch * job.out_strides[0] + head * job.out_strides[1]
    offsets += gl.convert_layout(rows, WIDE_ROWS).to(gl.int64) * job.out_strides[2]
    columns = gl.arange(0, WIDTH, gl.SliceLayout(0, WIDE))
    gl.store(
        job.out + offsets[:, None] * WIDTH + columns[None, :],
        gl.convert_layout(out, WIDE),
        gl.convert_layout(wanted, WIDE_ROWS)[:, None],
    )
    gl.store(lse, (shift + gl.log2(total)) * 0.6931471805599453, wanted)


@gluon.constexpr_function
def _store_layout(width: int, bits: int) -> gl.DistributedLinearLayout:
    run = 8 if bits == 16 else 2
    columns = [[0, 1 << bit] for bit in range(width.bit_length() - 1)]
    within, across = columns[: run.bit_length() - 1], columns[run.bit_length() - 1 :]
    return gl.DistributedLinearLayout(
        reg_bases=[*within, [8, 0], *across[2:]],
        lane_bases=[*across[:2], [1, 0], [2, 0], [4, 0]],
        warp_bases=[[16, 0], [32, 0]],
        block_bases=[],
        shape=[ROWS.value, width],
    )
