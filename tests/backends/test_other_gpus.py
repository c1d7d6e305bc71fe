"""The GPUs that Ringlet has never run on, with stand-ins for their properties and kernels."""

import contextlib
import importlib.metadata
import math
from dataclasses import replace

import pytest
import torch
import triton

import ringlet
from ringlet.backends import hopper, probe, registry
from tests.standins.machines import machine
from tests.support import oracle
from tests.support.cases import Case, noise, offsets
from tests.support.threads import simulate

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="it would hide the real GPU")

X = noise(1, 9, 2, 16).bfloat16()
CAUSAL = Case(queries=21, heads=4, kv_heads=2, size=16, options={"causal": True})


def check_output(q, k, v, **options):
    out = ringlet.attention(q, k, v, **options)
    options.pop("backend", None)
    exact, _ = oracle.attention(q.double(), k.double(), v.double(), **options)
    oracle.assert_accurate(out, exact, oracle.attention(q, k, v, **options)[0], "out")
    return out


@pytest.mark.parametrize(
    ("cudnn", "decoder"),
    [
        *((version, "torch_flash") for version in (91900, 92400, 92500)),
        *((version, "cudnn") for version in (91800, 92401, 92501)),
    ],
)
def test_a_b200_decodes_elsewhere_after_a_prefill_on_cudnn(cudnn, decoder, plans):
    q, k, v = noise(3, 2, 20, 2, 16).bfloat16()
    with machine("B200", cudnn):
        for queries, keys in [(2, 9), (1, 10), (1, 11), (1, 20), (3, 20)]:
            options = {"return_lse": True}
            out, _ = ringlet.attention(q[:, :queries], k[:, :keys], v[:, :keys], **options)
            exact, _ = oracle.attention(
                q[:, :queries].double(), *(x[:, :keys].double() for x in (k, v))
            )
            assert oracle.relative_error(out, exact) < 0.005
    assert [plan.backend.name for plan in plans] == ["cudnn", *[decoder] * 3, "cudnn"]


@pytest.mark.parametrize(("queries", "keys", "ring"), [(1, 9, 1), (1, 1, 1), (3, 3, 3), (5, 5, 2)])
def test_cudnn_is_right_on_blocks_of_one_row_on_a_b200(queries, keys, ring):
    case = replace(CAUSAL, queries=queries, keys=keys, backend="cudnn", dtype=torch.bfloat16)
    case = replace(case, order="zigzag")
    with machine("B200"):
        case.check(simulate(case.run, ring))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("gpu", ["T4", "V100"])
def test_a_gpu_before_ampere_gets_a_fused_kernel(gpu, dtype, plans):
    case = replace(CAUSAL, dtype=dtype, order="zigzag")
    with machine(gpu):
        case.check()
        case.check(simulate(case.run, ring=2))
    assert {plan.backend.name for plan in plans} == {"torch_efficient"}


@pytest.mark.parametrize(
    ("dtype", "options", "backend"),
    [
        (torch.bfloat16, {"causal": True}, "torch_flash"),
        (torch.float32, {"causal": True}, "torch_efficient"),
        (torch.bfloat16, {"window": (4, 2)}, "triton"),
    ],
)
def test_an_mi300_gets_torchs_kernels(dtype, options, backend, plans):
    case = replace(CAUSAL, keys=30, dtype=dtype, options=options)
    with machine("MI300"):
        case.check()
        case.check(simulate(case.run, ring=2))
    assert {plan.backend.name for plan in plans} == {backend}


@pytest.mark.parametrize("gpu", ["MI300", "T4"])
def test_an_lse_in_base_2_is_caught_though_the_caller_wants_none(gpu):
    with machine(gpu) as here:
        here.kernels.lse_base = 2
        assert "is off by" in ringlet.explain(X, X, X).passed_over["torch_efficient"]
        check_output(X[:, :4], X, X, causal=True)  # That is two blocks, merged.


@pytest.mark.parametrize("gpu", ["MI200", "MI300", "A100", "B200"])
def test_a_miscompiled_triton_kernel_is_passed_over(gpu):
    with machine(gpu) as here:
        working = here.triton.forward
        here.triton.forward = lambda q, k, v, call: working(q, k, v.flip(1), call)
        with pytest.raises(ringlet.UnsupportedError, match=r"is off by.*Use backend='reference'"):
            ringlet.attention(X, X, X, softcap=2.0, backend="triton")
        check_output(X, X, X, softcap=2.0, backend="reference")
        check_output(X, X, X, softcap=2.0)


def test_so_is_one_that_loses_only_the_gradient_of_a_mask():
    with machine("MI300") as here:
        working, bias = here.triton.backward, noise(9, 9).bfloat16().requires_grad_()
        here.triton.backward = lambda *x: working(*x[:-1], replace(x[-1], mask_grad=None))
        assert ringlet.explain(X, X, X, mask=bias).backend == "torch_efficient"
        assert ringlet.explain(X, X, X, mask=bias.detach()).backend == "triton"


