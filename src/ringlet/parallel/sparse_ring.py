"""A ring under a block mask: K and V go straight from their owner to the ranks that read them.

Passed from rank to rank, a block that its owner's two neighbours read would visit every rank.
"""

from collections.abc import Iterator

from torch import Tensor

from ..common.memory import wide
from .exchange import pack, unpack
from .mesh import Mesh
from .ring import Differentiate
from .schedule import Schedule

Reads = list[list[int]]  # for each rank of the ring and each step, whether it reads those keys
# Direct transfers may cross between nodes where the ring's don't, so they must be clearly fewer.
_MOST_TRANSFERS = 2 / 3


def saves_transfers(schedule: Schedule, reads: Reads) -> bool:
    return sum([sum(row[1:]) for row in reads]) <= _MOST_TRANSFERS * sum(schedule.hops)


def visit(
    mesh: Mesh, schedule: Schedule, k: Tensor, v: Tensor, reads: Reads
) -> Iterator[tuple[int, list[Tensor]]]:
    """As `ring.visit`, but without the steps in which no rank reads anything."""
    ring, own = mesh.ring, [k.contiguous(), v.contiguous()]
    step, held = 0, list(own)
    for following in range(1, ring.size):
        if not any(row[following] for row in reads):
            continue
        reader, owner = (ring.rank + following) % ring.size, (ring.rank - following) % ring.size
        tokens = schedule.all_keys.counts[owner]
        is_read = reads[ring.rank][following]
        coming = [x.new_empty((len(x), tokens, *x.shape[2:])) for x in own if is_read]
        sends = [(x, reader) for x in own if reads[reader][following]]
        finish = ring.start(sends, [(x, owner) for x in coming])
        yield step, held
        held.clear()
        finish()
        step, held = following, coming
    yield step, held


def visit_for_gradients(
    mesh: Mesh, schedule: Schedule, k: Tensor, v: Tensor, differentiate: Differentiate, reads: Reads
) -> list[Tensor]:
    """As `ring.visit_for_gradients`. A step's gradients go home beside the next step."""
    ring, dtype, visits = mesh.ring, wide(k.dtype), visit(mesh, schedule, k, v, reads)
    step, block = next(visits)
    home, finish = pack(differentiate(step, *block), dtype), ring.start([], [])
    coming: list[Tensor] = []

    def add_what_came() -> None:
        finish()
        if coming:
            home.add_(coming.pop())

    for step, block in visits:
        reader, owner = (ring.rank + step) % ring.size, (ring.rank - step) % ring.size
        sends = [(pack(differentiate(step, *block), dtype), owner)] if block else []
        add_what_came()
        coming += [home.new_empty(home.shape)] if reads[reader][step] else []
        finish = ring.start(sends, [(x, reader) for x in coming])
    add_what_came()
    return unpack(home, [k.shape[2:], v.shape[2:]])
