"""What each choice of degrees costs in one forward: arithmetic on the schedules that would run."""

import functools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise, product
from typing import NamedTuple

from ..masks.band import Block, band
from . import speeds
from .placement import (
    Runs,
    balanced_order,
    bounds_of,
    count,
    in_order,
    overlapping,
    runs_by_rank,
    split_heads,
)
from .schedule import hops_of
from .speeds import Topology


@dataclass(frozen=True, kw_only=True)
class Work:
    """A model's self-attention, and for a whole step, how much else there is."""

    heads: int
    kv_heads: int
    head_size: int
    tokens: int
    batch: int = 1
    causal: bool = False
    window: int | None = None  # the keys that a query sees before its own
    element_size: int = 2
    layers: int = 1
    parameters: float = 0  # that each token meets

    def __post_init__(self) -> None:
        for name in ("heads", "kv_heads", "head_size", "tokens", "batch", "layers"):
            value = getattr(self, name)
            if not isinstance(value, int) or value < 1:
                raise ValueError(f"{name} is {value!r}. Pass an int of 1 or more.")
        if self.heads % self.kv_heads:
            raise ValueError(f"kv_heads is {self.kv_heads}. Pass a divisor of {self.heads} heads.")
        if self.window is not None and not (isinstance(self.window, int) and self.window >= 0):
            raise ValueError(f"window is {self.window!r}. Pass a number of earlier keys, or None.")


class Choice(NamedTuple):
    ring: int
    ulysses: int
    rotate_method: str = "ring"


class Cost(NamedTuple):
    """Each is the largest of any rank."""

    operations: float  # of one layer's attention
    sent: int  # bytes to other ranks, in one layer
    memory: int  # bytes that attention holds beyond q, k and v
    seconds: float  # projected, for all layers


class _Step(NamedTuple):
    pairs: int  # of a query and a key that it sees
    passed_on: int  # tokens of K and V


class _Rank(NamedTuple):
    """All that a rank's cost depends on. Most ranks are like many others."""

    steps: tuple[tuple[_Step, int], ...]  # and how many there are of each
    pooled: int  # the tokens of its Ulysses group
    own: int
    heads: int
    kv_heads: int


