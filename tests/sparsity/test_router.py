"""`sparsity` on one device: which blocks it computes, and what stands for the others."""

import logging

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import ringlet
from ringlet.common.logs import inform_once
from ringlet.kernels import summaries
from ringlet.masks import router
from tests.support import oracle, routing
from tests.support.cases import GPU, noise, offsets, on
from tests.support.interpreter import checking_addresses
from tests.support.routing import SparseCase

_PADDED = torch.stack([torch.arange(1100) >= 300, noise(1100) > -0.5])
_PACKED = {"cu_seqlens_q": offsets(0, 0, 128, 1300, 2000), "causal": True}
# Each case, and how many blocks each of its rows computes in full.
CASES = {
    "full": ({"queries": 1100}, 3),
    "gqa": ({"heads": 4, "kv_heads": 2, "value_size": 24, "batch": 2}, 2),
    "cross": ({"queries": 130, "keys": 1281}, 4),
    "causal": ({"queries": 1500, "sparsity": 0.4, "options": {"causal": True}}, 5),
    "prefill": ({"queries": 300, "keys": 2000, "options": {"causal": True}}, 5),
    "more_queries": ({"queries": 1300, "keys": 900, "options": {"causal": True}}, 2),
    "window": ({"queries": 1500, "sparsity": 0.4, "options": {"window": (600, 300)}}, 5),
    "last_window": ({"queries": 1, "keys": 1500, "options": {"window": (900, 0)}}, 3),
    "key_mask": ({"queries": 1100, "batch": 2, "options": {"key_mask": _PADDED}}, 3),
    "left_padding": (
        {"queries": 1100, "batch": 2, "options": {"key_mask": _PADDED, "causal": True}},
        2,
    ),
    "text": ({"queries": 1100, "options": {"exact_tokens": (1000, 1100)}}, 3),
    "scores": ({"options": {"softcap": 2.0, "sinks": noise(2), "scale": -0.4}}, 2),
    "packed": ({"queries": 2050, "sparsity": 0.3, "options": _PACKED}, [1] + [5] * 10 + [3] * 6),
}


def expected(case, budget, tensors=None):
    qkv = [x.double() for x in tensors or case.tensors()]
    of_row = budget.__getitem__ if isinstance(budget, list) else lambda row: budget
    *results, share = routing.attention(*qkv, of_row, **case.options)
    assert share > 0.15
    return results


@pytest.mark.parametrize("place", [on("reference"), on("hopper"), on("hopper", torch.float16)])
@pytest.mark.parametrize("name", CASES)
def test_the_best_blocks_are_exact_and_the_others_are_their_means(place, name):
    fields, budget = CASES[name]
    case = SparseCase(**fields, **place)
    case.check(case.run(), expected(case, budget))


@pytest.mark.parametrize("place", [on("reference", torch.float64), on("triton", torch.float16)])
def test_with_the_triton_kernels_too(place, monkeypatch):
    if place["backend"] == "triton" and place["device"] == "cpu":
        monkeypatch.setattr(summaries, "runs_triton", lambda device: True)
        monkeypatch.setattr(summaries, "_kernels", summaries._kernels.__wrapped__)
    options = {"key_mask": _PADDED[:, 400:850], "softcap": 3.0}
    case = SparseCase(140, 450, 2, kv_heads=1, size=24, value_size=8, options=options, **place)
    case.check(case.run(), expected(case, 2))


@pytest.mark.skipif(torch.cuda.is_available(), reason="Hopper's cases above run those kernels")
@pytest.mark.parametrize("name", ["causal", "packed"])
def test_with_the_blocks_chosen_in_tritons_interpreter(name, monkeypatch):
    choosing = pytest.importorskip("ringlet.kernels.summaries.choosing")
    with_kernels = choosing.summarize_and_choose
    monkeypatch.setattr("ringlet.execution.routing.summarize_and_choose", with_kernels)
    case = SparseCase(**CASES[name][0], heads=1)
    case.check(case.run(), expected(case, CASES[name][1]))


