"""Dealing out tiles whose costs differ: each program takes the next when it is ready for one.

Heads go in sections whose tensors fit in L2 together. In a section the long walks go first, so that
short ones fill the gaps at the end. A warp of its own plans each walk while the one before is
still being loaded, and sends it to the loader and the warpgroups as a ticket.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from ..sizes import Sizes
from .pipeline import Channel, barriers, open_channel
from .registers import ROWS, VECTOR
from .walk import Extras, Walk, plan_walk, skew, split_walk

# The steps that it takes to plan a walk. Taking tiles any earlier would deal them out less evenly.
_NOTICE = gl.constexpr(3)


class Mail(NamedTuple):
    tickets: Channel
    wanted: Any  # a barrier, at which the loader asks for the next ticket


class Queue(NamedTuple):
    taken: Any  # points to a count of the tiles taken after the first round, from 0
    tiles: Any
    heads: Any  # in a batch
    section: Any  # heads
    splits: Any  # of each walk, which count as tiles


@gluon.jit
def _take_tile(queue: Queue) -> gl.tensor:
    """A program's next tile, if that is below `queue.tiles`. Its first is its own index."""
    taken = gl.to_tensor(0)
    if queue.tiles > gl.num_programs(0):  # If not, the host doesn't clear the count.
        taken = gl.atomic_add(queue.taken, 1, sem="relaxed")
    return gl.num_programs(0) + taken


@gluon.jit
def walk_of(queue: Queue, sizes: Sizes, extras: Extras, tile: gl.tensor, V: gl.constexpr) -> Walk:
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
    walk = plan_walk(sizes, extras, head // heads, head % heads, index * HEIGHT - before, V)
    if queue.splits > 1:
        walk = split_walk(walk, split, queue.splits, all_heads // heads, V)
    return walk


@gluon.jit
def open_mail(V: gl.constexpr) -> Mail:
    slots = gl.allocate_shared_memory(gl.int32, [2, 32], VECTOR)
    return Mail(open_channel(slots, 1, V.groups + 1), barriers(1, 1).index(0))


@gluon.jit
def _lanes() -> gl.tensor:
    """Every warp sees a whole ticket, one field in each lane."""
    return gl.arange(0, 32, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))


@gluon.jit
def send(mail: Mail, number: gl.tensor, walk: Walk) -> None:
    ticket = gl.zeros_like(_lanes())
    for field in gl.static_range(len(walk)):
        ticket = gl.where(_lanes() == field, walk[field], ticket)
    mail.tickets.reserve(number)
    mail.tickets.slot(number).store(ticket)
    mail.tickets.publish(number)


@gluon.jit
def send_last(mail: Mail, number: gl.tensor) -> None:
    send(mail, number, Walk(-1, 0, 0, 0, 0, 0, 0, 0, 0))


@gluon.jit
def deal(
    queue: Queue,
    mail: Mail,
    sizes: Sizes,
    extras: Extras,
    KEEP_TRAIL: gl.constexpr,
    V: gl.constexpr,
) -> gl.tensor:
    """The planner's loop, which returns how many tiles it took.

    The trail is each tile's successor in its program, stored after the queue's count.
    """
    tile, number = gl.program_id(0), gl.to_tensor(0)
    while tile < queue.tiles:
        send(mail, number, walk_of(queue, sizes, extras, tile, V))
        mbarrier.wait(mail.wanted, number & 1)
        following = _take_tile(queue)
        if KEEP_TRAIL:
            gl.store(queue.taken + 1 + tile, following)
        tile = following
        number += 1
    send_last(mail, number)
    return number


@gluon.jit
def successor(queue: Queue, tile: gl.tensor) -> gl.tensor:
    return gl.load(queue.taken + 1 + tile, volatile=True)


@gluon.jit
def ask_before_walk(mail: Mail, steps: gl.tensor) -> None:
    """The loader calls this and `ask_in_walk`, which between them ask for one more ticket."""
    mbarrier.arrive(mail.wanted, pred=steps <= _NOTICE)


@gluon.jit
def ask_in_walk(mail: Mail, steps_left: gl.tensor) -> None:
    mbarrier.arrive(mail.wanted, pred=steps_left == _NOTICE + 1)


@gluon.jit
def _field(ticket: gl.tensor, FIELD: gl.constexpr) -> gl.tensor:
    # A reduction leaves its result in a uniform register, where loop counters belong.
    return gl.sum(gl.where(_lanes() == FIELD, ticket, 0), 0)


@gluon.jit
def has_work(mail: Mail, number: gl.tensor) -> gl.tensor:
    """Wait for a ticket. The caller reads it with `receive`, or if it is the last, releases it."""
    mail.tickets.wait(number)
    return _field(mail.tickets.slot(number).load(_lanes().type.layout), 0) >= 0


@gluon.jit
def receive(mail: Mail, number: gl.tensor) -> Walk:
    ticket = mail.tickets.slot(number).load(_lanes().type.layout)
    walk = Walk(
        *(_field(ticket, 0), _field(ticket, 1), _field(ticket, 2), _field(ticket, 3)),
        *(_field(ticket, 4), _field(ticket, 5), _field(ticket, 6), _field(ticket, 7)),
        _field(ticket, 8),
    )
    mail.tickets.release(number)
    return walk