def test_the_real_triton_kernel_passes_its_probe_with_every_option():
    from ringlet.kernels.portable import launch

    x, bias = X[0].half().requires_grad_(), noise(9, 9).half().requires_grad_()
    options = {"layout": "thd", "cu_seqlens_q": offsets(0, 9), "window": (3, 0), "mask": bias}
    options |= {"key_mask": torch.ones(1, 9, dtype=torch.bool), "softcap": 2.0, "dropout_p": 0.1}
    with machine("MI300") as here:
        here.triton.forward, here.triton.backward = launch.forward, launch.backward
        here.patch.setattr(torch.cuda, "device", lambda _: contextlib.nullcontext())
        assert ringlet.explain(x, x, x, **options).backend == "triton"
        assert [*probe._verdicts.values()] == [None]


def test_an_h100_probes_none_of_those():
    q = noise(1, 9, 2, 200).bfloat16().requires_grad_()
    with machine("H100"):
        for backend in ("triton", "torch_flash", "torch_efficient"):
            assert ringlet.explain(q, q, q, backend=backend).backend == backend
        assert not probe._verdicts


@pytest.mark.parametrize("gpu", ["RTX 4090", "RTX 5090"])
@pytest.mark.parametrize("fails", [True, False])
def test_training_at_head_size_200_is_tried_where_torch_refuses_it(gpu, fails, plans):
    case = Case(queries=5, size=200, dtype=torch.bfloat16)
    with machine(gpu) as here:
        here.kernels.lacks_shared_memory = fails
        case.check()
    assert (plans[0].backend.name == "torch_flash") != fails


@pytest.mark.parametrize("queries", [1, 23, 40])
def test_a_mac_gets_torchs_kernel_in_linear_memory(queries, plans):
    q, (k, v) = noise(2, queries, 4, 16).half(), noise(2, 2, 31, 2, 16, seed=1).half()
    key_mask = torch.arange(31) >= torch.tensor([[0], [20]])  # Some causal rows see nothing.
    cases = [{}, {"scale": 0.7}, {"causal": True}, {"window": (5, 2)}]
    cases += [{"key_mask": key_mask, "causal": True}, {"key_mask": key_mask}]
    with machine("Mac") as here:
        outs = [check_output(q, k, v, **options) for options in cases]
        assert {plan.backend.name for plan in plans} == {"torch_mps"}
        k[1, :20] = v[1, :20] = math.nan
        assert ringlet.attention(q, k, v, key_mask=key_mask).equal(outs[-1])

        here.patch.setattr("ringlet.backends.torch_mps._MOST_SCORES", 2 * 4 * 10 * 31)
        here.kernels.calls.clear()
        check_output(q, k.nan_to_num(), v.nan_to_num(), causal=True, key_mask=key_mask)
        assert len(here.kernels.calls) == math.ceil(min(queries, 31) / 10)
        check_output(q, k.nan_to_num(), v.nan_to_num(), window=(5, 2))


def test_a_mac_gets_the_lse_and_gradients_from_reference(plans):
    with machine("Mac"):
        CAUSAL.check()
        check_output(X, X, X, sinks=noise(2))
    assert {plan.backend.name for plan in plans} == {"reference"}


@pytest.mark.parametrize("tested", [True, False])
def test_without_a_c_compiler_triton_is_passed_over(tested, tmp_path):
    def create_driver():  # Triton's own error, from the first step of building a driver.
        return triton.runtime.build.compile_module_from_src("", "cuda_utils")

    with machine("H100") as here:
        here.patch.setattr(hopper._host(), "TESTED_ON_GPU", tested)
        here.patch.setattr(
            type(triton.runtime.driver), "default", property(lambda _: create_driver())
        )
        here.patch.setattr(triton.runtime.driver, "_active", None)
        here.patch.delenv("CC", raising=False)
        for variable in ("PATH", "TRITON_CACHE_DIR"):
            here.patch.setenv(variable, str(tmp_path))
        explanation = ringlet.explain(X, X, X)
        for name in ("hopper", "triton"):
            assert "Failed to find C compiler" in explanation.passed_over[name]
            assert "install a C compiler" in explanation.passed_over[name]
        check_output(X, X, X)
        check_output(X, X, X, softcap=2.0)


def test_no_advice_breaks_torchs_pin_of_triton():
    def missing():
        raise ModuleNotFoundError("No module named 'triton'", name="triton")

    with machine("H100") as here:
        here.patch.setattr(hopper._host(), "TESTED_ON_GPU", False)
        here.patch.setattr(hopper, "probe", lambda backend, problem, advice, *_: advice)
        reason = ringlet.explain(X, X, X).passed_over["hopper"]
        assert "install torch 2.11" in reason and "pip install triton" not in reason

        required = ["sympy>=1.13.3", 'triton~=3.8.0; platform_system == "Linux"']
        here.patch.setattr(importlib.metadata, "requires", lambda _: required)
        here.patch.setattr(hopper, "_host", missing)
        here.patch.setattr("ringlet.backends.portable._launcher", missing)
        for name in ("hopper", "triton"):
            assert "pip install 'triton~=3.8.0'" in registry.BACKENDS[name].why_unavailable()
