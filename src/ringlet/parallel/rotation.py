"""Bringing every block of K and V that a rank needs to it, and their gradients back."""

from collections.abc import Callable, Iterator

from torch import Tensor

from ..memory import wide
from .exchange import gather_tokens, pack, sum_tokens, unpack
from .plan import Plan, Step
from .team import Team

Differentiate = Callable[[Step, Tensor, Tensor], list[Tensor]]  # a step's dk and dv


def visit(team: Team, plan: Plan, k: Tensor, v: Tensor) -> Iterator[tuple[Step, list[Tensor]]]:
    """Each step with its k and v, or with nothing if they don't come this far.

    The next block travels while the caller works on this one. The list is emptied afterwards, so
    that no more than two blocks are alive.
    """
    ring = team.ring
    if ring.size == 1:
        yield plan.steps[0], [k, v]
        return
    if team.rotate_method == "allgather":
        everything = gather_tokens(ring, plan.all_keys, pack([k, v], k.dtype))
        yield plan.steps[0], unpack(everything, [k.shape[2:], v.shape[2:]])
        return
    held = [k.contiguous(), v.contiguous()]  # In one batch of transfers, they need no pack.
    for hop, step in enumerate(plan.steps):
        owner, previous = (ring.rank - hop) % ring.size, (ring.rank - hop - 1) % ring.size
        tokens, coming = plan.all_keys.counts[previous], []
        if plan.hops[previous] > hop:
            coming = [x.new_empty((len(x), tokens, *x.shape[2:])) for x in (k, v)]
        finish = ring.start(
            [(x, (ring.rank + 1) % ring.size) for x in held if plan.hops[owner] > hop],
            [(x, (ring.rank - 1) % ring.size) for x in coming],
        )
        yield step, held
        held.clear()
        finish()
        held = coming


def visit_for_gradients(
    team: Team, plan: Plan, k: Tensor, v: Tensor, differentiate: Differentiate
) -> list[Tensor]:
    """The whole gradients of this rank's k and v.

    In a ring, a block's running fp32 sum follows one step behind the block. From the last rank that
    needs the block, it goes straight home.
    """
    ring, shapes, dtype = team.ring, [k.shape[2:], v.shape[2:]], wide(k.dtype)
    if ring.size == 1 or team.rotate_method == "allgather":
        [gradients] = [differentiate(step, *block) for step, block in visit(team, plan, k, v)]
        if ring.size == 1:
            return gradients
        return unpack(sum_tokens(ring, plan.all_keys, pack(gradients, dtype)), shapes)

    def buffer_for(owner: int) -> Tensor:
        features = k.shape[2] * (k.shape[3] + v.shape[3])
        return k.new_empty((plan.all_keys.counts[owner], k.shape[0], features), dtype=dtype)

    finish = ring.start([], [])
    home = coming = None
    for hop, (step, block) in enumerate(visit(team, plan, k, v)):
        owner, previous = (ring.rank - hop) % ring.size, (ring.rank - hop - 1) % ring.size
        ours = differentiate(step, *block) if step.pieces or hop == 0 else []
        finish()
        running = pack(ours, dtype) if hop == 0 else coming
        if running is not None and ours and hop > 0:
            for total, gradient in zip(unpack(running, shapes), ours, strict=True):
                total += gradient
        del ours

        coming = buffer_for(previous) if plan.hops[previous] > hop else None
        sends = _transfer(running, (ring.rank + 1) % ring.size if plan.hops[owner] > hop else owner)
        receives = _transfer(coming, (ring.rank - 1) % ring.size)
        if plan.hops[ring.rank] == hop == 0:
            home, sends = running, []
        elif plan.hops[ring.rank] == hop:
            home = buffer_for(ring.rank)
            receives.append((home, (ring.rank + hop) % ring.size))
        finish = ring.start(sends, receives)
    finish()
    assert home is not None
    return unpack(home, shapes)


def _transfer(x: Tensor | None, peer: int) -> list[tuple[Tensor, int]]:
    return [] if x is None else [(x, peer)]
