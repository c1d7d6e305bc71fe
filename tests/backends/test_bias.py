"""Dense masks and key masks on torch's kernels: on the CPU, on stand-ins, and on a GPU."""

import contextlib
import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import ringlet
from ringlet.backends import probe
from ringlet.backends.registry import BACKENDS
from tests.standins.machines import machine
from tests.support import oracle
from tests.support.cases import GPU, Case, noise
from tests.support.threads import simulate

ON_GPUS = ["cudnn", "torch_efficient"]
STANDIN = pytest.mark.skipif(torch.cuda.is_available(), reason="it would hide the real GPU")
X = noise(1, 9, 2, 16).bfloat16()
SHOWN = noise(9, 9) > 0


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(("cpu", "cpu"), id="cpu"),
        *(pytest.param((name, "cpu"), id=f"{name} stand-in", marks=STANDIN) for name in ON_GPUS),
        *(pytest.param((name, "cuda"), id=name, marks=GPU) for name in ON_GPUS),
    ],
)
def place(request):
    backend, device = request.param
    dtype = torch.float32 if backend == "cpu" else torch.bfloat16
    return {"backend": backend, "device": device, "dtype": dtype}


@contextlib.contextmanager
def running_on(place, most_bias=None):
    is_standin = place["backend"] != "cpu" and place["device"] == "cpu"
    here = machine("H100") if is_standin else contextlib.nullcontext()
    with here, pytest.MonkeyPatch.context() as patch:
        if most_bias:
            patch.setattr(BACKENDS[place["backend"]], "most_bias", most_bias)
        yield


class FixedMask(Case):
    """Its mask wants no gradient."""

    def tensors(self, dtype):
        given, *gradients = super().tensors(dtype)
        if "mask" in given:
            given["mask"] = given["mask"].detach()
        return given, *gradients


def case_of(*sizes, **fields):
    has_mask_grad = "mask_grad" in BACKENDS[fields["backend"]].features
    varies_by_key = fields["options"].get("mask", X).shape[-1] > 1  # If not, its gradient is 0.
    return (Case if has_mask_grad and varies_by_key else FixedMask)(*sizes, size=16, **fields)


@st.composite
def masked_calls(draw):
    queries = draw(st.sampled_from([150, 1, 37, 270]))
    keys = draw(st.sampled_from([max(queries, 20), 192]))
    shape = [draw(st.sampled_from([n, 1])) for n in (2, 4, queries, keys)]
    values, options = noise(*shape), {"causal": draw(st.booleans())}
    kind = draw(st.sampled_from(["added", "bool", None]))
    if kind:
        options["mask"] = values.masked_fill(values < -1, -math.inf)
        options["mask"] = values > -0.5 if kind == "bool" else options["mask"]
    if not kind or draw(st.booleans()):
        options["key_mask"] = (noise(2, keys) > -1) & (torch.arange(keys) >= keys * noise(2, 1) / 2)
    return (queries, keys, 2, 4, draw(st.sampled_from([4, 2]))), options


@settings(max_examples=12)
@given(masked_calls(), st.sampled_from([(1, 1), (3, 1), (1, 2), (2, 2)]), st.sampled_from([1, 0]))
def test_any_mask_under_any_strategy(place, call, degrees, most_bias):
    case = case_of(*call[0], options=call[1], order="zigzag", **place)
    with running_on(place, most_bias):
        case.check(simulate(case.run, *degrees))


@pytest.mark.parametrize("shape", [(2, 2, 300, 300), (1, 1, 300, 300), (1, 2, 1, 300)], ids=str)
def test_causal_strips_have_the_diagonal_in_their_bias(place, shape):
    options = {"mask": noise(*shape), "causal": True, "key_mask": noise(2, 300) > -1}
    with running_on(place, most_bias=1):
        case_of(300, 300, 2, 2, 1, options=options, **place).check()


@pytest.mark.parametrize(("keys", "ring"), [(64, 1), (128, 2), (3, 3)])
def test_a_very_low_row_in_a_block_of_half_a_tile_or_one_key(place, keys, ring):
    case = case_of(keys, options={"mask": noise(keys, keys) - 120}, **place)
    if case.dtype == torch.float32:  # On any backend, an fp32 LSE of -120 is too coarse for fp32.
        case = replace(case, dtype=torch.float64)
    with running_on(place):
        case.check(simulate(case.run, ring))