def choices(ranks: int) -> list[Choice]:
    rings = [ring for ring in range(1, ranks + 1) if ranks % ring == 0]
    gathering = [Choice(ring, ranks // ring, "allgather") for ring in rings[1:]]
    return [Choice(ring, ranks // ring) for ring in rings] + gathering


def cheapest(work: Work, ranks: int, topology: Topology) -> Choice:
    """Not allgather, whose memory grows with the whole length: that is the user's to choose."""
    rings = [choice for choice in choices(ranks) if choice.rotate_method == "ring"]
    return min(rings, key=lambda choice: cost_of(work, choice, topology).seconds)


@functools.lru_cache(maxsize=256)
def cost_of(work: Work, choice: Choice, topology: Topology) -> Cost:
    return Cost._make(map(max, zip(*set(costs_by_rank(work, choice, topology)), strict=True)))


def costs_by_rank(work: Work, choice: Choice, topology: Topology) -> list[Cost]:
    ring, ulysses, method = choice
    if ring * ulysses <= topology.node_size:
        topology = topology._replace(between_nodes=topology.inside_node)
    order = balanced_order(ring, work.causal, work.window)
    own = _counts(work.tokens, order, ring * ulysses)
    pools = runs_by_rank((work.tokens,), order, ring)  # A group's shards join into these.
    heads, kv_heads = (
        list(map(len, side)) for side in split_heads(work.heads, work.kv_heads, ulysses, True)
    )
    visible = band(work.tokens, work.tokens, 0, work.window, 0 if work.causal else None)
    assert visible
    longest, all_heads = max(map(count, pools)), sum(heads) + 2 * sum(kv_heads)
    steps: Iterator[Counter[_Step]] = _ring_steps(visible, order, pools)
    if method == "allgather":
        pairs = (_pairs(visible, runs, (visible.keys,)) for runs in pools)
        steps = (Counter([_Step(n, (ring - 1) * longest)]) for n in pairs)

    cost = functools.cache(functools.partial(_cost, work, choice, topology, longest, all_heads))
    costs: list[Cost] = []
    for runs, counted in zip(pools, steps, strict=True):
        places = list(zip(own[len(costs) : len(costs) + ulysses], heads, kv_heads, strict=True))
        common = tuple(sorted(counted.items())), count(runs)
        by_place = {place: cost(_Rank(*common, *place)) for place in set(places)}
        costs += map(by_place.__getitem__, places)
    return costs


@functools.lru_cache(maxsize=8)
def _counts(tokens: int, order: str, ranks: int) -> list[int]:
    return list(map(count, runs_by_rank((tokens,), order, ranks)))


def _pairs(visible: Block, queries: Runs, keys: Runs) -> int:
    return sum(block.area for both in product(queries, keys) if (block := visible.clip(*both)))


def _ring_steps(visible: Block, order: str, pools: Sequence[Runs]) -> Iterator[Counter[_Step]]:
    """Each ring rank's steps, counted by kind, without visiting all ring x ring of them.

    A few owners hold keys on the edges of a rank's band. Between two of those, owners differ only
    in the sizes of their runs and in whether their keys travel on, so one stands for all its like.
    A set of owners is an int, with a bit for each.
    """
    ring, (runs, owner_of) = len(pools), in_order(pools)
    by_sizes: dict[tuple[int, ...], int] = defaultdict(int)
    ends_here, travelling = [0] * ring, 0
    for owner, hops in enumerate(hops_of(visible, pools, pools)):
        bounds = bounds_of([len(visible.keys)], order, owner, ring)
        by_sizes[tuple(stop - start for start, stop in bounds)] |= 1 << owner
        ends_here[(owner + hops) % ring] |= 1 << owner
        travelling |= (owner + hops >= ring) << owner
    edges = [visible.lo] * visible.hides_earlier_keys + [visible.hi] * visible.hides_later_keys
    for rank, queries in enumerate(pools):
        travelling = (travelling | 1 << rank) & ~ends_here[rank]
        cuts = {0, ring}
        for rows, edge in product(queries, edges):
            for index in overlapping(runs, rows.start + edge, rows.stop + edge):
                cuts |= {owner_of[index], owner_of[index] + 1}
        steps: Counter[_Step] = Counter()
        for (first, stop), (sizes, alike) in product(pairwise(sorted(cuts)), by_sizes.items()):
            if owners := alike & (1 << stop) - (1 << first):
                pairs = _pairs(visible, queries, pools[owners.bit_length() - 1])
                steps[_Step(pairs, sum(sizes))] += (owners & travelling).bit_count()
                steps[_Step(pairs, 0)] += (owners & ~travelling).bit_count()
        yield +steps


def _cost(
    work: Work, choice: Choice, topology: Topology, longest: int, all_heads: int, rank: _Rank
) -> Cost:
    """`longest` is the largest block of keys. `all_heads` counts q's, k's and v's, with copies."""
    (ring, ulysses, method), (steps, pooled, own, heads, kv_heads) = choice, rank
    per_head = work.batch * work.head_size * work.element_size  # bytes for each token
    out, kv, qkv = heads * per_head, 2 * kv_heads * per_head, all_heads * per_head
    exchanged = own * (qkv - out - kv) + (pooled - own) * out
    rotated = sum(times * step.passed_on for step, times in steps) * kv

    if method == "allgather":
        held = (ring + 1) * longest * kv
    else:
        alive = 1 if (ring, ulysses) == (2, 1) else 2  # Its own block is k and v themselves.
        held = alive * longest * kv + pooled * out * 4 // work.element_size if ring > 1 else 0
    memory = pooled * out + held + (ulysses > 1) * (own * qkv + pooled * (out + kv))

    per_pair = 4 * work.batch * heads * work.head_size
    operations = per_pair * sum(times * step.pairs for step, times in steps)
    if method == "allgather":
        compute = operations / speeds.ATTENTION_FLOPS
        compute = compute + rotated / topology.between_nodes + speeds.TRANSFER_SECONDS
    else:
        compute = (ring - 1) * speeds.KERNEL_SECONDS
        for (pairs, passed_on), times in steps:
            step, passing = per_pair * pairs / speeds.ATTENTION_FLOPS, 0.0
            if ring > 1 and pairs:
                step += speeds.ring_step_overhead(step, work.batch * heads * pooled, work.head_size)
            if size := passed_on * kv:
                step, passing = speeds.beside_transfer(step, size, topology.between_nodes)
            compute += times * max(step, passing and passing + speeds.TRANSFER_SECONDS)
    seconds = compute + speeds.KERNEL_SECONDS
    if ulysses > 1:
        demand, groups = (compute, exchanged, topology.among(ulysses)), 1
        if ring == 1 and work.kv_heads % ulysses == 0:
            groups = speeds.best_groups(*demand, kv_heads)
        seconds = speeds.ulysses_seconds(*demand, groups)
    seconds += speeds.LAYER_SECONDS if work.parameters else 0
    dense = 2 * work.parameters * work.batch * own / speeds.DENSE_FLOPS
    return Cost(operations, exchanged + rotated, memory, work.layers * seconds + dense)
