"""Which positions and which heads each rank holds. Pure arithmetic: no tensors, no groups."""

import functools
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise
from operator import attrgetter
from typing import Any, NamedTuple

from torch import sym_min

Runs = tuple[range, ...]  # positions, in the order in which they are stored
ORDERS = "contiguous", "zigzag", "striped"
_STRIPES, _STRIPE_UNIT = 16, 128  # for each rank; tokens, so that a mask's blocks stay whole
_START, _STOP = attrgetter("start"), attrgetter("stop")


def balanced_order(ring: int, causal: bool, window: int | None) -> str:
    """Only a ring can be unbalanced, and under a window all its shards cost about the same."""
    return "zigzag" if ring > 1 and causal and window is None else "contiguous"


def bounds_of(lengths: Sequence[int], order: str, rank: int, ranks: int) -> list[tuple[int, int]]:
    """A rank's (start, stop) pairs. It has no branch on a length, so lengths may be symbolic."""
    each = {"contiguous": 1, "zigzag": 2, "striped": _STRIPES}[order]
    chunks = [n * ranks + (ranks - 1 - rank if n % 2 else rank) for n in range(each)]
    start_of, offset, bounds = _stripe_start if order == "striped" else _even_start, 0, []
    for length in lengths:
        for chunk in chunks:
            start, stop = (start_of(n, each * ranks, length) for n in (chunk, chunk + 1))
            bounds.append((offset + start, offset + stop))
        offset += length
    return bounds


def _even_start(chunk: int, chunks: int, length: int) -> int:
    return chunk * length // chunks


def _stripe_start(chunk: int, chunks: int, length: int) -> int:
    """The first stripes get one unit more, so that no two ranks differ by more than a unit."""
    units = (length + _STRIPE_UNIT - 1) // _STRIPE_UNIT
    before = chunk * (units // chunks) + sym_min(chunk, units % chunks)
    start: Any = sym_min(before * _STRIPE_UNIT, length)  # a SymInt while compiling
    return start


@functools.lru_cache(maxsize=256)
def runs_by_rank(lengths: tuple[int, ...], order: str, ranks: int) -> tuple[Runs, ...]:
    return tuple(
        joined(range(*bounds) for bounds in bounds_of(lengths, order, rank, ranks))
        for rank in range(ranks)
    )


def joined(runs: Iterable[range]) -> Runs:
    """The same positions in the same order, in as few runs as possible."""
    result: list[range] = []
    for run in filter(None, runs):
        if result and result[-1].stop == run.start:
            run = range(result.pop().start, run.stop)
        result.append(run)
    return tuple(result)


def count(runs: Runs) -> int:
    return sum(map(len, runs))


def end_to_end(sizes: Iterable[int]) -> list[range]:
    return [range(*bounds) for bounds in pairwise(accumulate(sizes, initial=0))]


def in_order(runs_of_ranks: Sequence[Runs]) -> tuple[list[range], list[int]]:
    """All ranks' runs, rising, and the rank that holds each."""
    held = [(run, rank) for rank, runs in enumerate(runs_of_ranks) for run in runs]
    held.sort(key=lambda each: each[0].start)
    return [run for run, _ in held], [rank for _, rank in held]


def overlapping(runs: Sequence[range], start: int, stop: int) -> range:
    """The indices of those rising runs that hold any of these positions."""
    return range(bisect_right(runs, start, key=_STOP), bisect_left(runs, stop, key=_START))


def within(runs: Sequence[range], start: int, stop: int) -> range:
    """The indices of those rising runs that hold no other positions."""
    return range(bisect_left(runs, start, key=_START), bisect_right(runs, stop, key=_STOP))


class Pool(NamedTuple):
    """The tokens of several ranks, brought together on one."""

    counts: list[int]  # from each rank
    runs: Runs  # their global positions, once arranged
    arrange: Runs  # which rows to take from the ranks' tokens, laid end to end
    restore: Runs  # the inverse


def pool(members: Sequence[Runs], sort: bool) -> Pool:
    arrived = [run for runs in members for run in runs]
    order = sorted(range(len(arrived)), key=lambda index: arrived[index].start if sort else index)
    before = end_to_end(map(len, arrived))
    after = dict(zip(order, end_to_end(len(arrived[index]) for index in order), strict=True))
    return Pool(
        [count(runs) for runs in members],
        joined(arrived[index] for index in order),
        joined(before[index] for index in order),
        joined(after[index] for index in range(len(arrived))),
    )


def split_heads(
    heads: int, kv_heads: int, ranks: int, may_copy: bool
) -> tuple[list[range], list[range]]:
    """Each rank's query heads, and the K/V heads that go with them.

    With fewer K/V heads than ranks, `may_copy` sends each one to several ranks, which share its
    query heads. Otherwise some ranks get none.
    """

    def evenly(items: range, parts: int) -> list[range]:
        return [
            items[i * len(items) // parts : (i + 1) * len(items) // parts] for i in range(parts)
        ]

    group = heads // max(kv_heads, 1)
    if kv_heads >= ranks or not (may_copy and kv_heads):
        kv = evenly(range(kv_heads), ranks)
        return [range(own.start * group, own.stop * group) for own in kv], kv
    q, kv = [], []
    for head, sharers in enumerate(evenly(range(ranks), kv_heads)):
        for own in evenly(range(head * group, (head + 1) * group), len(sharers)):
            q.append(own)
            kv.append(range(head, head + bool(own)))
    return q, kv
