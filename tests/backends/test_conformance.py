"""Every backend honours each option or refuses it."""

import math

import pytest
import torch

import ringlet
from ringlet import conformance
from ringlet.backends.registry import BACKENDS
from tests.support import oracle
from tests.support.cases import ALL_BACKENDS, Case, each_option, noise, probe
from tests.support.threads import simulate

OPTIONS = each_option()
_CAUSAL = {"full", "scale", "gqa", "lse", "causal", "sinks", "more_keys", "more_queries"}
HONOURED = {
    "reference": set(OPTIONS),
    "triton": set(OPTIONS),
    "hopper": set(OPTIONS),
    "cpu": _CAUSAL | {"key_mask", "bool_mask", "block_mask"},
    "cudnn": _CAUSAL | {"key_mask", "bool_mask"},
    "torch_flash": _CAUSAL | {"window"},
    "torch_efficient": _CAUSAL | {"value_size", "key_mask", "bool_mask", "added_mask"},
}


@pytest.mark.parametrize("option", OPTIONS)
@pytest.mark.parametrize("place", ALL_BACKENDS)
def test_an_option_is_honoured_or_refused(place, option):
    case = Case(**OPTIONS[option], **place)
    if option in HONOURED[case.backend]:
        case.check()
    else:
        named = "causal|window|[mM]ask|softcap|dropout_p|packed|v's head size"
        with pytest.raises(ringlet.UnsupportedError, match=f"'{case.backend}'.*({named})"):
            case.run()


@pytest.mark.parametrize("place", ALL_BACKENDS)
def test_the_suite_that_users_run(place):
    if place["backend"] == "triton" and place["device"] == "cpu":
        pytest.skip("Triton's interpreter would take minutes")
    report = conformance.check(place["backend"], place["device"], place["dtype"])
    assert report.passed, report
    assert not report.refused or place["backend"] not in ("reference", "triton")


@pytest.mark.parametrize("layout", ["bshd", "bhsd", "sbhd"])
@pytest.mark.parametrize("place", ALL_BACKENDS)
def test_heads_and_tokens_are_not_swapped(place, layout):
    Case(queries=8, heads=8, layout=layout, **place).check()


@pytest.mark.parametrize("place", ALL_BACKENDS)
def test_the_lse_is_natural_fp32_and_of_one_shape(place):
    k = noise(1, 100, 2, 64).to(place["device"], place["dtype"])
    q = torch.zeros_like(k[:, :7])
    _, lse = ringlet.attention(q, k, k, return_lse=True, backend=place["backend"])
    torch.testing.assert_close(lse.cpu(), torch.full((1, 2, 7), math.log(100)))


@pytest.mark.parametrize("place", ALL_BACKENDS)
def test_an_additive_mask_keeps_its_meaning(place):
    mask = torch.tensor([0, -1, -10000, -math.inf])
    if place["backend"] in ("hopper", "cudnn", "torch_efficient"):  # They take no wider one.
        mask = mask.to(place["dtype"])
    if "mask" not in BACKENDS[place["backend"]].features:
        with pytest.raises(ringlet.UnsupportedError, match="mask"):
            probe(3, 4, mask=mask, **place)
        return
    expected = torch.tensor([0.731, 0.269, 0, 0]).expand(2, 3, 4)
    torch.testing.assert_close(probe(3, 4, mask=mask, **place), expected, atol=3e-3, rtol=0)


@pytest.mark.parametrize(("keys", "seen"), [(5, [4, 5]), (5, [5]), (2, [0, 0, 0, 1, 2])])
@pytest.mark.parametrize("place", ALL_BACKENDS)
def test_causal_is_aligned_bottom_right(place, keys, seen):
    weights = probe(len(seen), keys, causal=True, **place)
    assert (weights[0] > 0).tolist() == [[key < n for key in range(keys)] for n in seen]


@pytest.mark.parametrize("place", ALL_BACKENDS)
def test_any_strides(place):
    case = Case(queries=40, batch=2, **place)
    given, dout, _ = case.tensors(case.dtype)
    q = given["q"].mT.contiguous().mT
    k = torch.nn.functional.pad(given["k"], (3, 2))[..., 3:-2]
    v = given["v"].permute(2, 1, 0, 3).contiguous().permute(2, 1, 0, 3)
    actual = {"out": ringlet.attention(q, k, v, backend=case.backend)}
    actual["out"].backward(dout.mT.contiguous().mT)
    actual |= {f"d{name}": given[name].grad for name in "qkv"}
    exact, plain = case.expected(), case.expected(case.dtype)
    for name, x in actual.items():
        oracle.assert_accurate(x, exact[name], plain[name], name)


@pytest.mark.parametrize("place", ALL_BACKENDS)
def test_shards_of_one_token_or_none(place):
    if place["backend"] == "triton" and place["device"] == "cpu":
        pytest.skip("Triton's interpreter isn't thread-safe; real ranks cover this")
    case = Case(queries=3, batch=2, heads=4, **place)
    case.check(simulate(case.run, ring=4))
