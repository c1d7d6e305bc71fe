"""The planner."""

from collections import Counter
from unittest import mock

import pytest
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st

import ringlet
from ringlet import ContextParallelConfig as Config
from ringlet.masks.band import band
from ringlet.parallel.cost import Choice, Work, _ring_steps, cheapest, choices, costs_by_rank
from ringlet.parallel.placement import balanced_order, count, runs_by_rank
from ringlet.parallel.schedule import make_schedule
from ringlet.parallel.speeds import Topology
from ringlet.parallel.topology import measure_topology
from tests.support.cases import noise

SMALL = {"head_size": 8, "tokens": 43, "batch": 2, "element_size": 4}
WORKS = [
    Work(heads=4, kv_heads=4, **SMALL),
    Work(heads=6, kv_heads=3, causal=True, **SMALL),
    Work(heads=6, kv_heads=1, causal=True, window=5, **SMALL),
]


def bytes_sent(work, choice):
    """To other ranks, counted where they enter `torch.distributed`."""
    zigzag = work.causal and choice.ring > 1 and work.window is None
    sharding = ringlet.Sharding(Config(*choice), work.tokens, "zigzag" if zigzag else "contiguous")
    q, k = (sharding.split(noise(2, 43, heads, 8), 1) for heads in (work.heads, work.kv_heads))
    options = {"causal": work.causal, "window": (work.window, None), "sharding": sharding}
    ringlet.attention(q, k, k, **options)  # The first call also connects the ring.
    transfers, start = [], dist.batch_isend_irecv

    def noting(operations):
        transfers.extend(operations)
        return start(operations)

    with (
        mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as exchange,
        mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as gather,
        mock.patch.object(dist, "batch_isend_irecv", side_effect=noting),
    ):
        ringlet.attention(q, k, k, **options)
    own = sharding._mesh.ulysses.rank
    total = sum(4 * (sum(args[3]) - args[3][own]) for args, _ in exchange.call_args_list)
    total += sum((len(args[0]) - 1) * args[1].nbytes for args, _ in gather.call_args_list)
    return total + sum(x.tensor.nbytes for x in transfers if x.op is dist.isend)


@pytest.mark.parametrize("choice", choices(4), ids=str)
@pytest.mark.parametrize("work", WORKS)
def test_its_bytes_are_those_that_real_ranks_send(ranks, work, choice):
    projected = [cost.sent for cost in costs_by_rank(work, choice, Topology())]
    assert ranks(4).run(bytes_sent, work, choice) == projected


@settings(max_examples=200)
@given(st.integers(1, 300), st.integers(1, 12), st.booleans(), st.none() | st.integers(0, 200))
def test_it_counts_the_steps_of_each_ranks_schedule(tokens, ring, causal, window):
    visible = band(tokens, tokens, 0, window, 0 if causal else None)
    order = balanced_order(ring, causal, window)
    runs, expected = runs_by_rank((tokens,), order, ring), []
    for rank in range(ring):
        schedule = make_schedule(visible, runs, runs, rank, 1)
        pairs = [sum(each.block.area for each in step.blocks) for step in schedule.steps]
        sent = [count(runs[rank - hop]) * (schedule.hops[rank - hop] > hop) for hop in range(ring)]
        expected.append(Counter(zip(pairs, sent, strict=True)))
    assert list(_ring_steps(visible, order, runs)) == expected


@pytest.mark.parametrize(
    ("heads", "tokens", "gpus", "expected"),
    [
        (24, 4608, 8, Choice(1, 8)),  # short shards can't hide a ring's transfers
        (3, 131072, 8, Choice(8, 1)),  # too few heads
        (24, 16896, 16, Choice(2, 8)),  # Ulysses inside each node
    ],
)
def test_its_choice(heads, tokens, gpus, expected):
    work = Work(heads=heads, kv_heads=heads, head_size=128, tokens=tokens)
    assert cheapest(work, gpus, Topology()) == expected


def choose():
    return Config.auto(heads=1, tokens=10**7), Config.auto(), measure_topology()


def test_auto_measures_the_links_and_every_rank_chooses_the_same(ranks):
    first, *others = ranks(4).run(choose)
    assert others == [first] * 3
    assert first[0] == Config(4, 1) and first[1].ring_degree * first[1].ulysses_degree == 4
    assert first[2].node_size == 4 and 0 < first[2].inside_node < Topology().inside_node


def test_auto_alone_and_on_bad_input():
    assert Config.auto(heads=24) == Config()
    with pytest.raises(ValueError, match=r"kv_heads is 5\. Pass a divisor of 24"):
        Config.auto(heads=24, kv_heads=5)