@pytest.mark.parametrize("first", [0, 100])
@pytest.mark.parametrize("place", [on("triton", torch.float16), on("hopper")])
def test_the_triton_kernels_equal_plain_torch(place, first, monkeypatch):
    """A run that starts inside a block, strided tensors, and more summaries than one tile."""
    from ringlet.kernels.summaries import triton_kernels

    monkeypatch.setattr(summaries, "_kernels", lambda device: None)
    device, dtype = place["device"], place["dtype"]
    q = noise(2, 2, 150, 24).to(device, dtype).transpose(1, 2)
    shown = noise(2, 150).to(device) > 0
    q_with_nan = q.where(shown[..., None, None], torch.nan)
    sums = summaries.block_sums(q_with_nan, first, shown, squares=first == 0)
    means = [noise(2, 70, 1, n, seed=n).to(device, dtype) for n in (24, 40)]
    given = router.Summaries(*means, noise(2, 70).to(device))
    table = noise(2, 2, 2, 70).to(device) > 0
    table[0, 1, 1] = False
    results = [[noise(2, 150, 2, 40).to(device), noise(2, 2, 150).to(device) + 3] for _ in "ab"]
    for out, lse in results:
        out[:, 140], lse[:, :, 140] = 0, -torch.inf
    summaries.merge_summaries(q, first, given, table, 0.3, None, *results[0])
    with checking_addresses():
        found = triton_kernels.block_sums(q_with_nan, first, shown, torch.empty_like(sums))
        triton_kernels.merge_summaries(q, first, given, table, 0.3, None, *results[1])
    assert found[..., :24].equal(sums[..., :24])
    torch.testing.assert_close(found, sums, rtol=1e-14, atol=0)  # Squares have twice the digits.
    assert oracle.relative_error(results[1][0], results[0][0]) < torch.finfo(dtype).eps
    torch.testing.assert_close(results[1][1], results[0][1])


