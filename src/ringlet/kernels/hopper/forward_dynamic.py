"""The forward's warps when a scheduler warp takes the tiles from a queue."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from . import softmax, tile_scheduler
from .epilogue import store_output
from .forward_passes import attend_tile, failed_items, no_failures, report
from .mainloop import Params, load
from .panels import padded_width
from .registers import accumulator
from .softmax import CAREFUL
from .tile_scheduler import TileQueue


@gluon.jit
def scheduler_warp(params: Params, queue: TileQueue, V: gl.constexpr) -> None:
    items = tile_scheduler.schedule_tiles(
        queue, params.scheduler, params.sizes, params.extras, True, V
    )
    failed, tile, sent = failed_items(params), gl.program_id(0), items + 1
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
def producer(params: Params, sources: gl.tuple, V: gl.constexpr) -> None:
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
def _one_pass(
    params: Params, done: gl.tuple, GROUP: gl.constexpr, MODE: gl.constexpr, V: gl.constexpr
) -> gl.tuple:
    """One pass. `done` counts the work tiles received, those that weren't empty, and steps."""
    item, tiles, steps = done
    failures = no_failures(V)
    while tile_scheduler.has_work(params.scheduler, item):
        block_range = tile_scheduler.receive(params.scheduler, item)
        if block_range.steps > 0:
            where = params, block_range, tiles, steps, MODE == CAREFUL
            shift, total, sums = attend_tile(*where, GROUP, MODE, V)[:3]
            tiles += 1
            steps += block_range.steps
            if MODE != CAREFUL:
                total = softmax.trusted(shift, total, sums)
                failures |= (total != total).to(gl.int32) << (item & 31)
        else:
            total = gl.zeros_like(failures).to(gl.float32)
            shift, sums = total, accumulator(padded_width(V.value_width))
        if (block_range.steps > 0) | (not V.merges_out):
            store_output(params, block_range, shift, total, sums, MODE == CAREFUL, GROUP, V)
        item += 1
    params.scheduler.work_tiles.release(item)
    return (item + 1, tiles, steps), failures


@gluon.jit
def consumer(params: Params, GROUP: gl.constexpr, MODE: gl.constexpr, V: gl.constexpr) -> None:
    zero = gl.to_tensor(0)
    done, failures = _one_pass(params, (zero, zero, zero), GROUP, MODE, V)
    report(params, failures, GROUP)
    _one_pass(params, done, GROUP, CAREFUL, V)
