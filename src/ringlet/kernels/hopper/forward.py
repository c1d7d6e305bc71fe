"""The forward kernel: one warp loads tiles, and each warpgroup attends for 64 queries.

With no option, all tiles cost the same, and every partition follows a fixed `Schedule`. Otherwise
a planning warp takes them from a `Queue`.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from ..sizes import Sizes
from . import handoff, scaling, softmax, tickets
from .pipeline import barriers, channel_from, follow_earlier_kernels, give_turn
from .registers import ROWS, VECTOR, accumulator, accumulator_layout
from .results import Result
from .rough import attend_roughly
from .schedule import Schedule, Work
from .softmax import CAREFUL, FIXED, RUNNING
from .tickets import Queue
from .tile import Job, attend, has_room_for_q, load, store
from .walk import Extras, Walk, is_scaled

# Note [Second pass]
# A row that the first pass can't trust gets NaN for its LSE, and sets the bit of its item, modulo
# 32. When all warpgroups have finished, the program reads those bits and goes through the marked
# items again with the CAREFUL softmax. Only the rows with a NaN are stored, so that a row's result
# never depends on its neighbours.


@gluon.jit
def _attend(
    job: Job,
    walk: Walk,
    tiles_done: gl.tensor,
    number: gl.tensor,
    GROUP: gl.constexpr,
    MODE: gl.constexpr,
    V: gl.constexpr,
) -> gl.tuple:
    if V.int8 and MODE == FIXED:
        return attend_roughly(job, walk, tiles_done, number, GROUP, V)
    else:
        return attend(job, walk, tiles_done, number, GROUP, MODE, V)


@gluon.jit
def _no_failures(V: gl.constexpr) -> gl.tensor:
    return gl.zeros([ROWS], gl.int32, gl.SliceLayout(1, accumulator_layout(V.width)))


@gluon.jit
def _report(job: Job, failures: gl.tensor, GROUP: gl.constexpr) -> None:
    job.failures.index(GROUP).store(failures)
    mbarrier.arrive(job.failures_known.index(0))


@gluon.jit
def _failed_items(job: Job) -> gl.tensor:
    mbarrier.wait(job.failures_known.index(0), 0)
    # Every warp reads all rows, so that the reduction stays within the warp.
    LAYOUT: gl.constexpr = gl.DistributedLinearLayout(
        [[1]], [[2], [4], [8], [16], [32]], [[0], [0]] if gl.num_warps() == 4 else [], [], [ROWS]
    )
    bits = gl.zeros([ROWS], gl.int32, LAYOUT)
    for group in gl.static_range(len(job.q)):
        bits |= job.failures.index(group).load(LAYOUT)
    return gl.reduce_or(bits, 0)


@gluon.jit
def _walk(sizes: Sizes, work: Work, V: gl.constexpr) -> Walk:
    """Neighbouring tiles share K and V, which stay in L2."""
    in_head = gl.cdiv(sizes.rows, ROWS * V.groups)
    head, top = work.tile // in_head, work.tile % in_head * (ROWS * V.groups)
    start, steps, keys = work.first * V.columns, work.stop - work.first, sizes.columns
    batch = head // sizes.heads
    return Walk(batch, head % sizes.heads, top, start, steps, 0, keys, keys, batch)


@gluon.jit
def _scheduled_loader(job: Job, schedule: Schedule, sources: gl.tuple, V: gl.constexpr) -> None:
    tiles_done, steps_done = gl.to_tensor(0), gl.to_tensor(0)
    for item in range(schedule.items()):
        work = schedule.work(item)
        if work.first < work.stop:
            load(job, sources, _walk(job.sizes, work, V), tiles_done, steps_done, V)
            tiles_done += 1
            steps_done += work.stop - work.first

    failed = _failed_items(job)
    for item in range(gl.where(failed != 0, schedule.items(), 0)):
        work = schedule.work(item)
        if (failed >> (item & 31) & 1 != 0) & schedule.ends_tile(work):
            whole = _walk(job.sizes, schedule.whole(work), V)
            load(job, sources, whole, tiles_done, steps_done, V)
            tiles_done += 1
            steps_done += schedule.steps


@gluon.jit
def _scheduled_warpgroup(
    job: Job,
    schedule: Schedule,
    workspace: gl.tensor,
    GROUP: gl.constexpr,
    MODE: gl.constexpr,
    V: gl.constexpr,
) -> None:
    failures = _no_failures(V)
    tiles_done, steps_done = gl.to_tensor(0), gl.to_tensor(0)
    for item in range(schedule.items()):
        work = schedule.work(item)
        if work.first < work.stop:
            walk = _walk(job.sizes, work, V)
            shift, total, sums = _attend(job, walk, tiles_done, steps_done, GROUP, MODE, V)
            tiles_done += 1
            steps_done += walk.steps
            if work.first > 0 and work.stop == schedule.steps:
                total = softmax.trusted(shift, total, sums)
                for program in range(schedule.first_contributor(work), gl.program_id(0)):
                    record = program * V.groups + GROUP
                    shift, total, sums = handoff.absorb(workspace, record, shift, total, sums)
            total = softmax.trusted(shift, total, sums)
            if work.stop < schedule.steps:
                handoff.publish(workspace, gl.program_id(0) * V.groups + GROUP, shift, total, sums)
            else:
                failures |= (total != total).to(gl.int32) << (item & 31)
                store(job, walk, shift, total, sums, GROUP, MODE, V)

    _report(job, failures, GROUP)
    failed = _failed_items(job)
    for item in range(gl.where(failed != 0, schedule.items(), 0)):
        work = schedule.work(item)
        if (failed >> (item & 31) & 1 != 0) & schedule.ends_tile(work):
            whole = _walk(job.sizes, schedule.whole(work), V)
            shift, total, sums = _attend(job, whole, tiles_done, steps_done, GROUP, CAREFUL, V)
            tiles_done += 1
            steps_done += schedule.steps
            store(job, whole, shift, total, sums, GROUP, CAREFUL, V)


@gluon.jit
def _queued_planner(job: Job, queue: Queue, V: gl.constexpr) -> None:
    items = tickets.deal(queue, job.mail, job.sizes, job.extras, True, V)
    failed, tile, sent = _failed_items(job), gl.program_id(0), items + 1
    for item in range(gl.where(failed != 0, items, 0)):
        if failed >> (item & 31) & 1 != 0:
            tickets.send(job.mail, sent, tickets.walk_of(queue, job.sizes, job.extras, tile, V))
            sent += 1
        tile = tickets.successor(queue, tile)
    tickets.send_last(job.mail, sent)


@gluon.jit
def _queued_loader(job: Job, sources: gl.tuple, V: gl.constexpr) -> None:
    item, tiles, steps = gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(0)
    for _ in range(2):  # passes
        while tickets.has_work(job.mail, item):
            walk = tickets.receive(job.mail, item)
            tickets.ask_before_walk(job.mail, walk.steps)
            if walk.steps > 0:
                load(job, sources, walk, tiles, steps, V)
                tiles += 1
                steps += walk.steps
            item += 1
        job.mail.tickets.release(item)
        item += 1


@gluon.jit
def _serve(
    job: Job, done: gl.tuple, GROUP: gl.constexpr, MODE: gl.constexpr, V: gl.constexpr
) -> gl.tuple:
    """One pass over tickets. `done` counts tickets, tiles and steps."""
    item, tiles, steps = done
    failures = _no_failures(V)
    while tickets.has_work(job.mail, item):
        walk = tickets.receive(job.mail, item)
        if walk.steps > 0:
            shift, total, sums = _attend(job, walk, tiles, steps, GROUP, MODE, V)
            tiles += 1
            steps += walk.steps
            if MODE != CAREFUL:
                total = softmax.trusted(shift, total, sums)
                failures |= (total != total).to(gl.int32) << (item & 31)
        else:
            total = gl.zeros_like(failures).to(gl.float32)
            shift, sums = total, accumulator(V.width)
        if (walk.steps > 0) | (not V.merges_out):
            store(job, walk, shift, total, sums, GROUP, MODE, V)
        item += 1
    job.mail.tickets.release(item)
    return (item + 1, tiles, steps), failures


@gluon.jit
def _warpgroup(job: Job, order: gl.tuple, GROUP: gl.constexpr, V: gl.constexpr) -> None:
    MODE: gl.constexpr = FIXED if job.v.slots.dtype == gl.bfloat16 else RUNNING
    if GROUP == V.groups - 1 and V.groups > 1:
        give_turn(0)
    if V.plain:
        _scheduled_warpgroup(job, order[0], order[1], GROUP, MODE, V)
    else:
        zero = gl.to_tensor(0)
        done, failures = _serve(job, (zero, zero, zero), GROUP, MODE, V)
        _report(job, failures, GROUP)
        _serve(job, done, GROUP, CAREFUL, V)


@gluon.jit
def _loader(job: Job, order: gl.tuple, sources: gl.tuple, V: gl.constexpr) -> None:
    if V.plain:
        _scheduled_loader(job, order[0], sources, V)
    else:
        _queued_loader(job, sources, V)


@gluon.jit
def _planner(job: Job, queue: Queue, V: gl.constexpr) -> None:
    if not V.plain:
        _queued_planner(job, queue, V)


@gluon.jit
def hopper_attention_forward(
    q: tma.tensor_descriptor,
    k: tma.tensor_descriptor,
    v: tma.tensor_descriptor,
    out: Result,
    lse: gl.tensor,
    earlier_lse: gl.tuple,
    workspace: gl.tensor,
    order: gl.tuple,  # the other fields of a Schedule or a Queue
    sizes: Sizes,
    extras: Extras,
    factors: gl.tuple,  # the first two fields of `scaling.Factors`, or none
    V: gl.constexpr,
) -> None:
    # The next tile's queries load early, into a second slot unless this one is free or huge.
    IN_REGISTERS: gl.constexpr = v.dtype == gl.bfloat16 and has_room_for_q(V)
    Q_SLOTS: gl.constexpr = 1 if IN_REGISTERS or V.width == 256 else 2
    q_channels = ()
    for _ in gl.static_range(gl.constexpr(V.groups)):
        q_channels += (channel_from(q, Q_SLOTS, 1),)  # type: ignore[assignment]
    job = Job(
        q_channels,
        channel_from(k, V.stages, 0),
        channel_from(v, V.stages, 0),
        out,
        lse,
        earlier_lse,
        sizes,
        extras,
        gl.allocate_shared_memory(gl.int32, [V.groups, ROWS], VECTOR),
        barriers(1, V.groups),
        workspace if V.plain else tickets.open_mail(V),
        scaling.open_factors(factors, V) if is_scaled(V) else workspace,
    )
    if V.plain:
        order = (Schedule(*order), workspace.to(gl.pointer_type(gl.float32)))
    else:
        order = (Queue(workspace, *order),)
    follow_earlier_kernels()
    if V.groups == 1:
        gl.warp_specialize(
            [
                (_warpgroup, (job, order, 0, V)),
                (_loader, (job, order, (q, k, v), V)),
                (_planner, (job, order[0], V)),
            ],
            [1, 1],
            [40, 40],
        )
    elif V.groups == 2:
        gl.warp_specialize(
            [
                (_warpgroup, (job, order, 0, V)),
                (_warpgroup, (job, order, 1, V)),
                (_loader, (job, order, (q, k, v), V)),
                (_planner, (job, order[0], V)),
            ],
            [4, 1, 1],
            [232, 40, 40],
        )
    else:
        gl.warp_specialize(
            [
                (_warpgroup, (job, order, 0, V)),
                (_warpgroup, (job, order, 1, V)),
                (_warpgroup, (job, order, 2, V)),
                (_loader, (job, order, (q, k, v), V)),
                (_planner, (job, order[0], V)),
            ],
            [4, 4, 1, 1],
            [160, 160, 32, 32],
        )
