from dataclasses import replace

import pytest
import torch

import ringlet
from benchmarks.hard_inputs import KINDS, hard_input
from benchmarks.peak_memory import peak_mib
from ringlet.backends import hopper, probe
from ringlet.dispatch.prepared import forget_prepared_calls
from tests.support import oracle
from tests.support.activations import layers_of
from tests.support.cases import GPU, Case, noise
from tests.support.threads import simulate
from tests.support.watching import watching_attention

pytestmark = GPU
HALVES = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
SIZES = pytest.mark.parametrize("size", [64, 128])


def attend(q, k, v, ring, **options):
    def on_rank(mesh):
        sharding = ringlet.Sharding(mesh, q.shape[1])
        shards = [sharding.split(x, 1) for x in (q, k, v)]
        out, lse = ringlet.attention(*shards, sharding=sharding, **options)
        return sharding.gather(out, 1), sharding.gather(lse, 2)

    return simulate(on_rank, ring=ring)[0] if ring else ringlet.attention(q, k, v, **options)


def check(q, k, v, ring=None, **options):
    out, lse = attend(q, k, v, ring, backend="hopper", return_lse=True, **options)
    exact, exact_lse = oracle.attention(q.double(), k.double(), v.double(), **options)
    oracle.assert_accurate(out, exact, oracle.attention(q, k, v, **options)[0])
    assert ring or out.equal(ringlet.attention(q, k, v, backend="hopper", **options))  # no LSE
    # Plain PyTorch is so poor on large logits that the rule alone would forgive a wrong row.
    rows = (out - exact).norm(dim=3) / exact.norm(dim=3)
    assert rows.max() < 2 * torch.finfo(q.dtype).eps
    torch.testing.assert_close(lse.double(), exact_lse, rtol=1e-5, atol=1e-4)


@HALVES
@SIZES
def test_auto_picks_it(dtype, size):
    x = noise(1, 9, 2, size).to("cuda", dtype)
    assert ringlet.explain(x, x, x).backend == "hopper"


@pytest.mark.parametrize(
    ("shape", "backward", "backend"),
    [
        ((1, 600, 64), False, "hopper"),
        ((1, 600, 64), True, "cudnn"),
        ((1100, 77, 64), False, "hopper"),
        ((40000, 77, 64), False, "cudnn"),
        ((40000, 77, 128), False, "hopper"),
    ],
)
def test_auto_follows_the_measurements(shape, backward, backend):
    case = Case(*shape[:2], size=shape[2], backward=backward, device="cuda", dtype=torch.bfloat16)
    assert ringlet.explain(**case.tensors(case.dtype)[0], return_lse=True).backend == backend
    case.check()


@pytest.mark.parametrize(
    ("queries", "keys"), [(1, 1), (1, 700), (63, 129), (193, 1), (257, 128), (1031, 2053)]
)
@HALVES
@SIZES
def test_any_lengths(dtype, size, queries, keys, poisoned):
    shape = {"batch": 3, "heads": 6, "kv_heads": 2, "size": size}
    case = Case(queries, keys, **shape, dtype=dtype, device="cuda", backend="hopper")
    replace(case, backward=keys > 1).check()
    if keys == 1:  # dq and dk are 0, and have no relative error.
        exact = {name: x.cpu() for name, x in case.expected().items()}
        close = {"rtol": torch.finfo(dtype).eps, "atol": 1e-4, "check_dtype": False}
        torch.testing.assert_close(case.run(), exact, **close)


@pytest.mark.parametrize("heads", [1, 9])  # fewer tiles than SMs, and more
@pytest.mark.parametrize("kind", KINDS)
@SIZES
def test_input_built_to_defeat_the_fixed_shift(size, kind, heads):
    tensors = hard_input(kind, heads, 3001, size)
    for dtype in [torch.bfloat16] if kind.startswith("huge") else [torch.bfloat16, torch.float16]:
        check(*(x.to(dtype) for x in tensors))


@pytest.mark.parametrize("size", [64, 80, 128])
def test_steep_heads_among_others_over_several_waves(size):
    """A program goes to the careful softmax and back, and the last tiles are shared."""
    kinds = ["", "late_logit", "", "", "rising_logits", "huge_and_late", "logits_near_minus_200"]
    for order in (kinds, kinds[:-1]):
        groups = [hard_input(kind, 7, 3001, size) for kind in order]
        q, k, v = (torch.cat(x, 2).bfloat16() for x in zip(*groups, strict=True))
        check(q, k, v)
    alone, among = (
        ringlet.attention(*(x[:, :, first:28] for x in (q, k, v)), deterministic=True)
        for first in (14, 0)
    )
    assert alone.equal(among[:, :, 14:])


