"""A call finds its prepared call, and nothing of one call's leaks into another's result."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import ringlet
from ringlet.backends import registry
from ringlet.backends.reference import Reference
from ringlet.dispatch.prepared import PreparedCall, forget_prepared_calls
from tests.support import oracle
from tests.support.cases import ALL_BACKENDS, GPU, Case, noise, on
from tests.support.watching import watching_attention

X = noise(1, 6, 2, 8)


def assert_accurate(out, q, k, v, **options):
    exact = oracle.attention(q.double(), k.double(), v.double(), **options)[0]
    oracle.assert_accurate(out, exact, oracle.attention(q, k, v, **options)[0])


@pytest.mark.parametrize("option", ["causal", "key_mask", "window"])
@pytest.mark.parametrize("place", [on("cpu"), on("reference"), on("hopper"), on("torch_flash")])
def test_a_growing_cache_is_served_by_one_plan_for_each_power_of_two(place, option):
    features = registry.BACKENDS[place["backend"]].features
    q = noise(2, 1, 4, 64).to(place["device"], place["dtype"])
    cache, shown = noise(2, 2, 2, 1300, 64, seed=1).to(q), noise(2, 1300).to(q.device) > -1
    lengths, options = [*range(257, 1300, 37), 512, 513], {"causal": True}
    if option == "window" and option in features:
        options["window"] = (1299, 0)
    with watching_attention() as plans:
        for keys in lengths:
            k, v = (x[:, :, :keys].contiguous().transpose(1, 2) for x in cache)  # as `cat` gives
            if option == "key_mask" and option in features:
                options["key_mask"] = shown[:, :keys]
            out = ringlet.attention(q, k, v, backend=place["backend"], **options)
            assert_accurate(out, q, k, v, **options)
    assert len(set(map(id, plans))) == 3


@GPU
@pytest.mark.parametrize("padded", [False, True])
def test_a_long_cache_keeps_its_split_kv_launch_as_it_grows(padded):
    q, cache = noise(4, 1, 32, 64).cuda().bfloat16(), noise(2, 4, 2600, 8, 64, seed=1)
    cache, shown = cache.to(q), noise(4, 2600).cuda() > -1
    for keys in [*range(2049, 2600, 61), 2049]:
        k, v = cache[:, :, :keys]
        options = {"key_mask": shown[:, :keys]} if padded else {}
        assert_accurate(ringlet.attention(q, k, v, backend="hopper", **options), q, k, v, **options)


@settings(max_examples=25)
@given(
    st.lists(st.tuples(st.sampled_from([1, 1, 2, 5]), st.integers(0, 17)), min_size=2, max_size=8),
    st.booleans(),
    st.none() | st.tuples(st.none() | st.integers(0, 12), st.none() | st.integers(0, 2)),
    st.sampled_from([None, "key_mask", "sinks"]),
)
def test_any_run_of_lengths_under_one_signature(lengths, causal, window, extra):
    for queries, keys in lengths:
        q, (k, v) = noise(2, queries, 2, 8).double(), noise(2, 2, keys, 1, 8, seed=1).double()
        tensors = {"key_mask": noise(2, keys) > -1, "sinks": noise(2)}
        options = {"causal": causal, "window": window} | ({extra: tensors[extra]} if extra else {})
        expected = oracle.attention(q, k, v, **options)[0]
        torch.testing.assert_close(ringlet.attention(q, k, v, **options), expected)


def test_torchs_causal_mask_with_one_query_sees_one_key_however_many_there_are():
    for keys in (1, 5, 6):
        q, v = X[:, :1].transpose(1, 2), X[:, :keys].transpose(1, 2)
        out = ringlet.scaled_dot_product_attention(q, v, v, is_causal=True)
        torch.testing.assert_close(out, v[:, :, :1])


def test_new_lengths_neither_prepare_nor_choose_again(monkeypatch):
    ringlet.attention(X, X, X, causal=True)
    monkeypatch.setattr(PreparedCall, "__init__", lambda *_: pytest.fail("It prepares again."))
    monkeypatch.setattr(registry, "choose", lambda *_: pytest.fail("It chooses again."))
    for tokens in (7, 40, 300):
        x = noise(3, tokens, 2, 8)
        assert_accurate(ringlet.attention(x, x, x, causal=True), x, x, x, causal=True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"v": X[:, :5]}, "k has length 6 but v has length 5"),
        ({"k": X.repeat(2, 1, 1, 1)}, "q has batch size 1 but k has batch size 2"),
        ({"key_mask": torch.ones(1, 5) > 0}, r"key_mask has shape \[1, 5\]"),
        ({"q": X[0]}, r"q has shape \[6, 2, 8\]"),
    ],
)
def test_shapes_are_still_checked_once_a_plan_exists(change, message):
    good = {"q": X, "k": X, "v": X, "key_mask": torch.ones(1, 6) > 0}
    ringlet.attention(**good)
    with pytest.raises(ValueError, match=message):
        ringlet.attention(**good | change)


def test_a_shard_of_the_wrong_length_on_one_device():
    sharding = ringlet.Sharding(ringlet.ContextParallelConfig(), 6)
    ringlet.attention(X, X, X, sharding=sharding)
    with pytest.raises(ValueError, match="lengths 6 and 5, but `sharding` gives its rank 6 and 6"):
        ringlet.attention(X, X[:, :5], X[:, :5], sharding=sharding)


def test_the_state_round_a_call_is_part_of_its_signature(monkeypatch):
    x = X.clone().requires_grad_()

    def seen(*qkv, **options):
        with watching_attention() as plans:
            out = ringlet.attention(*qkv or (x, x, x), **options)
        return plans[0], out

    assert seen()[0].backend.name == "cpu" and seen()[1].requires_grad
    with torch.no_grad():
        assert "backward" not in seen()[0].problem.features
    with torch.autocast("cpu", torch.bfloat16):
        assert seen()[1].dtype == torch.bfloat16
    with ringlet.use_backend("reference"):
        assert seen()[0].backend.name == "reference"
    torch.use_deterministic_algorithms(True)
    try:
        assert "deterministic" in seen()[0].problem.features
    finally:
        torch.use_deterministic_algorithms(False)
    for y in (X, X.transpose(1, 2)):  # The output is laid out as q is.
        assert seen(y, y, y, layout="bhsd")[1].stride() == y.stride()
    monkeypatch.setenv("RINGLET_BACKEND", "reference")
    assert seen(window=[None, None])[0].backend.name == seen()[0].backend.name == "reference"


def test_a_registered_backend_judges_each_length():
    class Short(Reference):
        name = "short"

        def why_not(self, problem):
            return "it takes up to 5 keys" if problem.keys > 5 else None

    ringlet.register_backend(Short())
    try:
        ringlet.attention(X, X[:, :5], X[:, :5], backend="short")
        with pytest.raises(ringlet.UnsupportedError, match="up to 5 keys"):
            ringlet.attention(X, X, X, backend="short")
    finally:
        del registry.BACKENDS["short"]


def test_a_choice_made_during_a_capture_is_not_kept(monkeypatch):
    forget_prepared_calls()
    with watching_attention() as plans:
        with monkeypatch.context() as capturing:
            capturing.setattr("ringlet.dispatch.prepared.is_capturing", lambda _: True)
            capturing.setattr(registry.BACKENDS["cpu"], "why_it_fails", lambda _: "it isn't probed")
            ringlet.attention(X, X, X)
        ringlet.attention(X, X, X)
    assert [plan.backend.name for plan in plans] == ["reference", "cpu"]


@pytest.mark.parametrize("place", ALL_BACKENDS)
def test_eager_training_runs_no_custom_op_and_has_no_second_derivative(place):
    case = Case(queries=20, heads=4, kv_heads=2, options={"causal": True}, **place)
    given, dout, _ = case.tensors(case.dtype)
    qkv = [given[name] for name in "qkv"]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        out = ringlet.attention(**given, backend=case.backend)
        found = out, *torch.autograd.grad(out, qkv, dout.mT.contiguous().mT, retain_graph=True)
    assert not [x.name for x in profile.events() if x.name.startswith("ringlet::")]
    exact, plain = case.expected(), case.expected(case.dtype)
    for name, x in zip(["out", "dq", "dk", "dv"], found, strict=True):
        oracle.assert_accurate(x.detach(), exact[name], plain[name], name)
    [dq] = torch.autograd.grad(out, qkv[0], dout, create_graph=True)
    with pytest.raises(RuntimeError, match=r"derivative|autograd formula"):
        dq.sum().backward()


def test_a_result_may_be_written_to_and_backward_then_says_so():
    x = X.clone().requires_grad_()
    out = ringlet.attention(x, x, x, return_lse=True)[0].mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_a_tensor_subclass_goes_through_the_custom_op():
    from torch.testing._internal.two_tensor import TwoTensor

    q, other = X.clone().requires_grad_(), noise(*X.shape, seed=1)
    out = ringlet.attention(q, TwoTensor(X, other), X)
    for found, k in [(out.a, X), (out.b, other)]:
        torch.testing.assert_close(found, ringlet.attention(X, k, X))


def training_step(x, **options):
    with watching_attention() as plans:
        qkv = x.detach().requires_grad_()
        out = ringlet.attention(*qkv, causal=True, **options)
    out = out[0] if isinstance(out, tuple) else out
    return plans[0].backend.name, torch.autograd.grad(out, qkv, x[0])[0]


@GPU
def test_auto_leaves_short_eager_training_to_torchs_kernel():
    short, long = (noise(3, 1, n, 32, 64).cuda().bfloat16() for n in (512, 4096))
    assert training_step(short)[0] == "torch_flash"
    assert training_step(long)[0] == training_step(short, return_lse=True)[0] == "hopper"
    assert ringlet.explain(*short, causal=True).backend == "hopper"  # Inference has no autograd.


@GPU
@pytest.mark.parametrize(("side_stream", "backend"), [(True, "hopper"), (False, "torch_flash")])
def test_a_capture_runs_the_kernel_that_was_warmed_up(side_stream, backend):
    forget_prepared_calls()
    x, graph = noise(3, 1, 512, 4, 64).cuda().bfloat16(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream() if side_stream else None):
        warmed, expected = training_step(x)
    with torch.cuda.graph(graph):
        captured, gradients = training_step(x)
    graph.replay()
    assert warmed == captured == backend
    torch.testing.assert_close(gradients, expected, rtol=0.02, atol=0.01)  # dQ has atomics.


@pytest.mark.parametrize("place", [on("cpu"), on("hopper"), on("torch_flash")])
@pytest.mark.parametrize("is_view", [False, True])
def test_heads_first_input_reaches_the_kernel_as_it_is(place, is_view):
    def heads_first(tokens, heads, seed):
        x = noise(2, tokens, heads, 64, seed=seed).to(place["device"], place["dtype"])
        return x.transpose(1, 2) if is_view else x.transpose(1, 2).contiguous()

    # With as many tokens as heads, only the layout tells the two apart.
    for queries, keys in [(4, 4), (130, 130), (70, 130), (1, 700), (1, 701), (1, 900)]:
        qkv = heads_first(queries, 4, 0), heads_first(keys, 2, 1), heads_first(keys, 2, 2)
        by_token = [x.transpose(1, 2) for x in qkv]
        for causal in (False, True):
            options = {"causal": causal, "backend": place["backend"]}
            with watching_attention() as plans:
                out = ringlet.attention(*qkv, layout="bhsd", **options)
            assert plans[0].heads_first_launcher or (causal and 1 < queries < keys)
            assert (out.transpose(1, 2) if is_view else out).is_contiguous()
            assert_accurate(out.transpose(1, 2), *by_token, causal=causal)
            assert_accurate(ringlet.attention(*by_token, **options), *by_token, causal=causal)
            misaligned = [
                x.new_empty(x.numel() + 1)[1:].as_strided(x.shape, x.stride()) for x in qkv
            ]
            for again in (qkv, map(torch.Tensor.copy_, misaligned, qkv)):
                out = ringlet.attention(*again, layout="bhsd", **options)
                assert_accurate(out.transpose(1, 2), *by_token, causal=causal)


@pytest.mark.parametrize("place", [on("cpu"), on("hopper"), on("torch_flash")])
@pytest.mark.parametrize(("queries", "keys"), [(90, 90), (90, 40), (40, 90)])
def test_torchs_signature_trains_on_heads_first_input(place, queries, keys):
    def results(attend, dtype):
        shapes = [(2, 4, queries, 64), (2, 2, keys, 64), (2, 2, keys, 64), (2, 4, queries, 64)]
        given = [noise(*shape, seed=n).to(place["dtype"]) for n, shape in enumerate(shapes)]
        *qkv, dout = (x.to(place["device"], dtype).requires_grad_() for x in given)
        with ringlet.use_backend(place["backend"]):
            out = attend(*qkv, is_causal=True, enable_gqa=True)
        return out.detach(), *torch.autograd.grad(out, qkv, dout)

    def plain(q, k, v, **_):
        k, v = k.repeat_interleave(2, 1), v.repeat_interleave(2, 1)
        shown = torch.ones(queries, keys, device=q.device).tril().bool()
        return (q @ k.mT / 8).masked_fill(~shown, -torch.inf).softmax(3) @ v

    found = results(ringlet.scaled_dot_product_attention, place["dtype"])
    expected = results(plain, torch.float64), results(plain, place["dtype"])
    for each in zip(found, *expected, strict=True):
        oracle.assert_accurate(*each)
