"""The Hopper kernels' options and gradients, over ranges with inner, edge and skipped steps."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import ringlet
from tests.support import oracle
from tests.support.cases import GPU, ON_HOPPER, Case, each_option, noise, offsets
from tests.support.threads import simulate

pytestmark = [GPU, pytest.mark.usefixtures("poisoned")]


def options_for(tokens):
    cases = each_option(tokens)
    everything = cases["everything"]["options"]
    del everything["mask"], cases["added_mask"]  # test_hopper_bias.py has those.
    for name in ("bool_mask", "block_mask", "mask_mod"):
        options = everything | cases[name]["options"]
        cases[f"everything_and_{name}"] = cases["everything"] | {"options": options}
    gaps = torch.ones(2, tokens, dtype=torch.bool)
    gaps[0, :130] = gaps[0, 200 : tokens - 150] = gaps[1, 3::50] = gaps[1, tokens - 260 :] = False
    return cases | {"key_mask": cases["full"] | {"options": {"key_mask": gaps}}}


OPTIONS = options_for(777)


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("size", [64, 128, 256])
@pytest.mark.parametrize("option", OPTIONS)
def test_each_option(option, size, deterministic):
    Case(**OPTIONS[option], **ON_HOPPER, size=size, deterministic=deterministic).check()


@pytest.mark.parametrize("option", ["full", "window", "packed", "everything"])
def test_fp16(option):
    Case(**OPTIONS[option], **ON_HOPPER | {"dtype": torch.float16}, size=128).check()


@pytest.mark.parametrize(
    "sizes",
    [(8, 8), (40, 64), (72, 72), (96, 24), (24, 88), (104, 104), (136, 72), (64, 160), (64, 248)],
    ids=str,
)
def test_head_sizes_that_do_not_fill_a_tile(sizes):
    shape = {"size": sizes[0], "value_size": sizes[1]}
    for option in ("gqa", "causal"):
        Case(**OPTIONS[option], **ON_HOPPER, **shape).check()


IN_PANELS = [(80, 80), (96, 96), (192, 128), (192, 192)]


@pytest.mark.parametrize("sizes", IN_PANELS, ids=str)
@pytest.mark.parametrize(
    ("option", "more"),
    [
        ("full", {"queries": 1100, "heads": 48, "kv_heads": 24}),  # three warpgroups, and Stream-K
        ("full", {"queries": 1, "keys": 5003}),
        ("causal", {"dtype": torch.float16, "deterministic": True}),
        ("packed", {}),
        ("everything_and_block_mask", {}),
    ],
    ids=["many tiles", "split", "fp16", "packed", "everything"],
)
def test_tiles_in_panels(sizes, option, more):
    Case(**OPTIONS[option] | ON_HOPPER | more, size=sizes[0], value_size=sizes[1]).check()


@pytest.mark.parametrize("sizes", [(80, 80), (192, 128)], ids=str)
def test_panels_in_a_ring(sizes):
    shape = {"queries": 2300, "size": sizes[0], "value_size": sizes[1]}
    case = Case(**OPTIONS["full"] | shape, **ON_HOPPER)
    case.check(simulate(case.run, ring=2))


LENGTHS = st.integers(2, 700) | st.sampled_from([63, 64, 65, 127, 128, 129, 192, 256])
SIDE = st.none() | st.integers(0, 400)


@settings(max_examples=40)
@given(
    LENGTHS,
    LENGTHS,
    SIDE,
    SIDE,
    st.sampled_from([64, 128, 256]),
    st.sampled_from([1, 3]),
    st.booleans(),
)
def test_any_band(queries, keys, left, right, size, kv_heads, deterministic):
    shape = {"batch": 2, "heads": 3, "kv_heads": kv_heads, "size": size}
    options = {"window": (left if right or left else 1, right)}
    Case(queries, keys, **shape, options=options, deterministic=deterministic, **ON_HOPPER).check()


@pytest.mark.parametrize(
    ("option", "size"),
    [("causal", 128), ("key_mask", 128), ("packed", 128), ("sinks", 128), ("causal", 256)],
)
def test_more_tiles_than_sms(option, size):
    arguments = options_for(1500)[option] | {"heads": 48, "kv_heads": 24, "size": size}
    if option == "sinks":
        arguments["options"] = {"sinks": noise(48)}
    Case(**arguments, **ON_HOPPER).check()


@pytest.mark.parametrize("queries", [1, 70])
@pytest.mark.parametrize("option", ["full", "window", "key_mask", "sinks", "dropout"])
def test_few_queries_split_along_the_keys(option, queries):
    shape = {"queries": queries, "keys": 5003, "kv_heads": 2, "size": 128}
    Case(**options_for(5003)[option] | shape, **ON_HOPPER).check()


@pytest.mark.parametrize("option", ["window", "packed_cross", "key_mask", "dropout", "everything"])
def test_blocks_at_odd_global_positions(option):
    case = Case(**OPTIONS[option], **ON_HOPPER, size=128, order="zigzag")
    case.check(simulate(case.run, ring=3))


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("sizes", [(128, 128), (192, 128), (256, 256)], ids=str)
@pytest.mark.parametrize("option", ["key_mask", "packed"])
def test_nan_in_padding_stays_out(option, sizes, deterministic):
    arguments = dict(OPTIONS[option])
    if option == "packed":
        arguments["options"] = {"cu_seqlens_q": offsets(0, 3, 300, 601)}
    case = Case(**arguments, **ON_HOPPER, size=sizes[0], value_size=sizes[1])
    given, dout, _ = case.tensors(case.dtype)
    shown = given.get("key_mask", torch.arange(777, device="cuda")[None] < 601)[:, :, None, None]
    for x in [given["k"], given["v"], *([given["q"], dout] if option == "packed" else [])]:
        x.detach().masked_fill_(~shown, math.nan)
    qkv = [given.pop(name) for name in "qkv"]
    tensors, layout = ([x[0] for x in qkv], "thd") if option == "packed" else (qkv, "bshd")
    out = ringlet.attention(
        *tensors, **given, layout=layout, deterministic=deterministic, backend="hopper"
    )
    results = out.view_as(dout), *torch.autograd.grad(out, qkv, dout.view_as(out))
    exact, plain = case.expected(), case.expected(case.dtype)
    for name, x in zip(["out", "dq", "dk", "dv"], results, strict=True):
        oracle.assert_accurate(x, exact[name], plain[name], name)


def test_gradients_past_2_to_the_31():
    x = torch.randn(2**14 + 2**10, 128, 8, 128, device="cuda", dtype=torch.bfloat16)

    def last_results(attend, x):
        qkv = [x.detach().requires_grad_() for _ in range(3)]
        out = attend(*qkv, scale=0.02, causal=True)[0]
        return [y[-2:].clone() for y in (out, *torch.autograd.grad(out, qkv, x.flip(1)))]

    actual = last_results(lambda *qkv, **o: ringlet.attention(*qkv, **o, return_lse=True), x)
    exact, plain = (last_results(oracle.attention, y) for y in (x[-2:].double(), x[-2:]))
    for results in zip(actual, exact, plain, strict=True):
        oracle.assert_accurate(*results)


@pytest.mark.parametrize("option", ["gqa", "packed", "everything"])
def test_a_thousand_deterministic_repeats_give_the_same_bits(option):
    arguments = OPTIONS[option] | {"heads": 32, "size": 128}
    given, dout, _ = Case(**arguments, **ON_HOPPER).tensors(torch.bfloat16)
    given.pop("sinks", None)
    qkv = [given.pop(name) for name in "qkv"]
    if option == "packed":
        qkv, dout, given["layout"] = [x[0] for x in qkv], dout[0], "thd"

    def results():
        out = ringlet.attention(*qkv, **given, deterministic=True, backend="hopper")
        return torch.cat(
            [x.flatten() for x in (out.detach(), *torch.autograd.grad(out, qkv, dout))]
        )

    first = results()
    assert torch.stack([(results() == first).all() for _ in range(1000)]).all()
