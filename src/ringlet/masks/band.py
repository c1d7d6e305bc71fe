"""The geometry of full, causal and windowed attention. It knows nothing of tensors or ranks."""

from collections.abc import Callable, Iterator
from typing import NamedTuple


class Block(NamedTuple):
    """A rectangle of queries and keys, visible where `lo <= key - query <= hi`.

    full       causal     window
    x x x x    x . . .    x . . .
    x x x x    x x . .    x x . .
    x x x x    x x x .    . x x .
    x x x x    x x x x    . . x x
    """

    queries: range
    keys: range
    lo: int
    hi: int

    @property
    def hides_earlier_keys(self) -> bool:
        return self.lo > self.keys.start - (self.queries.stop - 1)

    @property
    def hides_later_keys(self) -> bool:
        return self.hi < self.keys.stop - 1 - self.queries.start

    @property
    def is_full(self) -> bool:
        return not (self.hides_earlier_keys or self.hides_later_keys)

    @property
    def area(self) -> int:
        """The number of visible pairs."""
        height, width = len(self.queries), len(self.keys)

        def triangle(side: int) -> int:
            return max(side, 0) * (max(side, 0) + 1) // 2

        def up_to(diagonal: int) -> int:
            reach = diagonal + self.queries.start - self.keys.start
            inside = triangle(reach + height) - triangle(reach)
            return inside - triangle(reach + height - width) + triangle(reach - width)

        return up_to(self.hi) - up_to(self.lo - 1)

    def clip(self, queries: range, keys: range) -> "Block | None":
        """The part inside a rectangle, trimmed so that no row, column or diagonal is empty."""
        top, bottom = max(self.queries.start, queries.start), min(self.queries.stop, queries.stop)
        left, right = max(self.keys.start, keys.start), min(self.keys.stop, keys.stop)
        top, bottom = max(top, left - self.hi), min(bottom, right - self.lo)
        left, right = max(left, top + self.lo), min(right, bottom + self.hi)
        if top >= bottom or left >= right:
            return None
        lo, hi = max(self.lo, left - (bottom - 1)), min(self.hi, right - 1 - top)
        return Block(range(top, bottom), range(left, right), lo, hi)

    def moved(self, down: int, across: int) -> "Block":
        """The same pattern, with `down` added to each query's index and `across` to each key's."""
        return Block(
            range(self.queries.start + down, self.queries.stop + down),
            range(self.keys.start + across, self.keys.stop + across),
            self.lo + across - down,
            self.hi + across - down,
        )


def band(
    queries: int, keys: int, diagonal: int, left: int | None, right: int | None
) -> Block | None:
    """Query i sees from `left` keys before key `i + diagonal` to `right` keys after it."""
    lo = -queries if left is None else diagonal - left
    hi = keys if right is None else diagonal + right
    if lo > hi:
        return None
    return Block(range(queries), range(keys), lo, hi).clip(range(queries), range(keys))


def hull(blocks: list[Block]) -> Block:
    """The smallest block that holds all of these."""
    return Block(
        range(min(b.queries.start for b in blocks), max(b.queries.stop for b in blocks)),
        range(min(b.keys.start for b in blocks), max(b.keys.stop for b in blocks)),
        min(b.lo for b in blocks),
        max(b.hi for b in blocks),
    )


def union(blocks: list[Block]) -> Block | None:
    """The one block that equals these disjoint ones, if there is one."""
    whole = hull(blocks)
    return whole if whole.area == sum(b.area for b in blocks) else None


def cut(block: Block, accepts: Callable[[Block], bool]) -> Iterator[Block]:
    """Cut a trimmed block into parts that a kernel accepts. Every kernel accepts a full one."""
    if block.is_full or accepts(block):
        yield block
        return
    queries, keys = block.queries, block.keys
    seen_by_all = queries.start + block.hi - keys.start
    if not block.hides_earlier_keys and seen_by_all:
        parts = [(queries, keys[:seen_by_all]), (queries, keys[seen_by_all:])]
    else:
        below_a_triangle = not block.hides_earlier_keys and len(queries) > len(keys)
        upper = len(keys) if below_a_triangle else len(queries) // 2
        parts = [(queries[:upper], keys), (queries[upper:], keys)]
    for rectangle in parts:
        if part := block.clip(*rectangle):
            yield from cut(part, accepts)
