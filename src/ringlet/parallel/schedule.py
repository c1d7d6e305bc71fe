"""From a mask and a sharding to the blocks that one rank computes, and the data that moves."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..masks.band import Block, cut, hull, union
from .placement import Pool, Runs, end_to_end, pool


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
    accepts: Callable[[Block], bool] = lambda block: True,
) -> Schedule:
    """`queries` and `keys` give every rank's positions.

    `ordered` keeps tokens in the order of their positions. `positional` means that the kernel reads
    those, so no block may span two runs. With `tables`, a step's blocks become one call.
    """
    # Plain attention doesn't care about the order of its tokens, which saves a copy.
    sort = ordered or positional or (visible is not None and not visible.is_full)
    groups = range(0, len(queries), ulysses_degree)
    query_pools = [pool(queries[first : first + ulysses_degree], sort) for first in groups]
    key_pools = [pool(keys[first : first + ulysses_degree], sort) for first in groups]
    all_keys = pool([own.runs for own in key_pools], sort)
    ring = len(groups)

    def sees(rank: int, owner: int) -> bool:
        return visible is not None and any(
            visible.clip(rows, columns)
            for rows in query_pools[rank % ring].runs
            for columns in key_pools[owner].runs
        )

    if allgather:
        held, hops = [all_keys.runs], [0] * ring
    else:
        held = [key_pools[(ring_rank - step) % ring].runs for step in range(ring)]
        hops = [
            next((hop for hop in range(ring - 1, 0, -1) if sees(owner + hop, owner)), 0)
            for owner in range(ring)
        ]
    own = query_pools[ring_rank]
    steps = [
        Step(runs, _local_blocks(visible, own.runs, runs, positional, accepts)) for runs in held
    ]
    if tables:
        steps = [step._replace(blocks=_as_table(step.blocks)) for step in steps]
    return Schedule(own, key_pools[ring_rank], all_keys, steps, hops)


def _local_blocks(
    visible: Block | None,
    queries: Runs,
    keys: Runs,
    positional: bool,
    accepts: Callable[[Block], bool],
) -> list[LocalBlock]:
    def with_shifts(runs: Runs) -> list[tuple[range, int]]:
        stored = end_to_end(map(len, runs))
        return [(run, run.start - place.start) for run, place in zip(runs, stored, strict=True)]

    blocks = [
        LocalBlock(block.moved(-query_shift, -key_shift), query_shift, key_shift)
        for rows, query_shift in with_shifts(queries)
        for columns, key_shift in with_shifts(keys)
        if visible and (block := visible.clip(rows, columns))
    ]
    # Runs that lie apart in the sequence often form one rectangle or triangle in memory.
    if blocks and not positional and (whole := union([each.block for each in blocks])):
        blocks = [LocalBlock(whole, 0, 0)]
    return [each._replace(block=part) for each in blocks for part in cut(each.block, accepts)]


def _as_table(blocks: list[LocalBlock]) -> list[LocalBlock]:
    if len(blocks) < 2:
        return blocks
    return [LocalBlock(hull([each.block for each in blocks]), 0, 0, is_table=True)]
