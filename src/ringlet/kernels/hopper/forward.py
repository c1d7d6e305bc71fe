"""The forward kernel: a producer warp loads tiles, and each consumer warpgroup has 64 queries.

With no option, all tiles cost the same, and every warp follows a static `StreamK` schedule.
Otherwise a scheduler warp takes them from a `TileQueue`.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from ..common.sizes import Sizes
from . import bias, scaling, softmax, stream_k_fixup, tile_scheduler
from .block_range import BlockRange
from .epilogue import store_output
from .global_memory import GlobalTensor
from .int8_mainloop import attend_int8
from .mainloop import Params, attend, has_room_for_q, load
from .pipeline import barriers, follow_earlier_kernels, give_turn, pipeline_from
from .registers import ROWS, VECTOR, accumulator, accumulator_layout
from .softmax import CAREFUL, FIXED, RUNNING
from .stream_k import StreamK, WorkTile
from .tile_scheduler import TileQueue
from .variant import Extras, has_bias, is_scaled

# Note [Second pass]
# A row that the first pass can't trust gets NaN for its LSE, and sets the bit of its item, modulo
# 32. When all warpgroups have finished, the program reads those bits and goes through the marked
# items again with the CAREFUL softmax. Only the rows with a NaN are stored, so that a row's result
# never depends on its neighbours.


@gluon.jit
def _attend(
    params: Params,
    block_range: BlockRange,
    tiles_done: gl.tensor,
    number: gl.tensor,
    GROUP: gl.constexpr,
    MODE: gl.constexpr,
    V: gl.constexpr,
) -> gl.tuple:
    if V.int8 and MODE == FIXED:
        return attend_int8(params, block_range, tiles_done, number, GROUP, V)
    else:
        return attend(params, block_range, tiles_done, number, GROUP, MODE, V)


@gluon.jit
def _no_failures(V: gl.constexpr) -> gl.tensor:
    return gl.zeros([ROWS], gl.int32, gl.SliceLayout(1, accumulator_layout(V.width)))


@gluon.jit
def _report(params: Params, failures: gl.tensor, GROUP: gl.constexpr) -> None:
    params.failures.index(GROUP).store(failures)
    mbarrier.arrive(params.failures_known.index(0))


@gluon.jit
def _failed_items(params: Params) -> gl.tensor:
    mbarrier.wait(params.failures_known.index(0), 0)
    # Every warp reads all rows, so that the reduction stays within the warp.
    LAYOUT: gl.constexpr = gl.DistributedLinearLayout(
        [[1]], [[2], [4], [8], [16], [32]], [[0], [0]] if gl.num_warps() == 4 else [], [], [ROWS]
    )
    bits = gl.zeros([ROWS], gl.int32, LAYOUT)
    for group in gl.static_range(len(params.q)):
        bits |= params.failures.index(group).load(LAYOUT)
    return gl.reduce_or(bits, 0)


@gluon.jit
def _block_range(sizes: Sizes, work: WorkTile, V: gl.constexpr) -> BlockRange:
    """Neighbouring tiles share K and V, which stay in L2."""
    in_head = gl.cdiv(sizes.rows, ROWS * V.groups)
    head, top = work.tile // in_head, work.tile % in_head * (ROWS * V.groups)
    start, steps, keys = work.first * V.columns, work.stop - work.first, sizes.columns
    batch = head // sizes.heads
    return BlockRange(batch, head % sizes.heads, top, start, steps, 0, keys, keys, batch)


@gluon.jit
def _stream_k_producer(
    params: Params, schedule: StreamK, sources: gl.tuple, V: gl.constexpr
) -> None:
    tiles_done, steps_done = gl.to_tensor(0), gl.to_tensor(0)
    for item in range(schedule.items()):
        work = schedule.work(item)
        if work.first < work.stop:
            load(params, sources, _block_range(params.sizes, work, V), tiles_done, steps_done, V)
            tiles_done += 1
            steps_done += work.stop - work.first

    failed = _failed_items(params)
    for item in range(gl.where(failed != 0, schedule.items(), 0)):
        work = schedule.work(item)
        if (failed >> (item & 31) & 1 != 0) & schedule.ends_tile(work):
            whole = _block_range(params.sizes, schedule.whole(work), V)
            load(params, sources, whole, tiles_done, steps_done, V)
            tiles_done += 1
            steps_done += schedule.steps


@gluon.jit
def _stream_k_consumer(
    params: Params,
    schedule: StreamK,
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
            block_range = _block_range(params.sizes, work, V)
            shift, total, sums = _attend(
                params, block_range, tiles_done, steps_done, GROUP, MODE, V
            )
            tiles_done += 1
            steps_done += block_range.steps
            if work.first > 0 and work.stop == schedule.steps:
                total = softmax.trusted(shift, total, sums)
                for program in range(schedule.first_contributor(work), gl.program_id(0)):
                    record = program * V.groups + GROUP
                    shift, total, sums = stream_k_fixup.absorb(
                        workspace, record, shift, total, sums
                    )
            total = softmax.trusted(shift, total, sums)
            if work.stop < schedule.steps:
                stream_k_fixup.publish(
                    workspace, gl.program_id(0) * V.groups + GROUP, shift, total, sums
                )
            else:
                failures |= (total != total).to(gl.int32) << (item & 31)
                store_output(params, block_range, shift, total, sums, GROUP, MODE, V)

    _report(params, failures, GROUP)
    failed = _failed_items(params)
    for item in range(gl.where(failed != 0, schedule.items(), 0)):
        work = schedule.work(item)
        if (failed >> (item & 31) & 1 != 0) & schedule.ends_tile(work):
            whole = _block_range(params.sizes, schedule.whole(work), V)
            shift, total, sums = _attend(params, whole, tiles_done, steps_done, GROUP, CAREFUL, V)
            tiles_done += 1
            steps_done += schedule.steps
            store_output(params, whole, shift, total, sums, GROUP, CAREFUL, V)


@gluon.jit
def _dynamic_scheduler_warp(params: Params, queue: TileQueue, V: gl.constexpr) -> None:
    items = tile_scheduler.schedule_tiles(
        queue, params.scheduler, params.sizes, params.extras, True, V
    )
    failed, tile, sent = _failed_items(params), gl.program_id(0), items + 1
    for item in range(gl.where(failed != 0, items, 0)):
        if failed >> (item & 31) & 1 != 0:
            tile_scheduler.send(
                params.scheduler,
                sent,
                tile_scheduler.block_range_of(queue, params.sizes, params.extras, tile, V),
            )
            sent += 1
        tile = tile_scheduler.successor(queue, tile)
    tile_scheduler.send_last(params.scheduler, sent)


@gluon.jit
def _dynamic_producer(params: Params, sources: gl.tuple, V: gl.constexpr) -> None:
    item, tiles, steps = gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(0)
    for _ in range(2):  # passes
        while tile_scheduler.has_work(params.scheduler, item):
            block_range = tile_scheduler.receive(params.scheduler, item)
            tile_scheduler.prefetch_before_tile(params.scheduler, block_range.steps)
            if block_range.steps > 0:
                load(params, sources, block_range, tiles, steps, V)
                tiles += 1
                steps += block_range.steps
            item += 1
        params.scheduler.work_tiles.release(item)
        item += 1


@gluon.jit
def _dynamic_consumer(
    params: Params, done: gl.tuple, GROUP: gl.constexpr, MODE: gl.constexpr, V: gl.constexpr
) -> gl.tuple:
    """One pass. `done` counts the work tiles received, those that weren't empty, and steps."""
    item, tiles, steps = done
    failures = _no_failures(V)
    while tile_scheduler.has_work(params.scheduler, item):
        block_range = tile_scheduler.receive(params.scheduler, item)
        if block_range.steps > 0:
            shift, total, sums = _attend(params, block_range, tiles, steps, GROUP, MODE, V)
            tiles += 1
            steps += block_range.steps
            if MODE != CAREFUL:
                total = softmax.trusted(shift, total, sums)
                failures |= (total != total).to(gl.int32) << (item & 31)
        else:
            total = gl.zeros_like(failures).to(gl.float32)
            shift, sums = total, accumulator(V.width)
        if (block_range.steps > 0) | (not V.merges_out):
            store_output(params, block_range, shift, total, sums, GROUP, MODE, V)
        item += 1
    params.scheduler.work_tiles.release(item)
    return (item + 1, tiles, steps), failures


