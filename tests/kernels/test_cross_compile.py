"""Our kernels compile for each GPU that they are meant for. That needs no GPU."""

import json
import os
import subprocess
import sys

import pytest

pytest.importorskip("triton")


def compiled(family, target):
    command = [sys.executable, "-m", "tests.kernels.cross_compile", family, target]
    switches = {"TRITON_INTERPRET": "0", "TRITON_DISABLE_LINE_INFO": "1"}  # That saves a tenth.
    printed = subprocess.check_output(command, env=os.environ | switches)
    return [json.loads(line) for line in printed.splitlines()]


def test_hopper_compiles_and_fits_an_sm():
    kernels = compiled("hopper", "sm_90")
    assert len(kernels) == 25
    assert all(kernel["shared"] <= 227 * 1024 for kernel in kernels)
    for kernel in [kernel for kernel in kernels if "paired=True" in kernel["variant"]]:
        assert kernel["shared"] <= 113 * 1024 and kernel["reg"] <= 128, kernel
    # Barriers come last in shared memory, unless one is unused: see `pipeline.open_pipeline`.
    for kernel in [kernel for kernel in kernels if "barriers" in kernel]:
        assert kernel["uses_tensor_cores"] and not kernel["is_serialized"], kernel
        assert len(set(kernel["barriers"])) == len(kernel["barriers"]), kernel
        # After them, three warpgroups under Stream-K have scratch for Note [Steep rows].
        scratch = 256 * all(x in kernel["variant"] for x in ("groups=3", "plain=True"))
        assert kernel["shared"] - kernel["barriers"][0] <= 512 + scratch, kernel
    usual = [kernel for kernel in kernels if "softcap=True" not in kernel["variant"]]
    assert all(kernel["stack"] <= 128 for kernel in usual)  # With every option at once, they spill.


OTHERS = [pytest.param(x, marks=pytest.mark.other_gpus) for x in ("sm_80", "sm_100", "gfx942")]


@pytest.mark.parametrize("target", ["sm_90", *OTHERS])
def test_portable_compiles(target):
    kernels = compiled("portable", target)
    assert len(kernels) == 7
    assert {kernel["target"] for kernel in kernels} == {target}
    in_16_bits = [kernel for kernel in kernels if "float16" in kernel["variant"]]
    assert len(in_16_bits) == 5 and all(kernel["uses_tensor_cores"] for kernel in in_16_bits)
