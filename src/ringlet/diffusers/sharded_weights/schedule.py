"""The order of the gathers in one forward, on which ranks agree whatever blocks each of them calls.

Note [Laps]
Every rank takes part in every gather, but ranks may call different blocks, or none: guidance
branches, step caches and skipped layers all do that. So each forward is a lap, which gathers every
block that any rank has ever called, once and in the order of those calls. A rank that skips a block
still sends its shard. The lap is known in advance, so the next block travels while this one
computes.

After the lap, the ranks tell each other through the store which block they still need, and gather
it, until none needs any. That is how a first forward runs, and how they learn the lap. A block that
no rank calls, such as a text encoder's vision tower, is never gathered.
"""

from collections import deque

from .shards import Group
from .units import Unit


class Lap:
    """See Note [Laps]. It adds to `order` what it learns."""

    def __init__(self, units: dict[str, Unit], order: list[str], group: Group) -> None:
        self._units, self._order, self._group = units, order, group
        self._ahead = deque(order)  # The first of them is on its way.
        self._held: str | None = None
        self._called: list[str] = []
        self._prefetch()

    def gather(self, name: str) -> None:
        """It stays until another is needed."""
        if name == self._held:
            return
        self.release()
        self._called.append(name)
        if not self._go_as_far_as(name):
            self._ask_for(name)
        self._held = name

    def release(self) -> None:
        if self._held is not None:
            self._units[self._held].release()
        self._held = None

    def finish(self) -> bool:
        """Serve the other ranks until all have finished. Return whether all called alike."""
        self.release()
        self._go_as_far_as(None)
        while (calls := self._ask_for(None)) is None:
            pass
        for called in calls:
            place = 0
            for name in called:
                if name not in self._order:
                    self._order.insert(place, name)
                place = self._order.index(name) + 1
        return all(called == self._called for called in calls)

    def _prefetch(self) -> None:
        if self._ahead:
            self._units[self._ahead[0]].start()

    def _go_as_far_as(self, wanted: str | None) -> bool:
        while self._ahead:
            name = self._ahead.popleft()
            self._keep_if(name == wanted, name)
            self._prefetch()
            if name == wanted:
                return True
        return False

    def _ask_for(self, wanted: str | None) -> list[list[str]] | None:
        """If no rank wants a block, return the blocks that each has called."""
        answers = self._group.share(self._called if wanted is None else wanted)
        names = sorted({x for x in answers if isinstance(x, str)})
        for name in names:
            self._units[name].start()
            self._keep_if(name == wanted, name)
        return None if names else answers

    def _keep_if(self, is_wanted: bool, name: str) -> None:
        if is_wanted:
            self._units[name].wait()
        else:
            self._units[name].release()
