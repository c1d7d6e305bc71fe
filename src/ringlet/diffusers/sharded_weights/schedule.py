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
from .units import ROOT, Unit


class Lap:
    """See Note [Laps]. It adds to `order` what it learns.

    A gather is struck off only when it has ended, so `finish` repeats one that ran out of memory.
    """

    def __init__(self, units: dict[str, Unit], order: list[str], group: Group) -> None:
        self._units, self._order, self._group = units, order, group
        self._ahead = deque([ROOT, *order])
        self._held: str | None = None  # beside the root, which stays to the end
        self._called: list[str] = []

    def gather(self, name: str) -> None:
        """A block stays until another is needed."""
        if name == self._held:
            return
        self.release()
        if name != ROOT:
            self._held = name
            self._called.append(name)
        self._go_as_far_as(name)
        if not self._units[name].is_gathered:
            self._ask_for(name)

    def release(self) -> None:
        if self._held is not None:
            self._units[self._held].release()
        self._held = None

    def finish(self) -> bool:
        """Serve the other ranks until all have finished. Return whether all called alike."""
        self.release()
        self._units[ROOT].release()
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

    def _go_as_far_as(self, wanted: str | None) -> None:
        while self._ahead:
            self._take_next(wanted)
            if wanted is not None and self._units[wanted].is_gathered:
                break
        if self._ahead:
            self._units[self._ahead[0]].start()

    def _take_next(self, wanted: str | None) -> None:
        unit = self._units[self._ahead[0]]
        unit.start()
        unit.wait()
        if self._ahead.popleft() != wanted:
            unit.release()

    def _ask_for(self, wanted: str | None) -> list[list[str]] | None:
        """If no rank wants a block, return the blocks that each has called."""
        answers = self._group.share(self._called if wanted is None else wanted)
        if not (names := {x for x in answers if isinstance(x, str)}):
            return answers
        self._ahead += sorted(names)
        while self._ahead:
            self._take_next(wanted)
        return None