@pytest.mark.parametrize("place", [on("triton", torch.float16)])
@settings(max_examples=150 if torch.cuda.is_available() else 30)
@given(data=st.data())
def test_the_triton_kernels_choose_as_plain_torch_does(place, data):
    """Sums are few-valued, so that scores tie. A rank has some rows, and scores few at a time."""
    choosing = pytest.importorskip("ringlet.kernels.summaries.choosing")
    device, draw = place["device"], data.draw
    most = 300_000 if device == "cuda" else 2000
    queries, keys = draw(st.integers(1, 2000)), draw(st.integers(1, 2000) | st.integers(1, most))
    (batch, kv_heads, group), packing = draw(st.permutations([1, 1, 2])), None
    if draw(st.booleans()):
        cuts = draw(st.integers(1, 4))
        ends = [
            [n] if cuts == 1 else sorted(draw(st.tuples(*[st.integers(0, n)] * cuts)))
            for n in (queries, keys)
        ]
        sides = st.sampled_from([(None, 0), (None, None), (600, 0), (300, 500), (400, None)])
        packing = router.Packing(*[offsets(0, *x).to(device) for x in ends], *draw(sides))
    exact = draw(st.sampled_from([(), (0, 77), (200, 400)]))
    rule = router.Rule(draw(st.sampled_from([0.3, 0.5, 0.8])), exact, queries, keys, packing)
    height, width = (len(router.blocks_of(range(n))) for n in (queries, keys))
    shapes = (height, kv_heads * group, 6), (width, kv_heads, 6), (width, kv_heads, 5)
    sums = [noise(batch, *x, seed=n).round().double() * 128 for n, x in enumerate(shapes)]
    sums[0][..., 3:].abs_()
    if draw(st.booleans()):
        sums[1][:, width // 2 :] = sums[1][:, :1]
    if spoiled := draw(st.sampled_from([None, None, torch.nan, torch.inf])):
        draw(st.sampled_from(sums))[0, -1, 0, 0] = spoiled
    shown = draw(st.sampled_from([None, noise(batch, keys) > 0, torch.arange(keys)[None] > 300]))
    rows = [range(top, min(top + 2, height)) for top in {0, draw(st.integers(0, height - 1))}]
    given = [x.to(device) for x in sums], None if shown is None else shown.to(device)
    given = *given, -0.25, torch.float16, rule, rows
    with pytest.MonkeyPatch.context() as patch, checking_addresses():
        patch.setattr(summaries, "_kernels", lambda device: None)
        patch.setattr(router, "_MOST_SCORES", draw(st.sampled_from([1, 2**24])))
        found, plain = choosing.summarize_and_choose(*given), summaries.summarize_and_choose(*given)
    torch.testing.assert_close(found[0], plain[0])
    assert all(map(torch.equal, found[1], plain[1]))


@settings(max_examples=25)
@given(st.data())
def test_where_a_summary_loses_nothing_the_result_is_dense_attention(data):
    queries, keys = (data.draw(st.integers(1, 900)) for _ in "qk")
    options = {"causal": data.draw(st.booleans())}
    if data.draw(st.booleans()):
        options["window"] = data.draw(st.tuples(*[st.none() | st.integers(0, 600)] * 2))
    if data.draw(st.booleans()):
        options["key_mask"] = noise(1, keys) > data.draw(st.sampled_from([0, 2.5]))
    if data.draw(st.booleans()):
        for name, tokens in [("cu_seqlens_q", queries), ("cu_seqlens_k", keys)]:
            ends = data.draw(st.lists(st.integers(0, tokens), min_size=2, max_size=2))
            options[name] = offsets(0, *sorted(ends))
    sparsity = data.draw(st.sampled_from([0.1, 0.8, 0.999]))
    case = SparseCase(queries, keys, sparsity=sparsity, options=options, keys_repeat=True)
    out, lse = case.run(tensors=(qkv := [x.double() for x in case.tensors()]))
    exact = oracle.attention(*qkv, **options)
    torch.testing.assert_close((out, lse), exact, rtol=1e-6, atol=1e-9, check_dtype=False)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("sparsity", [0.5, 0.8, 0.9])
def test_about_that_share_is_summarized(causal, sparsity):
    tokens, ends = 256 * router.BLOCK, offsets(0, 256 * router.BLOCK)
    packing = router.Packing(ends, ends, None, 0) if causal else None
    q, k = (noise(1, 256, 1, 8, seed=n).double().abs() for n in range(2))
    rule = router.Rule(sparsity, (), tokens, tokens, packing)
    keep, summarized = router.choose(q, k, q.new_zeros(1, 256, 1), rule, [range(256)])
    assert not (keep & summarized).any()
    assert summarized.sum() / (keep | summarized).sum() == pytest.approx(sparsity, abs=0.01)


def test_long_input_is_routed_and_summed_in_parts(monkeypatch):
    case = SparseCase(**CASES["left_padding"][0])
    whole = case.run()
    monkeypatch.setattr(router, "_MOST_SCORES", 80)
    monkeypatch.setattr(summaries, "_IN_CACHE", 9000)
    torch.testing.assert_close(case.run(), whole)


def test_padding_may_hold_nan():
    for name, padding in [("key_mask", ~_PADDED), ("packed", torch.arange(2050)[None] >= 2000)]:
        case = SparseCase(**CASES[name][0])
        q, k, v = case.tensors()
        k, v = (x.masked_fill(padding[..., None, None], torch.nan) for x in (k, v))
        assert case.run(tensors=(q, k, v))[0].equal(case.run()[0])


@pytest.mark.parametrize("spoiled", range(3), ids=list("qkv"))
def test_nan_reaches_the_rows_that_dense_attention_gives_it_to(spoiled):
    case = SparseCase()
    tensors = case.tensors()
    tensors[spoiled][0, 300, 1, 5] = torch.nan
    found, dense = case.run(tensors=tensors)[0], oracle.attention(*tensors)[0]
    assert found.isnan().any() and found.isnan().equal(dense.isnan())


@pytest.mark.parametrize("place", [on("reference"), on("hopper")])
@pytest.mark.parametrize("name", ["gqa", "left_padding", "scores"])
def test_it_combines_with_8_bits(place, name):
    fields, budget = CASES[name]
    case = SparseCase(**fields, size=64, **place)
    q, k, v = case.tensors()
    tensors = q, k + (0 if name == "scores" else 4 * noise(64).to(k)), v  # a centre to take away
    (out, lse), exact = (
        case.run(tensors=tensors, quantize="always"),
        expected(case, budget, tensors),
    )
    assert 1e-3 < oracle.relative_error(out, exact[0]) < 0.04
    torch.testing.assert_close(lse, exact[1], rtol=0, atol=0.15, check_dtype=False)


def test_auto_stays_dense_where_that_is_faster(plans, caplog):
    inform_once.cache_clear()
    short, long = noise(1, 256, 1, 16), noise(1, 8192, 1, 16)
    with caplog.at_level(logging.INFO, "ringlet"):
        found = ringlet.attention(short, short, short, sparsity=0.8)
    assert "too small to gain" in caplog.text
    assert found.equal(ringlet.attention(short, short, short))
    for q, sparsity in [(long, 0.8), (long, 0.05), (long[:, :1], 0.8)]:
        ringlet.attention(q, long, long, sparsity=sparsity)
    assert [plan.options.sparsity for plan in plans] == [0, 0, 0.8, 0, 0]


@pytest.mark.parametrize("layout", ["bshd", "bhsd", "sbhd"])
def test_it_compiles_as_one_graph_in_each_layout(layout):
    case, axes = SparseCase(), ["bshd".index(axis) for axis in layout]

    def attend(*qkv):
        options = {"layout": layout, "exact_tokens": (0, 5), "backend": "reference"}
        return ringlet.attention(*qkv, sparsity=0.7, **options)

    qkv = [x.permute(axes) for x in case.tensors()]
    wanted = case.run(exact_tokens=[0, 5])[0].permute(axes)
    for function in (attend, torch.compile(attend, fullgraph=True, backend="aot_eager")):
        assert function(*qkv).equal(wanted)


@GPU
@pytest.mark.parametrize("name", ["full", "packed", "key_mask"])
def test_it_routes_again_in_each_replay_of_a_cuda_graph(name):
    case = SparseCase(**CASES[name][0], size=128, dtype=torch.bfloat16)
    options = {n: x.cuda() if torch.is_tensor(x) else x for n, x in case.options.items()}
    qkv, graph = [x.cuda() for x in case.tensors()], torch.cuda.CUDAGraph()
    if name == "packed":
        qkv, options["layout"] = [x[0] for x in qkv], "thd"

    def attend():
        return ringlet.attention(*qkv, sparsity=case.sparsity, backend="hopper", **options)

    attend()
    with torch.cuda.graph(graph):
        out = attend()
    for _ in range(2):
        qkv[0].neg_()
        graph.replay()
        assert out.equal(attend())


_X = noise(1, 300, 1, 16)
_FP8 = dict.fromkeys("qkv", _X.to(torch.float8_e4m3fn))
_KEEP = ringlet.BlockSparseMask(torch.eye(3, dtype=torch.bool))
_TRAINED = {"q": _X.clone().requires_grad_()}


@pytest.mark.parametrize(
    ("bad", "kind", "words", "advised"),
    [
        ({"sparsity": 80}, ValueError, "sparsity is 80.*such as 0.8", {"sparsity": 0.8}),
        ({"sparsity": 1.0}, ValueError, "sparsity is 1.0.*under 1", {}),
        ({"sparsity": float("nan")}, ValueError, "sparsity is nan", {}),
        ({"sparsity": True}, TypeError, "sparsity is True", {}),
        ({"exact_tokens": 77}, TypeError, r"exact_tokens is 77.*\(start, stop\)", {}),
        ({"exact_tokens": (9, 3)}, ValueError, r"is \(9, 3\)", {"exact_tokens": (3, 9)}),
        ({"exact_tokens": (0, 301)}, ValueError, "301.*300 keys", {"exact_tokens": (0, 300)}),
        ({"mask": _X[0, :, 0, 0] > 0}, None, "with key_mask", {"key_mask": _X[:, :, 0, 0] > 0}),
        ({"mask": _KEEP}, None, "combined with mask", {"mask": _KEEP, "sparsity": 0}),
        ({"dropout_p": 0.1}, None, "dropout_p is 0.1", {"dropout_p": 0.1, "sparsity": 0}),
        (_FP8, None, "quantize=True", {"quantize": True}),
        (_TRAINED, None, "no_grad.*BlockSparseMask", {**_TRAINED, "mask": _KEEP, "sparsity": 0}),
        ({"backend": "cudnn"}, None, "sparsity.*backend='cpu'", {"backend": "cpu"}),
    ],
)
def test_bad_input_is_named_and_the_advice_works(bad, kind, words, advised):
    usual = {"q": _X, "k": _X, "v": _X, "sparsity": 0.5}
    with pytest.raises(kind or ringlet.UnsupportedError, match=words):
        ringlet.attention(**usual | bad)
    assert ringlet.attention(**usual | advised).isfinite().all()