@pytest.mark.parametrize("kind", KINDS)
def test_the_same_input_under_masks_and_in_a_ring(kind):
    tensors = [x.bfloat16() for x in hard_input(kind, 9, 3001, 128)]
    check(*tensors, window=(700, 900))
    check(*tensors, key_mask=(noise(1, 3001) > -1).cuda())
    check(tensors[0][:, -5:], *tensors[1:])
    check(*tensors, ring=2)
    check(*tensors, ring=2, causal=True)


@HALVES
def test_activations_of_pretrained_bert(cache, dtype):
    for layer in layers_of("bert", cache, "cuda", dtype):
        check(*layer)
        check(*layer, causal=True)


def test_offsets_past_2_to_the_31():
    q = torch.randn(2**14 + 2**10, 128, 8, 128, device="cuda", dtype=torch.bfloat16)
    out = ringlet.attention(q, q, q.flip(1), backend="hopper")[-2:]
    last = q[-2:], q[-2:], q[-2:].flip(1)
    exact = oracle.attention(*(x.double() for x in last))[0]
    oracle.assert_accurate(out, exact, oracle.attention(*last)[0])


@pytest.mark.parametrize("stale", [1, -1])
@pytest.mark.parametrize("causal", [False, True])  # Stream-K's semaphores, and the queue's count
def test_the_scheduler_does_not_trust_what_memory_held(stale, causal, monkeypatch):
    q, k, v = noise(3, 1, 3001, 7, 128).to("cuda", torch.bfloat16)
    expected = ringlet.attention(q, k, v, causal=causal)
    allocate = hopper._host().arguments.allocate

    def stale_memory(*layout):
        x = allocate(*layout)
        if x.dtype == torch.float32:
            x.view(torch.int32).fill_(stale)
        return x

    monkeypatch.setattr(hopper._host().arguments, "allocate", stale_memory)
    assert all(ringlet.attention(q, k, v, causal=causal).equal(expected) for _ in range(20))


def test_views_of_a_fused_projection_are_not_copied():
    q, k, v = noise(1, 16384, 3, 24, 128).to("cuda", torch.bfloat16).unbind(2)
    results = 16384 * 24 * (128 * 2 + 4) / 2**20
    assert peak_mib(lambda: ringlet.attention(q, k, v), "cuda") < results + 10


@pytest.mark.parametrize(
    ("size", "causal"), [(64, False), (96, False), (128, False), (128, True), (256, False)]
)
def test_the_probe_lets_8_bits_through(size, causal, monkeypatch, caplog):
    monkeypatch.setattr(hopper._host(), "TESTED_ON_GPU", False)
    x = noise(1, 9, 2, size).to("cuda", torch.bfloat16)
    with watching_attention() as plans:
        forget_prepared_calls()
        ringlet.attention(*[x.to(torch.float8_e4m3fn)] * 3, causal=causal)
        ringlet.attention(x, x, x, causal=causal, quantize="always")
    found = [(plan.backend.name, plan.backend_reads_8_bits) for plan in plans]
    assert found == [("hopper", True), ("hopper", size <= 128)], caplog.messages


def test_a_kernel_that_fails_on_an_untried_triton_is_passed_over(monkeypatch):
    host, x = hopper._host(), noise(1, 9, 2, 64).to("cuda", torch.bfloat16)
    monkeypatch.setattr(host, "TESTED_ON_GPU", False)
    assert ringlet.explain(x, x, x).backend == "hopper"
    y, cuts = x[0].clone().requires_grad_(), torch.tensor([0, 9], device="cuda")
    options = {"layout": "thd", "cu_seqlens_q": cuts, "causal": True, "dropout_p": 0.1}
    assert ringlet.explain(y, y, y, **options).backend == "hopper"

    working = host.forward
    monkeypatch.setattr(host, "forward", lambda q, k, v, *rest: working(q, k, v.flip(1), *rest))
    probe._verdicts.clear()
    forget_prepared_calls()
    try:
        explanation = ringlet.explain(x, x, x)
        assert explanation.backend == "cudnn"
        assert "is off by" in explanation.passed_over["hopper"]
        Case(device="cuda", dtype=torch.bfloat16, backward=False).check()
    finally:
        probe._verdicts.clear()
        forget_prepared_calls()
