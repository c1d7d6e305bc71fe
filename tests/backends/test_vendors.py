"""The vendors' adapters on stand-ins, which are strict about the vendors' conventions."""

import contextlib
import math
import sys
from dataclasses import replace

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import ringlet
from ringlet import conformance
from ringlet.backends.registry import BACKENDS
from ringlet.backends.vendors import Hub, npu
from ringlet.cli.check import strategies_for
from tests.standins import STANDINS, core, on_the_cpu, standing_in
from tests.support import oracle
from tests.support.cases import Case, combine, noise, offsets
from tests.support.strategies import cases
from tests.support.threads import simulate

ADDED = {"added_mask", "hard_added_mask", "key_bias"}
MASKS = ADDED | {"key_mask", "bool_mask", "block_mask"}
FP8 = {"fp8", "fp8_causal", "fp8_packed"}  # On the CPU it is dequantized to fp32.
BANDS = {"window", "window_open_right", "packed", "packed_causal", "packed_window", "packed_cross"}
REFUSED = {
    "flash2": MASKS | FP8 | {"dropout", "value_size"},
    "flash3": MASKS | {"dropout"},
    "flash4": MASKS | FP8 | {"dropout"},
    "npu": ADDED | {"block_mask", "dropout", "softcap", "value_size", "deterministic backward"},
    "sage2": MASKS | FP8 | BANDS | {"dropout", "softcap", "value_size"},
}
REFUSED["sage1"] = REFUSED["sage2"] | {"lse", "sinks"}
NOT_IN_A_RING = {"packed_window", "packed_cross"}
X = noise(1, 9, 2, 64).bfloat16()


def assert_as_expected(report, standin, strategy=None):
    assert not report.wrong, report
    refused = REFUSED[standin]
    if standin.startswith("flash") and strategy not in (None, "Ulysses"):
        refused = refused | NOT_IN_A_RING
    expected = {
        label
        for label in [*report.right, *report.refused]
        if {label, label.split()[0]} & refused
        or (standin.startswith("sage") and "backward" in label)
        or (standin == "sage1" and strategy in ("ring", "unified"))
    }
    assert set(report.refused) == expected


@pytest.mark.parametrize(("name", "standin"), [*STANDINS.items(), ("sage", "sage1")])
def test_the_suite_on_one_device(name, standin):
    some = ["gqa", "causal", "packed", "fp8"] if "hub" in name else None  # It is the same adapter.
    with standing_in(name, standin):
        assert_as_expected(conformance.check(name, "cpu", cases=some), standin)


def check_on_rank(name, standin, config):
    some = ["gqa", "lse", "causal", "causal_zigzag", "causal_more_keys", "window", "key_mask"]
    some += ["packed", "packed_causal", "packed_window", "fp8_packed", "window_open_left"]
    with standing_in(name, standin):
        return conformance.check(name, "cpu", config=config, cases=some)


@pytest.mark.parametrize(
    ("standin", "strategy"),
    [
        *((standin, "unified") for standin in ("flash2", "flash3", "npu", "sage1", "sage2")),
        *((standin, "allgather") for standin in ("flash2", "npu", "sage1", "sage2")),
        *((standin, "Ulysses") for standin in ("flash2", "sage1")),
    ],
)
def test_the_suite_across_ranks(ranks, standin, strategy):
    name = "sage" if standin.startswith("sage") else standin
    report = ranks(4).run(check_on_rank, name, standin, strategies_for(4)[strategy])[0]
    assert_as_expected(report, standin, strategy)


@settings(max_examples=80)
@given(
    st.sampled_from(["flash2", "flash3", "flash4", "npu"]),
    cases(most_heads=4),
    st.sampled_from([(1, 1), (1, 3), (2, 1), (3, 1), (2, 2), (3, 1, "allgather")]),
)
def test_any_call_is_right_or_refused(name, case, strategy):
    lacking = ["dropout_p", "seed", *(["softcap"] if name == "npu" else ["mask", "key_mask"])]
    options = {key: value for key, value in case.options.items() if key not in lacking}
    place = {"backend": name, "dtype": torch.float16, "deterministic": False}
    case = replace(case, options=options, value_size=8, **place)
    with standing_in(name) as (patch, _):
        patch.setattr(npu, "_ROWS", 5)
        try:
            actual = combine(simulate(case.run, *strategy))
        except ringlet.UnsupportedError:
            assume(False)
    torch.testing.assert_close(actual, case.expected(), rtol=0.01, atol=0.02)


