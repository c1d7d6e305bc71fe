"""What each choice of degrees costs in one forward: arithmetic on the schedules that would run."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

from ..masks.band import band
from . import speeds
from .placement import balanced_order, count, runs_by_rank, split_heads
from .schedule import Schedule, make_schedule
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
    return Cost._make(map(max, zip(*costs_by_rank(work, choice, topology), strict=True)))


def costs_by_rank(work: Work, choice: Choice, topology: Topology) -> list[Cost]:
    ranks = choice.ring * choice.ulysses
    order = balanced_order(choice.ring, work.causal, work.window)
    runs = runs_by_rank((work.tokens,), order, ranks)
    visible = band(work.tokens, work.tokens, 0, work.window, 0 if work.causal else None)
    gathers = choice.rotate_method == "allgather"
    if ranks <= topology.node_size:
        topology = topology._replace(between_nodes=topology.inside_node)
    costs = []
    for ring_rank in range(choice.ring):
        schedule = make_schedule(visible, runs, runs, ring_rank, choice.ulysses, allgather=gathers)
        pairs = [sum(each.block.area for each in step.blocks) for step in schedule.steps]
        places = range(choice.ulysses)
        costs += [
            _cost(work, choice, topology, schedule, pairs, ring_rank, place) for place in places
        ]
    return costs


def _cost(
    work: Work,
    choice: Choice,
    topology: Topology,
    schedule: Schedule,
    pairs: list[int],
    rank: int,
    place: int,
) -> Cost:
    """Of the rank at `rank` in its ring, and at `place` in its Ulysses group."""
    ring, ulysses, method = choice
    heads, kv_heads = (
        list(map(len, side)) for side in split_heads(work.heads, work.kv_heads, ulysses, True)
    )
    per_head = work.batch * work.head_size * work.element_size  # bytes for each token
    own, pooled = schedule.query_pool.counts[place], count(schedule.query_pool.runs)
    qkv = [(q + 2 * kv) * per_head for q, kv in zip(heads, kv_heads, strict=True)]
    out, kv = heads[place] * per_head, 2 * kv_heads[place] * per_head
    exchanged = own * (sum(qkv) - qkv[place]) + (pooled - own) * out

    blocks = schedule.all_keys.counts
    if method == "allgather":
        rotated, held = [(ring - 1) * max(blocks) * kv], (ring + 1) * max(blocks) * kv
    else:
        owners = [(rank - hop) % ring for hop in range(ring)]
        rotated = [blocks[x] * kv * (schedule.hops[x] > hop) for hop, x in enumerate(owners)]
        alive = 1 if (ring, ulysses) == (2, 1) else 2  # Its own block is k and v themselves.
        held = alive * max(blocks) * kv + pooled * out * 4 // work.element_size if ring > 1 else 0
    memory = pooled * out + held + (ulysses > 1) * (own * sum(qkv) + pooled * qkv[place])

    operations = [4 * work.batch * heads[place] * work.head_size * n for n in pairs]
    computing = [n / speeds.ATTENTION_FLOPS for n in operations]
    if method == "allgather":
        compute = computing[0] + rotated[0] / topology.between_nodes + speeds.TRANSFER_SECONDS
    else:
        compute = (ring - 1) * speeds.KERNEL_SECONDS
        for step, size in zip(computing, rotated, strict=True):
            step, passing = (
                speeds.beside_transfer(step, size, topology.between_nodes) if size else (step, 0)
            )
            compute += max(step, passing and passing + speeds.TRANSFER_SECONDS)
    seconds = compute + speeds.KERNEL_SECONDS
    if ulysses > 1:
        demand, groups = (compute, exchanged, topology.among(ulysses)), 1
        if ring == 1 and work.kv_heads % ulysses == 0:
            groups = speeds.best_groups(*demand, kv_heads[place])
        seconds = speeds.ulysses_seconds(*demand, groups)
    seconds += speeds.LAYER_SECONDS if work.parameters else 0
    dense = 2 * work.parameters * work.batch * own / speeds.DENSE_FLOPS
    return Cost(sum(operations), exchanged + sum(rotated), memory, work.layers * seconds + dense)
