"""A rank may hold many runs of tokens, as when each row of a packed batch is sharded on its own."""

import contextlib
from dataclasses import replace
from itertools import accumulate, pairwise, product

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import ringlet
from ringlet.cli.bench.fake_communication import one_rank_of
from ringlet.execution import blocks
from ringlet.execution.inputs import Inputs
from ringlet.execution.lse_merge import Merge
from ringlet.masks import varlen
from ringlet.masks.band import band
from ringlet.parallel import schedule
from ringlet.parallel.placement import runs_by_rank
from tests.standins import standing_in
from tests.support.cases import GPU, Case, combine, offsets
from tests.support.strategies import cases
from tests.support.threads import simulate
from tests.support.watching import watching_attention

STREAMS = st.lists(st.integers(0, 12), min_size=1, max_size=5).map(tuple)
ORDERS = st.sampled_from(["contiguous", "zigzag"])
SIDES = st.none() | st.integers(0, 20)
STRATEGIES = st.sampled_from([(2, 1), (3, 1), (2, 2), (1, 2), (3, 1, "allgather")])
DROPOUT = {"dropout_p": 0.3, "seed": torch.tensor([7])}


def tokens_in(runs):
    return [token for run in runs for token in run]


@settings(max_examples=200)
@given(st.data(), st.integers(1, 5), st.integers(1, 2), SIDES, SIDES, st.booleans())
def test_a_schedule_has_each_visible_pair_once(data, ring, ulysses, left, right, positional):
    lengths = data.draw(STREAMS), data.draw(STREAMS)
    shards = [runs_by_rank(side, data.draw(ORDERS), ring * ulysses) for side in lengths]
    queries, keys = map(sum, lengths)
    visible, hops = band(queries, keys, keys - queries, left, right), [0] * ring

    def sees(query, key):
        ahead = key - (query + keys - queries)
        return (left is None or ahead >= -left) and (right is None or ahead <= right)

    for rank in range(ring):
        made = schedule.make_schedule(visible, *shards, rank, ulysses, positional=positional)
        rows = tokens_in(made.query_pool.runs)
        for hop, step in enumerate(made.steps):
            columns, computed = tokens_in(step.keys), []
            for block, down, across, _ in step.blocks:
                for i, j in product(block.queries, block.keys):
                    assert not positional or (rows[i], columns[j]) == (i + down, j + across)
                    computed += [(rows[i], columns[j])] * (block.lo <= j - i <= block.hi)
            assert sorted(computed) == sorted(x for x in product(rows, columns) if sees(*x))
            if computed:
                hops[rank - hop] = max(hops[rank - hop], hop)
    assert made.hops == hops


@contextlib.contextmanager
def in_streams(cuts):
    """A `Case` then shards each stream between these cuts on its own."""
    whole = ringlet.Sharding

    def sharding(config, length, order):
        ends = sorted([0, length, *(min(cut, length) for cut in cuts)])
        return whole(config, [stop - start for start, stop in pairwise(ends)], order)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ringlet, "Sharding", sharding)
        yield patch


@st.composite
def packed_cases(draw):
    """With cuts between streams that may or may not be the ends of its sequences."""
    case = draw(cases(most_heads=2).filter(lambda case: case.batch == 1 and case.queries > 7))
    ends = st.lists(st.integers(0, case.queries), min_size=2, max_size=6).map(sorted)
    options = dict(case.options)
    if "cu_seqlens_q" not in options and case.keys == case.queries:
        options["cu_seqlens_q"] = offsets(0, *draw(ends))
    own = options.get("cu_seqlens_q", offsets(0)).tolist()
    return replace(case, options=options), draw(st.just(own) | ends)


@settings(max_examples=40)
@given(packed_cases(), STRATEGIES, st.booleans(), st.booleans())
def test_output_and_gradients_equal_the_oracle(drawn, strategy, drops, is_capturing):
    case, cuts = drawn
    case = replace(case, options=case.options | DROPOUT) if drops else case
    with in_streams(cuts) as patch:
        patch.setattr(schedule, "_MOST_BLIND_BLOCKS", 1)
        patch.setattr(varlen, "_FEW_RUNS", 0)
        if is_capturing:
            patch.setattr(blocks, "is_capturing", lambda device: True)
            patch.setattr(blocks, "read_sequences", None)
        case.check(simulate(case.run, *strategy))