@pytest.mark.parametrize("ring", [1, 2])
@pytest.mark.parametrize("hidden", ["lowest", -1e30, -math.inf])
def test_padding_that_fills_a_block_of_a_ring(place, hidden, ring):
    hidden = torch.finfo(place["dtype"]).min if hidden == "lowest" else hidden
    case = case_of(300, options={"mask": torch.where(torch.arange(300) < 170, hidden, 0)}, **place)
    with running_on(place):
        case.check(simulate(case.run, ring))


def test_a_hidden_row_is_empty_and_an_absorbed_row_averages(place):
    q, k, v = (x.to(place["device"], place["dtype"]) for x in noise(3, 1, 40, 2, 16))
    qkv, mask = [x.requires_grad_() for x in (q, k, v)], q.new_zeros(40, 40)
    mask[3], mask[4], mask[4, 30:] = -math.inf, torch.finfo(q.dtype).min, -math.inf
    with running_on(place):
        out, lse = ringlet.attention(*qkv, mask=mask, return_lse=True, backend=place["backend"])
        gradients = torch.autograd.grad(out.sum(), qkv)
    assert not out[:, 3].any() and not gradients[0][:, 3].any() and lse[..., 3].isneginf().all()
    torch.testing.assert_close(out[:, 4], v[:, :30].mean(1))
    assert (lse[..., 4] == mask[4, 0]).all() and all(x.isfinite().all() for x in gradients)


@pytest.mark.parametrize("has_mask", [False, True])
def test_hidden_keys_may_hold_nan(place, has_mask):
    key_mask = (noise(2, 50) > 0).to(place["device"])

    def results(filling):
        q, k, v = (x.to(place["device"], place["dtype"]) for x in noise(3, 2, 50, 2, 16))
        mask = torch.zeros_like(q[0, :, 0, 0]).repeat(2, 1)
        k[~key_mask] = v[~key_mask] = mask[~key_mask] = filling
        qkv = [x.requires_grad_() for x in (q, k, v)]
        options = {"mask": mask[:, None, None]} if has_mask else {}
        out = ringlet.attention(*qkv, key_mask=key_mask, backend=place["backend"], **options)
        return out, *torch.autograd.grad(out.square().sum(), qkv)

    with running_on(place):
        torch.testing.assert_close(results(math.nan), results(0))


@pytest.mark.parametrize(
    ("shape", "largest"), [((1, 600), 640), ((600, 1), 128 * 640)], ids=["keys", "queries"]
)
def test_a_broadcast_mask_makes_no_quadratic_bias(place, shape, largest, monkeypatch):
    backend, sizes = BACKENDS[place["backend"]], []
    q, kernel = noise(2, 600, 2, 16).to(place["device"], place["dtype"]), backend.kernel_forward
    mask = noise(*shape).to(q).expand(2, 2, 600, 600)
    with running_on(place, most_bias=1):
        ringlet.explain(q, q, q, mask=mask, backend=backend.name)  # The probe has its own masks.
        noting = lambda *x: sizes.append(x[-1].mask.numel()) or kernel(*x)  # noqa: E731
        monkeypatch.setattr(backend, "kernel_forward", noting)
        out = ringlet.attention(q, q, q, mask=mask, backend=backend.name)
    assert max(sizes) <= largest
    exact, plain = (oracle.attention(x, x, x, mask=mask)[0] for x in (q.double(), q))
    oracle.assert_accurate(out, exact, plain)


@GPU
@pytest.mark.parametrize("backend", ON_GPUS)
def test_the_masks_may_change_inside_a_cuda_graph(backend):
    q, graph = noise(2, 300, 2, 64).to("cuda", torch.bfloat16), torch.cuda.CUDAGraph()
    masks = {"mask": noise(300, 300).to(q), "key_mask": noise(2, 300).cuda() > 0}
    ringlet.attention(q, q, q, causal=True, backend=backend, **masks)
    with torch.cuda.graph(graph):
        out = ringlet.attention(q, q, q, causal=True, backend=backend, **masks)
    masks["mask"].neg_(), masks["key_mask"].logical_not_()
    graph.replay()
    assert out.equal(ringlet.attention(q, q, q, causal=True, backend=backend, **masks))


