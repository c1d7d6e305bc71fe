"""The dynamic tile scheduler, for tiles whose costs differ: a program takes one when it is ready.

Heads go in sections whose tensors fit in L2 together. In a section the longest tiles go first, so
that short ones fill the gaps at the end. While one work tile is still being loaded, the scheduler
warp finds the block range of the next, and sends it to the producer and the consumers.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from ..common.sizes import Sizes
from .block_range import BlockRange, find_block_range, skew, split_block_range
from .pipeline import Pipeline, barriers, open_pipeline
from .registers import ROWS, VECTOR
from .variant import Extras

# The steps that it takes to find a block range. Taking tiles any earlier would balance them worse.
_NOTICE = gl.constexpr(3)


class TileScheduler(NamedTuple):
    work_tiles: Pipeline
    wanted: Any  # a barrier, at which the producer asks for the next work tile


class TileQueue(NamedTuple):
    taken: Any  # points to a count of the tiles taken after the first round, from 0
    tiles: Any
    heads: Any  # in a batch
    section: Any  # heads
    splits: Any  # of each tile along the keys, which count as tiles


@gluon.jit
def _take_tile(queue: TileQueue) -> gl.tensor:
    """A program's next tile, if that is below `queue.tiles`. Its first is its own index."""
    taken = gl.to_tensor(0)
    if queue.tiles > gl.num_programs(0):  # If not, the host doesn't clear the count.
        taken = gl.atomic_add(queue.taken, 1, sem="relaxed")
    return gl.num_programs(0) + taken


@gluon.jit
def block_range_of(
    queue: TileQueue, sizes: Sizes, extras: Extras, tile: gl.tensor, V: gl.constexpr
) -> BlockRange:
    HEIGHT: gl.constexpr = ROWS * V.groups
    before = skew(sizes.first_row, V)
    in_head = gl.cdiv(sizes.rows + before, HEIGHT)
    # Counted from the end, so that an incomplete section comes first.
    split, tile = tile % queue.splits, (queue.tiles - 1 - tile) // queue.splits
    all_heads = queue.tiles // (queue.splits * in_head)
    first_head = tile // (queue.section * in_head) * queue.section
    section = gl.minimum(queue.section, all_heads - first_head)
    tile -= first_head * in_head
    head, index, heads = first_head + tile % section, tile // section, queue.heads
    if V.rows_are_keys:  # Under a causal mask, the first keys have the most queries.
        index = in_head - 1 - index
    block_range = find_block_range(
        sizes, extras, head // heads, head % heads, index * HEIGHT - before, V
    )
    if queue.splits > 1:
        block_range = split_block_range(block_range, split, queue.splits, all_heads // heads, V)
    return block_range


@gluon.jit
def open_scheduler(V: gl.constexpr) -> TileScheduler:
    slots = gl.allocate_shared_memory(gl.int32, [2, 32], VECTOR)
    return TileScheduler(open_pipeline(slots, 1, V.groups + 1), barriers(1, 1).index(0))


@gluon.jit
def _lanes() -> gl.tensor:
    """Every warp sees a whole work tile, one field in each lane."""
    return gl.arange(0, 32, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))


@gluon.jit
def send(scheduler: TileScheduler, number: gl.tensor, block_range: BlockRange) -> None:
    work_tile = gl.zeros_like(_lanes())
    for field in gl.static_range(len(block_range)):
        work_tile = gl.where(_lanes() == field, block_range[field], work_tile)
    scheduler.work_tiles.acquire(number)
    scheduler.work_tiles.slot(number).store(work_tile)
    scheduler.work_tiles.commit(number)


@gluon.jit
def send_last(scheduler: TileScheduler, number: gl.tensor) -> None:
    send(scheduler, number, BlockRange(-1, 0, 0, 0, 0, 0, 0, 0, 0))


@gluon.jit
def schedule_tiles(
    queue: TileQueue,
    scheduler: TileScheduler,
    sizes: Sizes,
    extras: Extras,
    KEEP_TRAIL: gl.constexpr,
    V: gl.constexpr,
) -> gl.tensor:
    """The scheduler warp's loop, which returns how many tiles it took.

    The trail is each tile's successor in its program, stored after the queue's count.
    """
    tile, number = gl.program_id(0), gl.to_tensor(0)
    while tile < queue.tiles:
        send(scheduler, number, block_range_of(queue, sizes, extras, tile, V))
        mbarrier.wait(scheduler.wanted, number & 1)
        following = _take_tile(queue)
        if KEEP_TRAIL:
            gl.store(queue.taken + 1 + tile, following)
        tile = following
        number += 1
    send_last(scheduler, number)
    return number


@gluon.jit
def successor(queue: TileQueue, tile: gl.tensor) -> gl.tensor:
    return gl.load(queue.taken + 1 + tile, volatile=True)


@gluon.jit
def prefetch_before_tile(scheduler: TileScheduler, steps: gl.tensor) -> None:
    """The producer calls this and `prefetch_in_tile`, which together ask for one work tile."""
    mbarrier.arrive(scheduler.wanted, pred=steps <= _NOTICE)


@gluon.jit
def prefetch_in_tile(scheduler: TileScheduler, steps_left: gl.tensor) -> None:
    mbarrier.arrive(scheduler.wanted, pred=steps_left == _NOTICE + 1)


@gluon.jit
def _field(work_tile: gl.tensor, FIELD: gl.constexpr) -> gl.tensor:
    # A reduction leaves its result in a uniform register, where loop counters belong.
    return gl.sum(gl.where(_lanes() == FIELD, work_tile, 0), 0)


@gluon.jit
def has_work(scheduler: TileScheduler, number: gl.tensor) -> gl.tensor:
    """Wait for a work tile. The caller reads it with `receive`, or releases it if it is last."""
    scheduler.work_tiles.wait(number)
    return _field(scheduler.work_tiles.slot(number).load(_lanes().type.layout), 0) >= 0


@gluon.jit
def receive(scheduler: TileScheduler, number: gl.tensor) -> BlockRange:
    work_tile = scheduler.work_tiles.slot(number).load(_lanes().type.layout)
    block_range = BlockRange(
        *(_field(work_tile, 0), _field(work_tile, 1), _field(work_tile, 2), _field(work_tile, 3)),
        *(_field(work_tile, 4), _field(work_tile, 5), _field(work_tile, 6), _field(work_tile, 7)),
        _field(work_tile, 8),
    )
    scheduler.work_tiles.release(number)
    return block_range