@pytest.mark.parametrize("name", ["flash2", "npu"])
def test_nan_in_padding_stays_out(name):
    qkv = noise(3, 40, 2, 64).bfloat16()
    qkv[:, 37:] = math.nan
    with standing_in(name):
        options = {"layout": "thd", "cu_seqlens_q": offsets(0, 10, 10, 37), "backend": name}
        out = ringlet.attention(*qkv.requires_grad_(), **options)
        out.backward(qkv[0].detach())
    for x in (out, *qkv.grad):
        assert x.isfinite().all() and not x[37:].any()


@pytest.mark.parametrize("standin", ["sage1", "sage2"])
def test_sage_survives_huge_values_and_far_keys(standin):
    q, k = noise(2, 1, 77, 2, 64).bfloat16()
    k, v = k + 20, (noise(1, 77, 2, 64, seed=1) * 1e6).bfloat16()
    with standing_in("sage", standin):
        out = ringlet.attention(q, k, v, backend="sage")
    assert (
        oracle.relative_error(out, oracle.attention(q.double(), k.double(), v.double())[0]) < 0.02
    )


def test_sage_1_names_the_strategies_that_it_serves():
    case = Case(backend="sage", dtype=torch.bfloat16, backward=False)
    with (
        standing_in("sage", "sage1"),
        pytest.raises(ringlet.UnsupportedError, match=r"Ulysses or .*allgather"),
    ):
        simulate(case.run, ring=2)


@pytest.mark.parametrize("name", ["flash2", "flash3", "flash4", "sage", "npu"])
def test_a_missing_package_says_how_to_install_it(name):
    with on_the_cpu(name) as patch:
        for module in BACKENDS[name].source.modules:
            patch.setitem(sys.modules, module, None)
        with pytest.raises(ringlet.UnsupportedError, match=r"doesn't load.*(install|build)"):
            ringlet.attention(X, X, X, backend=name)


def test_a_cut_down_build_says_what_it_lacks():
    with standing_in("flash3") as (patch, module):
        patch.setattr(module, "DISABLED", {"local", "backward"})
        Case(
            queries=70,
            keys=30,
            options={"window": (None, 7)},
            backend="flash3",
            dtype=torch.bfloat16,
            backward=False,
        ).check()
        with pytest.raises(ringlet.UnsupportedError, match=r"window.*local attention.*build the"):
            ringlet.attention(X, X, X, window=(2, 0), backend="flash3")
        with pytest.raises(ringlet.UnsupportedError, match=r"gradients.*support backward"):
            ringlet.attention(X.clone().requires_grad_(), X, X, backend="flash3")


def test_an_old_build_says_what_to_upgrade_to():
    def takes_a_tuple(q, k, v, dropout_p, softmax_scale, causal, window_size, softcap): ...

    with standing_in("flash2") as (patch, module):
        patch.setattr(module, "_flash_attn_forward", takes_a_tuple)
        with pytest.raises(ringlet.UnsupportedError, match=r"window_size_left.*flash-attn>=2.7"):
            ringlet.attention(X, X, X, backend="flash2")


def test_a_build_that_ignores_descales_is_caught():
    with standing_in("flash3") as (patch, module):
        patch.setattr(module, "_real", lambda x, *_: x.float())
        with pytest.raises(ringlet.UnsupportedError, match=r"is off by .* FP8 with descales"):
            ringlet.attention(*[X.to(torch.float8_e4m3fn)] * 3, backend="flash3")


def test_auto_takes_an_npu_but_never_sage_or_the_hub():
    with standing_in("npu"):
        assert ringlet.explain(X, X, X).backend == "npu"
    with standing_in("sage"), on_the_cpu("flash_hub") as patch:
        patch.setattr("kernels.get_kernel", lambda *_, **__: pytest.fail("It downloads."))
        reasons = ringlet.explain(X, X, X).passed_over
        assert reasons["sage"] == reasons["flash_hub"] == "it runs only when named"