@pytest.mark.parametrize(
    ("dtype", "mask_dtype"),
    [
        (torch.float64, torch.float32),
        (torch.float32, torch.bfloat16),
        (torch.bfloat16, torch.float32),
        (torch.bfloat16, torch.float16),
    ],
    ids=str,
)
def test_cpu_adds_a_mask_of_another_dtype_in_full(dtype, mask_dtype, plans):
    q, mask = X.to(dtype), (noise(9, 9) + 300).to(mask_dtype)  # In bf16, that has steps of 2.
    exact, _ = oracle.attention(*[q.double()] * 3, mask=mask)
    error = oracle.relative_error(ringlet.attention(q, q, q, mask=mask), exact)
    assert error < {torch.float64: 1e-12, torch.float32: 1e-4, torch.bfloat16: 0.005}[dtype]
    assert plans[0].backend.name == "cpu"


def test_a_mask_is_never_rounded(place):
    q = X.to(place["device"], place["dtype"])
    wider = [torch.float64] if place["backend"] == "cpu" else [torch.float32, torch.float16]
    with running_on(place):
        for dtype in wider:
            with pytest.raises(ringlet.UnsupportedError, match=f"round mask from {dtype}"):
                ringlet.attention(q, q, q, mask=SHOWN.to(q.device, dtype), backend=place["backend"])


@STANDIN
@pytest.mark.parametrize("backend", ON_GPUS)
@pytest.mark.parametrize(
    ("options", "fault"),
    [
        ({"key_mask": SHOWN[:1]}, lambda bias: torch.zeros_like(bias)),
        ({"key_mask": SHOWN[:1]}, lambda bias: bias.where(bias[..., :128].amax() == 0, math.nan)),
        ({"mask": SHOWN}, lambda bias: bias[:, :1].expand_as(bias)),
        (
            {"mask": SHOWN},
            lambda bias: bias.roll(1, 3) if bias[0, 0, 0].equal(bias[0, 0, -1]) else bias,
        ),
        ({"mask": SHOWN.to(X)}, lambda bias: bias.clamp(min=-100)),
    ],
    ids=["dropped", "a first tile hidden", "one head's for all", "broadcast", "very low rows"],
)
def test_a_kernel_that_misreads_its_bias_is_refused(backend, options, fault):
    with machine("H100") as here:
        assert ringlet.explain(X, X, X, backend=backend, **options).backend == backend
        probe._verdicts.clear()
        here.kernels.reads_bias = fault
        with pytest.raises(ringlet.UnsupportedError, match="is off by"):
            ringlet.attention(X, X, X, backend=backend, **options)


@STANDIN
@pytest.mark.parametrize(
    ("gpu", "dtype", "backend"),
    [
        ("H100", torch.bfloat16, "hopper"),
        ("H100", torch.float32, "triton"),
        ("A100", torch.bfloat16, "triton"),
        ("T4", torch.bfloat16, "torch_efficient"),
    ],
)
def test_auto_gives_masks_to_our_kernels_where_they_run(gpu, dtype, backend):
    q, k = noise(1, 9, 2, 16).to(dtype).requires_grad_(), noise(1, 300, 2, 16).to(dtype)
    mask = noise(9, 300)  # With no mask, `cudnn` would come first on an H100.
    with machine(gpu):
        for options in ({"mask": mask > 0}, {"mask": mask.to(dtype)}, {"key_mask": mask[:1] > 0}):
            assert ringlet.explain(q, k, k, **options).backend == backend


@STANDIN
@pytest.mark.parametrize(("gpu", "queries"), [("T4", 21), ("MI300", 21), ("B200", 1)])
def test_masks_on_other_gpus(gpu, queries):
    place = {"backend": "cudnn" if gpu == "B200" else "torch_efficient", "dtype": torch.bfloat16}
    case = case_of(queries, 30, options={"mask": noise(queries, 30), "causal": True}, **place)
    with machine(gpu):
        case.check(simulate(replace(case, order="zigzag").run, ring=2))