@gluon.jit
def _consumer(params: Params, order: gl.tuple, GROUP: gl.constexpr, V: gl.constexpr) -> None:
    MODE: gl.constexpr = FIXED if params.v.slots.dtype == gl.bfloat16 else RUNNING
    if GROUP == V.groups - 1 and V.groups > 1:
        give_turn(0)
    if V.plain:
        _stream_k_consumer(params, order[0], order[1], GROUP, MODE, V)
    else:
        zero = gl.to_tensor(0)
        done, failures = _dynamic_consumer(params, (zero, zero, zero), GROUP, MODE, V)
        _report(params, failures, GROUP)
        _dynamic_consumer(params, done, GROUP, CAREFUL, V)


@gluon.jit
def _producer(params: Params, order: gl.tuple, sources: gl.tuple, V: gl.constexpr) -> None:
    if V.plain:
        _stream_k_producer(params, order[0], sources, V)
    else:
        _dynamic_producer(params, sources, V)


@gluon.jit
def _scheduler_warp(params: Params, queue: TileQueue, V: gl.constexpr) -> None:
    if not V.plain:
        _dynamic_scheduler_warp(params, queue, V)


@gluon.jit
def hopper_attention_forward(
    q: tma.tensor_descriptor,
    k: tma.tensor_descriptor,
    v: tma.tensor_descriptor,
    out: GlobalTensor,
    lse: gl.tensor,
    earlier_lse: gl.tuple,
    workspace: gl.tensor,
    order: gl.tuple,  # the other fields of a StreamK or a TileQueue
    sizes: Sizes,
    extras: Extras,
    factors: gl.tuple,  # the first two fields of `scaling.Factors`, or none
    added: tma.tensor_descriptor,  # the bias, or None
    V: gl.constexpr,
) -> None:
    # The next tile's queries load early, into a second slot unless this one is free or huge.
    IN_REGISTERS: gl.constexpr = v.dtype == gl.bfloat16 and has_room_for_q(V)
    Q_SLOTS: gl.constexpr = 1 if IN_REGISTERS or V.width == 256 else 2
    q_pipelines = ()
    for _ in gl.static_range(gl.constexpr(V.groups)):
        q_pipelines += (pipeline_from(q, Q_SLOTS, 1),)  # type: ignore[assignment]
    params = Params(
        q_pipelines,
        pipeline_from(k, V.stages, 0),
        pipeline_from(v, V.stages, 0),
        out,
        lse,
        earlier_lse,
        sizes,
        extras,
        gl.allocate_shared_memory(gl.int32, [V.groups, ROWS], VECTOR),
        barriers(1, V.groups),
        workspace if V.plain else tile_scheduler.open_scheduler(V),
        scaling.open_factors(factors, V) if is_scaled(V) else workspace,
        bias.open_slots(added, V) if has_bias(V) else workspace,
    )
    sources = (q, k, v, added) if has_bias(V) else (q, k, v)
    if V.plain:
        order = (StreamK(*order), workspace.to(gl.pointer_type(gl.float32)))
    else:
        order = (TileQueue(workspace, *order),)
    follow_earlier_kernels()
    if V.groups == 1:
        gl.warp_specialize(
            [
                (_consumer, (params, order, 0, V)),
                (_producer, (params, order, sources, V)),
                (_scheduler_warp, (params, order[0], V)),
            ],
            [1, 1],
            [40, 40],
        )
    elif V.groups == 2:
        gl.warp_specialize(
            [
                (_consumer, (params, order, 0, V)),
                (_consumer, (params, order, 1, V)),
                (_producer, (params, order, sources, V)),
                (_scheduler_warp, (params, order[0], V)),
            ],
            [4, 1, 1],
            [232, 40, 40],
        )
    else:
        gl.warp_specialize(
            [
                (_consumer, (params, order, 0, V)),
                (_consumer, (params, order, 1, V)),
                (_consumer, (params, order, 2, V)),
                (_producer, (params, order, sources, V)),
                (_scheduler_warp, (params, order[0], V)),
            ],
            [4, 4, 1, 1],
            [160, 160, 32, 32],
        )