@pytest.mark.parametrize("name", ["flash_hub", "_flash_3_hub", "sage_hub"])
def test_the_hub_versions_are_those_of_diffusers(name):
    dispatch = pytest.importorskip("diffusers.models.attention_dispatch")
    if not sys.modules["diffusers"].__version__.startswith("0.43."):
        pytest.skip("each release of diffusers has its own")
    theirs = dispatch._HUB_KERNELS_REGISTRY[dispatch.AttentionBackendName(name)]
    ours = BACKENDS[name].source
    assert (ours.repository, ours.version) == (theirs.repo_id, theirs.version)


@pytest.mark.parametrize(
    ("name", "earlier"),
    [
        ("flash_hub", Hub("kernels-community/flash-attn2", 3, "flash_attn_interface")),
        ("sage_hub", Hub("kernels-community/sage-attention", 2)),
    ],
)
def test_a_machine_with_only_the_earlier_hub_kernel_still_works(name, earlier):
    with standing_in(name, source=earlier):
        assert conformance.check(name, "cpu", cases=["causal"]).passed


@pytest.mark.parametrize("name", ["flash4", "sage", "npu"])
def test_a_vendors_kernel_runs_on_its_inputs_device_and_leaves_the_current_one(name):
    current, seen = [0], []

    @contextlib.contextmanager
    def device_index(index):
        before, current[0] = current[0], index
        yield
        current[0] = before

    def like_sage(kernel):
        def launch(*arguments):
            seen.append(current[0])
            current[0] = 1
            return kernel(*arguments)

        return launch

    with standing_in(name) as (patch, _):
        patch.setattr(torch.Tensor, "get_device", lambda _: 1)
        patch.setattr(torch.accelerator, "current_device_index", lambda: current[0])
        patch.setattr(torch.accelerator, "device_index", device_index)
        for direction in ("forward", "backward"):
            patch.setattr(core, direction, like_sage(getattr(core, direction)))
        assert conformance.check(name, "cpu", cases=["causal"]).passed
    assert set(seen) == {1} and current == [0]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"causal": True},
        {"window": (30, 4)},
        {"causal": True, "key_mask": torch.arange(50)[None] >= 35},
        {"cu_seqlens_q": offsets(0, 3, 40), "cu_seqlens_k": offsets(0, 2, 48)},
    ],
    ids=lambda options: "+".join(options),
)
def test_an_npu_gets_no_more_tokens_in_a_call_than_it_takes(options):
    case = Case(queries=41, keys=50, size=16, options=options, backend="npu")
    with standing_in("npu") as (patch, module):
        patch.setattr(module, "LONGEST", 16)
        for limit in ("_LONGEST", "_ROWS"):
            patch.setattr(npu, limit, 16, raising=False)
        patch.setattr(BACKENDS["npu"], "why_it_fails", lambda _: None)  # It would take 169 calls.
        case.check()


def test_decoding_on_an_npu_goes_on_past_its_longest_call():
    q, k, v = noise(3, 1, 16, 2, 16)
    with standing_in("npu") as (patch, module):
        ringlet.attention(q[:, :1], k[:, :9], v[:, :9])  # Its plan serves up to 16 keys.
        patch.setattr(module, "LONGEST", 12)
        patch.setattr(npu, "_LONGEST", 12, raising=False)
        out = ringlet.attention(q[:, :1], k, v)
    torch.testing.assert_close(out, oracle.attention(q[:, :1], k, v)[0])


def test_an_unreachable_hub_says_so(tmp_path):
    with on_the_cpu("_flash_3_hub") as patch:
        patch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        patch.setenv("KERNELS_CACHE", str(tmp_path))
        with pytest.raises(
            ringlet.UnsupportedError, match=r"flash-attn3.*out of reach.*LOCAL_KERNELS"
        ):
            ringlet.attention(X, X, X, backend="_flash_3_hub")
