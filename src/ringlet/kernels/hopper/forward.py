"""The forward kernel: one warp loads tiles, and each warpgroup attends for 64 queries."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from . import handoff, softmax
from .pipeline import barriers, give_turn, open_channel
from .schedule import Schedule
from .softmax import CAREFUL, FIXED, RUNNING
from .tile import ROWS, Job, accumulator_layout, attend, load, store

# Note [Second pass]
# A row that the first pass can't trust gets NaN for its LSE, and sets the bit of its item, modulo
# 32. When all warpgroups have finished, every partition reads those bits and goes through the
# marked items again with the CAREFUL softmax. Only the rows with a NaN are stored, so that a row's
# result never depends on its neighbours.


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
def _loader(job: Job) -> None:
    tiles_done, steps_done = gl.to_tensor(0), gl.to_tensor(0)
    for item in range(job.schedule.items()):
        work = job.schedule.work(item)
        if work.first < work.stop:
            load(job, work, tiles_done, steps_done)
            tiles_done += 1
            steps_done += work.stop - work.first

    failed = _failed_items(job)
    for item in range(1, gl.where(failed != 0, job.schedule.items(), 0)):
        work = job.schedule.work(item)
        if (failed >> (item & 31) & 1 != 0) & (work.first < work.stop):
            load(job, job.schedule.whole(work), tiles_done, steps_done)
            tiles_done += 1
            steps_done += job.schedule.steps


@gluon.jit
def _warpgroup(job: Job, GROUP: gl.constexpr) -> None:
    GROUPS: gl.constexpr = len(job.q)
    MODE: gl.constexpr = FIXED if job.v.slots.dtype == gl.bfloat16 else RUNNING
    WIDTH: gl.constexpr = job.v.slots.shape[4]
    LAYOUT: gl.constexpr = accumulator_layout(WIDTH)
    if GROUP == GROUPS - 1:
        give_turn(0)

    failures = gl.zeros([ROWS], gl.int32, gl.SliceLayout(1, LAYOUT))
    tiles_done, steps_done = gl.to_tensor(0), gl.to_tensor(0)
    for item in range(job.schedule.items()):
        work = job.schedule.work(item)
        if work.first < work.stop:
            shift, total, sums = attend(job, work, tiles_done, steps_done, GROUP, MODE)
            tiles_done += 1
            steps_done += work.stop - work.first
            if work.first > 0 and work.stop == job.schedule.steps:
                total = softmax.trusted(total, sums)
                for program in range(job.schedule.first_contributor(work), gl.program_id(0)):
                    record = program * GROUPS + GROUP
                    shift, total, sums = handoff.absorb(job.workspace, record, shift, total, sums)
            total = softmax.trusted(total, sums)
            if work.stop < job.schedule.steps:
                record = gl.program_id(0) * GROUPS + GROUP
                handoff.publish(job.workspace, record, shift, total, sums)
            else:
                failures |= (total != total).to(gl.int32) << (item & 31)
                store(job, work.tile, shift, total, sums, GROUP, MODE)

    job.failures.index(GROUP).store(failures)
    mbarrier.arrive(job.failures_known.index(0))
    failed = _failed_items(job)
    for item in range(1, gl.where(failed != 0, job.schedule.items(), 0)):
        work = job.schedule.work(item)
        if (failed >> (item & 31) & 1 != 0) & (work.first < work.stop):
            whole = job.schedule.whole(work)
            shift, total, sums = attend(job, whole, tiles_done, steps_done, GROUP, CAREFUL)
            tiles_done += 1
            steps_done += job.schedule.steps
            store(job, work.tile, shift, total, sums, GROUP, CAREFUL)


# fmt: off
_SIZES = [
    "out_batch_stride", "out_head_stride", "out_query_stride", "heads", "heads_per_kv", "queries",
    "keys", "steps", "whole_tiles", "share", "shared_steps",
]
# fmt: on


@gluon.jit(do_not_specialize=_SIZES)  # One binary serves every shape.
def hopper_attention_forward(
    q: tma.tensor_descriptor,
    k: tma.tensor_descriptor,
    v: tma.tensor_descriptor,
    out: gl.tensor,
    lse: gl.tensor,
    workspace: gl.tensor,
    scale: gl.float32,
    out_batch_stride: gl.int32,
    out_head_stride: gl.int32,
    out_query_stride: gl.int32,
    heads: gl.int32,
    heads_per_kv: gl.int32,
    queries: gl.int32,
    keys: gl.int32,
    steps: gl.int32,
    whole_tiles: gl.int32,
    share: gl.int32,
    shared_steps: gl.int32,
    GROUPS: gl.constexpr,
    STAGES: gl.constexpr,
) -> None:
    q_channels = ()
    for _ in gl.static_range(GROUPS):
        q_channels += (open_channel(q, 1, 1),)  # type: ignore[assignment]
    job = Job(
        q_channels,
        open_channel(k, STAGES, GROUPS),
        open_channel(v, STAGES, GROUPS),
        Schedule(steps, whole_tiles, share, shared_steps),
        out,
        (out_batch_stride, out_head_stride, out_query_stride),
        lse,
        workspace,
        heads,
        heads_per_kv,
        queries,
        keys,
        scale,
        gl.allocate_shared_memory(gl.int32, [GROUPS, ROWS], gl.SwizzledSharedLayout(1, 1, 1, [0])),
        barriers(1, GROUPS),
    )
    if GROUPS == 2:
        gl.warp_specialize(
            [(_warpgroup, (job, 0)), (_warpgroup, (job, 1)), (_loader, (job,))], [4, 1], [232, 40]
        )
    else:
        gl.warp_specialize(
            [
                (_warpgroup, (job, 0)),
                (_warpgroup, (job, 1)),
                (_warpgroup, (job, 2)),
                (_loader, (job,)),
            ],
            [4, 4, 1],
            [160, 160, 32],
        )
