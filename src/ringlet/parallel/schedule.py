"""From a mask and a sharding to the blocks that one rank computes, and the data that moves."""

import functools
from bisect import bisect_left, insort
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..masks.band import Block, cut, hull, union
from .placement import Pool, Runs, count, end_to_end, in_order, overlapping, pool, within

KeysOf = Callable[[range], range]  # from some queries, to positions that hold all the keys they see

# Up to so many pairs of runs, a launch for each costs less than a wait for the device.
_MOST_BLIND_BLOCKS = 64


class LocalBlock(NamedTuple):
    """One kernel call: a block in the indices of the tensors at hand."""

    block: Block
    query_shift: int  # from those indices to global positions, if the schedule is `positional`
    key_shift: int
    is_table: bool = False  # it only encloses what is visible: see Note [Block table]


class Step(NamedTuple):
    """The work on one block of K and V."""

    keys: Runs
    blocks: list[LocalBlock]
    list_blocks: Callable[[KeysOf | None], list[LocalBlock]] | None = None  # Note [Late blocks]


class Schedule(NamedTuple):
    """One rank's part. At step s of a ring, it holds the keys of the rank s places before it."""

    query_pool: Pool  # of this rank's Ulysses group
    key_pool: Pool
    all_keys: Pool  # of the whole ring, from the ranks' key pools
    steps: list[Step]
    hops: list[int]  # how far each ring rank's keys travel: to the last rank that sees any


def make_schedule(
    visible: Block | None,
    queries: Sequence[Runs],
    keys: Sequence[Runs],
    ring_rank: int,
    ulysses_degree: int,
    *,
    allgather: bool = False,
    ordered: bool = False,
    positional: bool = False,
    tables: bool = False,
    may_read_offsets: bool = False,
    accepts: Callable[[Block], bool] = lambda block: True,
) -> Schedule:
    """`queries` and `keys` give every rank's positions.

    `ordered` keeps tokens in the order of their positions. `positional` means that the kernel reads
    those, so no block may span two runs. With `tables`, a step's blocks become one call.

    Note [Late blocks]
    If each packed sequence is sharded on its own, a step has a run or two for each sequence, and
    almost no pair of runs sees anything. Only the offsets say which do, and they may change from
    call to call. With `may_read_offsets` and no `tables`, such a step is planned as a table all the
    same, and each call replaces that with the blocks that its offsets leave.
    """
    # Plain attention doesn't care about the order of its tokens, which saves a copy.
    sort = ordered or positional or not (visible is None or _hides_nothing(visible, queries, keys))
    groups = range(0, len(queries), ulysses_degree)
    query_pools = [pool(queries[first : first + ulysses_degree], sort) for first in groups]
    key_pools = [pool(keys[first : first + ulysses_degree], sort) for first in groups]
    all_keys = pool([own.runs for own in key_pools], sort)
    ring, own = len(groups), query_pools[ring_rank]

    def step_on(runs: Runs) -> Step:
        if visible is None or not (own.runs and runs):
            return Step(runs, [])
        if not sort:
            rows, columns = range(count(own.runs)), range(count(runs))
            whole = Block(rows, columns, 1 - len(rows), len(columns) - 1)
            return Step(runs, [LocalBlock(whole, 0, 0)])
        blocks = functools.partial(_local_blocks, visible, own.runs, runs, positional, accepts)
        if tables:
            return Step(runs, _as_table(blocks(True, None)))
        if may_read_offsets and len(own.runs) * len(runs) > _MOST_BLIND_BLOCKS:
            return Step(runs, _as_table(blocks(True, None)), functools.partial(blocks, False))
        return Step(runs, blocks(not positional, None))

    if allgather or ring == 1:
        steps, hops = [step_on(all_keys.runs)], [0] * ring
    else:
        steps = [step_on(key_pools[(ring_rank - step) % ring].runs) for step in range(ring)]
        hops = hops_of(visible, [x.runs for x in query_pools], [x.runs for x in key_pools])
    return Schedule(own, key_pools[ring_rank], all_keys, steps, hops)


def hops_of(visible: Block | None, queries: Sequence[Runs], keys: Sequence[Runs]) -> list[int]:
    """`Schedule.hops`, from each ring rank's positions, in one sweep down the band."""
    rows, rank_of = in_order(queries)
    hops, in_view = [0] * len(keys), range(0)
    viewers: list[int] = []  # the rank of each run in view, sorted
    for columns, owner in zip(*in_order(keys), strict=True):
        if not (seen := visible and visible.clip(visible.queries, columns)):
            continue
        before, in_view = in_view, overlapping(rows, seen.queries.start, seen.queries.stop)
        for index in range(before.stop, in_view.stop):
            insort(viewers, rank_of[index])
        for index in range(before.start, in_view.start):
            del viewers[bisect_left(viewers, rank_of[index])]
        farthest = viewers[bisect_left(viewers, owner) - 1]  # the nearest, going backwards
        hops[owner] = max(hops[owner], (farthest - owner) % len(keys))
    return hops


def _hides_nothing(visible: Block, queries: Sequence[Runs], keys: Sequence[Runs]) -> bool:
    """A full block may still leave tokens out, as one query's window does."""
    return (
        visible.is_full
        and len(visible.queries) == sum(map(count, queries))
        and len(visible.keys) == sum(map(count, keys))
    )


def _local_blocks(
    visible: Block,
    queries: Runs,
    keys: Runs,
    positional: bool,
    accepts: Callable[[Block], bool],
    may_span_runs: bool,
    keys_of: KeysOf | None,
) -> list[LocalBlock]:
    """The runs must rise. A run of queries meets only the runs of keys that it sees."""
    stored, blocks, top = end_to_end(map(len, keys)), [], 0
    for rows in queries:
        query_shift, top = rows.start - top, top + len(rows)
        if not (seen := visible.clip(rows, keys_of(rows) if keys_of else visible.keys)):
            continue
        near: Sequence[int] = overlapping(keys, seen.keys.start, seen.keys.stop)
        if may_span_runs and len(near) > 1:
            # The runs between the band's edges lie side by side in memory, as one rectangle.
            full = within(keys, seen.queries[-1] + seen.lo, seen.queries[0] + seen.hi + 1)
            if len(full) > 1:
                own = range(seen.queries.start - query_shift, seen.queries.stop - query_shift)
                across = range(stored[full[0]].start, stored[full[-1]].stop)
                block = Block(own, across, across[0] - own[-1], across[-1] - own[0])
                blocks.append(LocalBlock(block, 0, 0, is_table=positional))
                near = [*range(near[0], full.start), *range(full.stop, near[-1] + 1)]
        for index in near:
            if part := seen.clip(rows, keys[index]):
                key_shift = keys[index].start - stored[index].start
                moved = part.moved(-query_shift, -key_shift)
                blocks.append(LocalBlock(moved, query_shift, key_shift))
    # Runs that lie apart in the sequence often form one rectangle or triangle in memory.
    if blocks and not positional and (whole := union([each.block for each in blocks])):
        blocks = [LocalBlock(whole, 0, 0)]
    return [each._replace(block=part) for each in blocks for part in cut(each.block, accepts)]


def _as_table(blocks: list[LocalBlock]) -> list[LocalBlock]:
    if len(blocks) < 2:
        return blocks
    return [LocalBlock(hull([each.block for each in blocks]), 0, 0, is_table=True)]
