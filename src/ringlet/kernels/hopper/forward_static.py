"""The forward's warps under Stream-K. Each works out the schedule for itself."""

from typing import Any, NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..common.sizes import Sizes
from . import softmax, stream_k_fixup
from .block_range import BlockRange
from .epilogue import store_output
from .forward_passes import attend_tile, failed_items, no_failures, report
from .mainloop import Params, load
from .registers import ROWS
from .softmax import CAREFUL, FIXED, RUNNING
from .stream_k import StreamK, WorkTile

# Note [Steep rows]
# Logits that overflow in one tile usually do so in the next. Under Stream-K, a warpgroup therefore
# follows such a tile with the CAREFUL softmax at once, for as long as its rows' maxima rise
# steeply. That changes other rows' rounding, so `deterministic` forbids it. So does the dynamic
# scheduler, under which a tile's predecessor varies from run to run.


class _Progress(NamedTuple):
    """Of a consumer under Stream-K."""

    tiles_done: Any
    steps_done: Any
    failures: Any  # see Note [Second pass]
    is_steep: Any


@gluon.jit
def _block_range(sizes: Sizes, work: WorkTile, V: gl.constexpr) -> BlockRange:
    """Neighbouring tiles share K and V, which stay in L2."""
    in_head = gl.cdiv(sizes.rows, ROWS * V.groups)
    head, top = work.tile // in_head, work.tile % in_head * (ROWS * V.groups)
    start, steps, keys = work.first * V.columns, work.stop - work.first, sizes.columns
    batch = head // sizes.heads
    return BlockRange(batch, head % sizes.heads, top, start, steps, 0, keys, keys, batch)


@gluon.jit
def producer(params: Params, schedule: StreamK, sources: gl.tuple, V: gl.constexpr) -> None:
    tiles_done, steps_done, failed = gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(0)
    for IS_SECOND_PASS in gl.static_range(2):
        if IS_SECOND_PASS:
            failed = failed_items(params)
        for item in range(gl.where((failed != 0) | (not IS_SECOND_PASS), schedule.items(), 0)):
            work = schedule.work_of_pass(item, IS_SECOND_PASS == 1, failed)
            if work.first < work.stop:
                block_range = _block_range(params.sizes, work, V)
                load(params, sources, block_range, tiles_done, steps_done, V)
                tiles_done += 1
                steps_done += block_range.steps


@gluon.jit
def _take_item(
    params: Params,
    schedule: StreamK,
    workspace: gl.tensor,
    item: gl.tensor,
    work: WorkTile,
    progress: _Progress,
    is_second_pass: gl.tensor,
    GROUP: gl.constexpr,
    MODE: gl.constexpr,
    V: gl.constexpr,
) -> _Progress:
    tiles_done, steps_done, failures, is_steep = progress
    if work.first < work.stop:
        block_range = _block_range(params.sizes, work, V)
        shift, total, sums, rise = attend_tile(
            params, block_range, tiles_done, steps_done, is_second_pass, GROUP, MODE, V
        )
        tiles_done += 1
        steps_done += block_range.steps
        if not is_second_pass:
            checked = softmax.trusted(shift, total, sums)
            if MODE != RUNNING and (schedule.adapts != 0) & (block_range.steps == schedule.steps):
                if MODE == FIXED:
                    is_steep = softmax.is_steep(gl.where(checked == checked, 0.0, total))
                else:
                    is_steep = softmax.is_steep(gl.exp2(rise))
            total = checked
        if work.first > 0 and work.stop == schedule.steps:
            for program in range(schedule.first_contributor(work), gl.program_id(0)):
                record = program * V.groups + GROUP
                shift, total, sums = stream_k_fixup.absorb(workspace, record, shift, total, sums)
            total = softmax.trusted(shift, total, sums)
        if work.stop < schedule.steps:
            record = gl.program_id(0) * V.groups + GROUP
            stream_k_fixup.publish(workspace, record, shift, total, sums)
        else:
            failures |= (total != total).to(gl.int32) << (item & 31)
            store_output(params, block_range, shift, total, sums, is_second_pass, GROUP, V)
    return _Progress(tiles_done, steps_done, failures, is_steep)


@gluon.jit
def consumer(
    params: Params,
    schedule: StreamK,
    workspace: gl.tensor,
    GROUP: gl.constexpr,
    MODE: gl.constexpr,
    V: gl.constexpr,
) -> None:
    """Turns count the items of both passes. One CAREFUL mainloop serves both, to compile faster."""
    zero, items = gl.to_tensor(0), schedule.items()
    progress = _Progress(zero, zero, no_failures(V), gl.to_tensor(False))
    turn, turns, failed = zero, items + 1, zero
    # Hoisted, the CAREFUL loop's constants would spill in the usual one, at 1 us for each tile.
    while tl.condition(turn < turns, disable_licm=True):
        while (turn < items) & ~progress.is_steep:
            work = schedule.work(turn)
            progress = _take_item(
                params, schedule, workspace, turn, work, progress, False, GROUP, MODE, V
            )
            turn += 1
        if turn == items:
            report(params, progress.failures, GROUP)
            failed = failed_items(params)
            turns = gl.where(failed != 0, 2 * items, items)
        if turn < turns:
            is_second = turn >= items
            item = gl.where(is_second, turn - items, turn)
            work = schedule.work_of_pass(item, is_second, failed)
            progress = _take_item(
                params, schedule, workspace, item, work, progress, is_second, GROUP, CAREFUL, V
            )
            turn += 1
