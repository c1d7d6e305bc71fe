"""Bringing every block of K and V that a rank needs to it, and their gradients back."""

from collections.abc import Callable, Iterator

from torch import Tensor

from ..common.memory import wide
from .exchange import gather_tokens, pack, sum_tokens, unpack
from .mesh import Mesh
from .schedule import Schedule

Differentiate = Callable[[int, Tensor, Tensor], list[Tensor]]  # a step's dk and dv


def visit(
    mesh: Mesh, schedule: Schedule, k: Tensor, v: Tensor
) -> Iterator[tuple[int, list[Tensor]]]:
    """Each step's number with its k and v, or with nothing if they don't come this far.

    The next block travels while the caller works on this one. The list is emptied afterwards, so
    that no more than two blocks are alive.
    """
    ring = mesh.ring
    if ring.size == 1:
        yield 0, [k, v]
        return
    if mesh.rotate_method == "allgather":
        everything = gather_tokens(ring, schedule.all_keys, pack([k, v], k.dtype))
        yield 0, unpack(everything, [k.shape[2:], v.shape[2:]])
        return
    held = [k.contiguous(), v.contiguous()]  # They travel side by side, and need no pack.
    for hop in range(ring.size):
        owner, previous = (ring.rank - hop) % ring.size, (ring.rank - hop - 1) % ring.size
        tokens, coming = schedule.all_keys.counts[previous], []
        if schedule.hops[previous] > hop:
            coming = [x.new_empty((len(x), tokens, *x.shape[2:])) for x in (k, v)]
        finish = ring.start(
            [(x, (ring.rank + 1) % ring.size) for x in held if schedule.hops[owner] > hop],
            [(x, (ring.rank - 1) % ring.size) for x in coming],
        )
        yield hop, held
        held.clear()
        finish()
        held = coming


def visit_for_gradients(
    mesh: Mesh, schedule: Schedule, k: Tensor, v: Tensor, differentiate: Differentiate
) -> list[Tensor]:
    """The whole gradients of this rank's k and v.

    In a ring, a block's running fp32 sum follows one step behind the block. From the last rank that
    needs the block, it goes straight home.
    """
    ring, shapes, dtype = mesh.ring, [k.shape[2:], v.shape[2:]], wide(k.dtype)
    if ring.size == 1 or mesh.rotate_method == "allgather":
        [gradients] = [differentiate(step, *block) for step, block in visit(mesh, schedule, k, v)]
        if ring.size == 1:
            return gradients
        return unpack(sum_tokens(ring, schedule.all_keys, pack(gradients, dtype)), shapes)

    def buffer_for(owner: int) -> Tensor:
        features = k.shape[2] * (k.shape[3] + v.shape[3])
        return k.new_empty((schedule.all_keys.counts[owner], k.shape[0], features), dtype=dtype)

    finish = ring.start([], [])
    home = coming = None
    for hop, block in visit(mesh, schedule, k, v):
        owner, previous = (ring.rank - hop) % ring.size, (ring.rank - hop - 1) % ring.size
        ours = differentiate(hop, *block) if schedule.steps[hop].blocks or hop == 0 else []
        finish()
        running = pack(ours, dtype) if hop == 0 else coming
        if running is not None and ours and hop > 0:
            for total, gradient in zip(unpack(running, shapes), ours, strict=True):
                total += gradient
        del ours

        coming = buffer_for(previous) if schedule.hops[previous] > hop else None
        sends = _transfer(
            running, (ring.rank + 1) % ring.size if schedule.hops[owner] > hop else owner
        )
        receives = _transfer(coming, (ring.rank - 1) % ring.size)
        if schedule.hops[ring.rank] == hop == 0:
            home, sends = running, []
        elif schedule.hops[ring.rank] == hop:
            home = buffer_for(ring.rank)
            receives.append((home, (ring.rank + hop) % ring.size))
        finish = ring.start(sends, receives)
    finish()
    assert home is not None
    return unpack(home, shapes)


def _transfer(x: Tensor | None, peer: int) -> list[tuple[Tensor, int]]:
    return [] if x is None else [(x, peer)]
