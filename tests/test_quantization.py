"""FP8 input and `quantize`, on each of our backends, alone and across simulated ranks."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import ringlet
from benchmarks.peak_memory import peak_mib
from ringlet import quantization
from ringlet.backends.hopper import Hopper
from ringlet.kernels.common.call import Call
from tests.support import oracle
from tests.support.activations import layers_of
from tests.support.cases import GPU, each_option, noise, offsets
from tests.support.eight_bit import FP8, Fp8Case, QuantizedCase, converted
from tests.support.strategies import DEGREES, cases
from tests.support.threads import simulate


def place(backend, device):
    return pytest.param(
        {"backend": backend, "device": device, "dtype": torch.bfloat16},
        id=f"{backend}-{device}",
        marks=[GPU] * (device == "cuda"),
    )


REFERENCE, HOPPER = place("reference", "cpu"), place("hopper", "cuda")
PLACES = pytest.mark.parametrize("place", [REFERENCE, HOPPER])
KINDS = pytest.mark.parametrize("kind", [Fp8Case, QuantizedCase])
OPTIONS = {
    name: arguments | {"kv_heads": 2}
    for name, arguments in each_option(tokens=301).items()
    if "mask" not in arguments.get("options", {})
}


@KINDS
@pytest.mark.parametrize("option", OPTIONS)
@pytest.mark.parametrize("place", [REFERENCE, HOPPER, place("triton", "cuda")])
def test_each_option(place, option, kind):
    kind(**OPTIONS[option], **place, size=128, backward=False).check()


@pytest.mark.parametrize("descales", ["scalar", "signed", "none"])
@pytest.mark.parametrize("option", ["full", "causal", "packed"])
@PLACES
def test_other_descales(place, option, descales):
    Fp8Case(**OPTIONS[option], **place, size=128, descales=descales).check()


@KINDS
@pytest.mark.parametrize("layout", ["bhsd", "sbhd"])
@PLACES
def test_layouts(place, layout, kind):
    kind(**OPTIONS["causal"], **place, layout=layout, backward=False).check()


@KINDS
@pytest.mark.parametrize("size", [40, 96, 256])
@PLACES
def test_head_sizes(place, size, kind):
    kind(**OPTIONS["full"], **place, size=size, backward=False).check()


@KINDS
@pytest.mark.parametrize("shape", [(1, 3001, 8), (70, 3001, 2), (1500, 1500, 16)], ids=str)
@GPU
def test_few_tiles_and_many(shape, kind):
    sizes = {"heads": shape[2], "kv_heads": 2, "size": 128, "backward": False}
    kind(*shape[:2], **sizes, backend="hopper", device="cuda", dtype=torch.bfloat16).check()


@pytest.mark.parametrize(
    ("option", "queries", "size"),
    [
        *[(option, 1, 128) for option in ("full", "window", "key_mask", "sinks", "softcap")],
        *[("causal", 64, 128), ("full", 3, 64), ("full", 1, 96), ("full", 1, 256)],
    ],
)
@GPU
def test_few_queries_read_the_values_in_fp8(option, queries, size):
    arguments = each_option(tokens=5003)[option] | {"queries": queries, "keys": 5003, "kv_heads": 2}
    place = {"backend": "hopper", "device": "cuda", "descales": "signed"}
    case = Fp8Case(**arguments, **place, size=size)
    case.check()
    given = case.arguments()[0]
    assert peak_mib(lambda: ringlet.attention(**given), "cuda") < 2 * given["v"].numel() / 2**20


@PLACES
def test_decoding_hides_nan_in_padding_and_no_other(place):
    q, k, v = noise(3, 2, 700, 2, 128).to(place["device"])
    key_mask = (noise(2, 700, seed=1) > -1).to(q.device)
    exact = oracle.attention(*(x.to(FP8).double() for x in (q[:, :1], k, v)), key_mask=key_mask)[0]
    k[~key_mask] = v[~key_mask] = v[0, key_mask[0].nonzero()[-9], 0, 3] = math.nan
    stored = (x.to(FP8) for x in (q[:, :1], k, v))
    out = ringlet.attention(*stored, key_mask=key_mask, backend=place["backend"])
    assert out.isnan().nonzero().tolist() == [[0, 0, 0, 3]]
    assert oracle.relative_error(out[1], exact[1]) < torch.finfo(torch.bfloat16).eps


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("place", [REFERENCE, place("cpu", "cpu"), HOPPER])
def test_a_growing_fp8_cache_is_served_by_one_plan(place, padded, plans):
    case = Fp8Case(1, 512, batch=2, heads=4, kv_heads=2, size=128, **place)
    given, real = case.arguments()[0], case.tensors(torch.float64)[0]
    for keys in (300, 257, 301, 512):
        options = {"key_mask": noise(2, keys).to(case.device) > -1} if padded else {}
        ours, exact = (
            {**x, "k": x["k"][:, :keys], "v": x["v"][:, :keys], **options} for x in (given, real)
        )
        out = ringlet.attention(**ours, backend=case.backend)
        assert oracle.relative_error(out, oracle.attention(**exact)[0]) < torch.finfo(out.dtype).eps
    assert len({id(plan) for plan in plans}) == 1
    with pytest.raises(ValueError, match="v_descale"):
        ringlet.attention(**ours | {"v_descale": given["v_descale"][:, :1]}, backend=case.backend)


@KINDS
@pytest.mark.parametrize("option", ["full", "sinks", "window", "key_mask", "packed_cross"])
@PLACES
def test_unified_zigzag(place, option, kind):
    case = kind(**OPTIONS[option], **place, size=128, order="zigzag", backward=False)
    case.check(simulate(case.run, ring=3, ulysses=2))


@pytest.mark.parametrize("place", [place("cpu", "cpu"), place("cudnn", "cuda")])
def test_other_backends_get_dequantized_input(place):
    Fp8Case(**OPTIONS["causal"], **place).check()
    case = QuantizedCase(**OPTIONS["causal"], **place, size=72)
    case.check(simulate(case.run, ring=2))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@PLACES
def test_gradients_of_a_quantized_call(place, dtype):
    QuantizedCase(**OPTIONS["sinks"], **place | {"dtype": dtype}).check()


@settings(max_examples=30)
@given(cases(), DEGREES, st.sampled_from(["ring", "allgather"]))
def test_fp8_under_any_strategy(case, degrees, rotate_method):
    case = converted(case, Fp8Case, dtype=torch.bfloat16, backward=False)
    case.check(simulate(case.run, *degrees, rotate_method))


@settings(max_examples=30)
@given(cases(), DEGREES, st.sampled_from(["ring", "allgather"]))
def test_quantize_under_any_strategy(case, degrees, rotate_method):
    case = converted(case, QuantizedCase, size=32, value_size=24, backward=False)
    case.check(simulate(case.run, *degrees, rotate_method))


def both_ways(q, k, v, backend, **options):
    """The output from `quantize`, and from FP8 with one descale for each tensor."""
    yield ringlet.attention(q, k, v, quantize="always", backend=backend, **options)
    descales = [x.float().abs().nan_to_num(0).max().clamp(min=1e-9) / 448 for x in (q, k, v)]
    stored = [(x.float() / descale).to(FP8) for x, descale in zip((q, k, v), descales, strict=True)]
    options |= dict(zip(("q_descale", "k_descale", "v_descale"), descales, strict=True))
    yield ringlet.attention(*stored, backend=backend, **options)


@pytest.mark.parametrize("tokens", [9, 700])
@pytest.mark.parametrize("value", [0, 1e3, 1e5])
@PLACES
def test_a_constant_value_returns_beside_a_huge_channel_of_keys(place, value, tokens):
    q, k = noise(2, 1, tokens, 2, 64).to(place["device"], torch.bfloat16)
    for _ in range(2):
        for out in both_ways(q, k, torch.full_like(k, value), place["backend"]):
            torch.testing.assert_close(out, torch.full_like(out, value), rtol=0.02, atol=0)
        k[..., 5] *= 100


@PLACES
def test_padding_changes_nothing(place):
    q, k, v = noise(3, 2, 300, 2, 128).to(place["device"], torch.bfloat16)
    key_mask = (noise(2, 300, seed=1) > -1).to(q.device)
    results = []
    for padding in (0.5, math.nan):
        padded = (x.masked_fill(~key_mask[:, :, None, None], padding) for x in (k, v))
        results.append([*both_ways(q, *padded, place["backend"], key_mask=key_mask)])
    # NaN in v sends `hopper` to its second pass, whose exponential is exact.
    for clean, dirty in zip(*results, strict=True):
        assert oracle.relative_error(dirty, clean.double()) < 0.025

    cuts = offsets(0, 100, 290).to(q.device)
    packed = [x[0].clone() for x in (q, k, v)]
    for x in packed:
        x[290:] = math.nan
    for out in both_ways(*packed, place["backend"], layout="thd", cu_seqlens_q=cuts):
        assert out.isfinite().all() and not out[290:].any()


@pytest.mark.parametrize("name", "qkv")
@PLACES
def test_nan_in_real_input_is_not_hidden(place, name):
    given = dict(
        zip("qkv", noise(3, 1, 300, 2, 128).to(place["device"], torch.bfloat16), strict=True)
    )
    given[name][0, 200, 0, 3] = math.nan
    for out in both_ways(**given, backend=place["backend"]):
        assert out[0, 200, 0].isnan().any() and out[0, :, 1].isfinite().all()


@GPU
@pytest.mark.parametrize("logit", [-3000, -300, -120, 40, 120, 300, 350, 3000])
def test_one_far_logit_does_not_wrap_round(logit):
    q, k, v = noise(3, 1, 1500, 2, 128).cuda()
    q[..., 0], k[..., 0] = 11.3, 0
    k[:, 1201, :, 0] = logit
    # Rounding such keys costs more than the exponential may, so the oracle gets the rounded ones.
    quantized = (
        quantization.quantize(q.bfloat16(), "q"),
        quantization.quantize(k.bfloat16(), "k", grouped=True),
    )
    rounded = [quantization.dequantize(x, 128, torch.float32).double() for x in quantized]
    exact = oracle.attention(*rounded, v.double())[0]
    out = Hopper().forward(*quantized, v.bfloat16(), Call(scale=128**-0.5, keys_are_grouped=True))[
        0
    ]
    assert oracle.relative_error(out, exact) < 0.03


@GPU
@pytest.mark.parametrize("role", "qkv")
def test_the_quantizing_kernel_agrees_with_plain_pytorch(role):
    x, centre = (
        noise(2, 301, 4, 72).half(),
        None if role == "v" else noise(2, 2 if role == "q" else 4, 72).half(),
    )
    plain = quantization.quantize(x, role, centre)
    fused = quantization.quantize(x.cuda(), role, None if centre is None else centre.cuda()).cpu()
    assert (plain[..., :80].int() - fused[..., :80]).abs().max() <= 1
    tails = (code[..., 80:].view(torch.float32) for code in (fused, plain))
    torch.testing.assert_close(*tails, rtol=1e-4, atol=1e-4)


@GPU
def test_the_error_is_flat_in_the_length():
    errors = []
    for keys in (1024, 131072):
        q = noise(1, 256, 2, 128).cuda().bfloat16()
        k, v = noise(2, 1, keys, 2, 128, seed=1).cuda().bfloat16()
        for values in (v, v + 1):  # An accumulator that drops bits shows on the second.
            exact = oracle.attention(q.double(), k.double(), values.double())[0]
            errors.append(
                [oracle.relative_error(x, exact) for x in both_ways(q, k, values, "hopper")]
            )
    short, long = torch.tensor(errors).chunk(2)
    assert (long < 1.2 * short).all()


@pytest.mark.parametrize("model", ["bert", "smollm2"])
@PLACES
def test_quantize_has_under_half_the_error_of_fp8_on_real_activations(place, model, cache):
    errors, causal = [], model == "smollm2"
    for qkv in layers_of(model, cache, place["device"], torch.bfloat16)[::2]:
        exact = oracle.attention(*(x.double() for x in qkv), causal=causal)[0]
        outs = both_ways(*qkv, place["backend"], causal=causal)
        errors.append([oracle.relative_error(out, exact) for out in outs])
    quantized, fp8 = torch.tensor(errors).mean(0)
    assert 0.003 < quantized < fp8 / 2


@pytest.mark.parametrize("place", [place("auto", "cpu"), HOPPER])
def test_a_problem_too_small_to_gain_stays_exact(place):
    q, k, v = noise(3, 1, 300, 2, 128).to(place["device"], torch.bfloat16)
    outs = [
        ringlet.attention(q, k, v, quantize=on, backend=place["backend"]) for on in (False, True)
    ]
    assert outs[0].equal(outs[1])


@pytest.mark.parametrize("degrees", [(4, 1, "ring"), (4, 1, "allgather"), (1, 4, "ring")], ids=str)
def test_about_half_the_bytes_travel(degrees):
    def bytes_sent(dtype, **options):
        def on_rank(mesh):
            x = noise(1, 256, 4, 128).to(dtype)
            ringlet.attention(x, x, x, sharding=ringlet.Sharding(mesh, 1024), **options)
            return mesh.ring.bytes_sent + mesh.ulysses.bytes_sent

        output = 256 * 4 * 128 * 2 * (degrees[1] > 1)  # Ulysses returns it in 16 bits.
        return simulate(on_rank, *degrees)[0] - output

    whole = bytes_sent(torch.bfloat16)
    assert bytes_sent(FP8) == whole / 2
    assert bytes_sent(torch.bfloat16, quantize=True) < 0.58 * whole


@PLACES
def test_both_compile(place):
    q, k, v = noise(3, 1, 200, 2, 64).to(place["device"], torch.bfloat16)
    torch.compiler.reset()
    compiled = torch.compile(ringlet.attention, fullgraph=True, backend="aot_eager")
    for qkv, options in [
        ((q, k, v), {"quantize": "always"}),
        ([x.to(FP8) for x in (q, k, v)], {"k_descale": q.new_full((), 0.5)}),
    ]:
        options["backend"] = place["backend"]
        assert compiled(*qkv, **options).equal(ringlet.attention(*qkv, **options))


@GPU
@KINDS
def test_input_and_descales_may_change_between_replays(kind):
    case = kind(**OPTIONS["causal"], device="cuda", dtype=torch.bfloat16, backward=False)
    given = case.arguments()[0]
    first = ringlet.attention(**given)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = ringlet.attention(**given)
    for name in ("q_descale", "k_descale", "v_descale") if kind is Fp8Case else "qkv":
        given[name].mul_(1.5)
    graph.replay()
    assert out.equal(ringlet.attention(**given)) and not out.equal(first)