@settings(max_examples=20)
@given(st.sampled_from(["flash2", "npu"]), packed_cases(), STRATEGIES)
def test_a_kernel_without_tables_is_right_or_refused(name, drawn, strategy):
    case, cuts = drawn
    lacking = {"dropout_p", "seed", "softcap", "mask", "key_mask"}
    options = {key: value for key, value in case.options.items() if key not in lacking}
    place = {"backend": name, "dtype": torch.float16, "deterministic": False}
    case = replace(case, options=options, value_size=8, **place)
    with standing_in(name), in_streams(cuts) as patch:
        patch.setattr(schedule, "_MOST_BLIND_BLOCKS", 1)
        try:
            actual = combine(simulate(case.run, *strategy))
        except ringlet.UnsupportedError:
            assume(False)
    torch.testing.assert_close(actual, case.expected(), rtol=0.01, atol=0.02)


def two_packings_of_one_shape(options, config):
    views, lengths = [], [8] * 12
    for sequences in (lengths, [3, 41, 0, 1, *[5] * 8]):
        packing = {"cu_seqlens_q": offsets(0, *accumulate(sequences)), "causal": True}
        case = Case(96, size=8, options=options | packing, order="zigzag", dtype=torch.float64)
        with in_streams(list(accumulate(lengths))), watching_attention() as plans:
            views.append((case, case.run(config), id(plans[0])))
    return views


@pytest.mark.parametrize("options", [{}, DROPOUT], ids=["table", "late blocks"])
def test_one_plan_serves_other_offsets_on_real_ranks(ranks, options):
    by_rank = ranks(2).run(two_packings_of_one_shape, options, ringlet.ContextParallelConfig(2))
    assert len({plan for _, _, plan in by_rank[0]}) == 1
    for (case, first, _), (_, second, _) in zip(*by_rank, strict=True):
        case.check([first, second])


@GPU
def test_more_runs_than_hoppers_kernel_takes_as_arguments():
    ends = list(accumulate([37, 90, 64] * 7))
    options = {"cu_seqlens_q": offsets(0, *ends), "causal": True}
    place = {"backend": "hopper", "device": "cuda", "dtype": torch.bfloat16}
    case = Case(ends[-1], options=options, order="zigzag", **place)
    with in_streams(ends):
        case.check(simulate(case.run, 2))


@GPU
@pytest.mark.parametrize("options", [{}, DROPOUT], ids=["table", "dropout"])
@pytest.mark.parametrize("backend", ["triton", "hopper"])
def test_our_kernels_neither_wait_for_the_offsets_nor_bake_them_in(backend, options):
    config, lengths = ringlet.ContextParallelConfig(2), (64,) * 12
    totals = offsets(0, *accumulate(lengths)).cuda()
    options = options and options | {"seed": options["seed"].cuda()}
    x = torch.randn(384, 2, 64, device="cuda", dtype=torch.bfloat16)
    with one_rank_of(config), watching_attention() as plans:
        sharding = ringlet.Sharding(config, lengths, "zigzag")
        common = {"layout": "thd", "causal": True, "backend": backend, "sharding": sharding}
        ringlet.attention(x, x, x, cu_seqlens_q=totals, **common, **options)
    plan, x = plans[0], x[None]
    inputs = Inputs(x, x, x, cu_seqlens_q=totals, cu_seqlens_k=totals, seed=options.get("seed"))

    def own_step():  # Its keys are this rank's, so no transfer is needed.
        merge = Merge(x, x.shape, None)
        blocks.forward(plan, blocks.calls_of(plan, 0, inputs), merge, x, x, x, None)
        return merge.result()[0]

    before = own_step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = own_step()
    totals[1:-1] += 40
    torch.cuda.set_sync_debug_mode("error")
    try:
        after = own_step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    graph.replay()
    assert replayed.equal(after) and not after.equal(before)
