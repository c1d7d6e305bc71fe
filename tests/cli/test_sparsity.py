"""`--sparsity`, in `ringlet generate` and `ringlet bench`."""

import json
import os

import pytest
import torch

from ringlet.cli.generate.verify import Verification
from tests.cli.test_bench_and_info import ringlet, short_rounds  # noqa: F401
from tests.support.cases import GPU
from tests.support.generating import generate
from tests.support.sparse_models import WAN, long_input, routed, sparse, step

BACKEND = "hopper" if torch.cuda.is_available() else "cpu"  # A named one routes at any length.


def test_generate_verifies_an_exact_and_a_sparse_step(tmp_path):
    options = ["--backend", "cpu", "--sparsity", 0.5, "--exact-steps", 2, "--no-exact-text"]
    done = generate(tmp_path, *options, "--steps", 3, "--height", 160, "--width", 160, "--verify")
    assert done.returncode == 0, done.stderr
    assert "backend cpu, sparsity 0.5, ring 1 x Ulysses 2" in done.stdout
    assert done.stdout.endswith("Verified.\n")


def test_verify_fails_on_a_sparse_step_that_is_wrong():
    model, given = sparse(WAN, exact_steps=1), long_input(WAN)
    verification = Verification(model)
    image = [step(model, given, timestep) for timestep in (900, 500)][-1]
    sparse(model, sparsity=0.3)
    with pytest.raises(RuntimeError, match="beyond rounding"):
        verification.finish(image, lambda: image)


@GPU
def test_generate_compiled_over_nccl(tmp_path):
    options = ["--backend", "hopper", "--sparsity", 0.5, "--ring", 2, "--compile", "--verify"]
    done = generate(tmp_path, *options, env=os.environ)
    assert done.returncode == 0, done.stderr
    assert "Verified." in done.stdout and "without a CUDA graph" not in done.stderr


def test_bench_times_a_sparse_step_beside_the_dense_one(tmp_path):
    file = tmp_path / "a.json"
    options = ["--sparsity", "0.8", "--backend", BACKEND, "--rounds", "1", "--json", str(file)]
    with torch.compiler.set_stance("force_eager"):
        assert routed(ringlet, "bench", "wan-tiny", "--model", "--ulysses", "1", *options)
    *_, dense, fast = json.loads(file.read_text())["workloads"][0]["results"]
    assert (dense["name"], fast["name"]) == ("Ringlet", "Ringlet, sparse")
    assert fast["over_ringlet"] == pytest.approx(fast["ms"] / dense["ms"])
    assert dense["difference"] < fast["difference"]


def test_bench_times_sparse_attention_beside_dense():
    options = ["1x2x512x64", "--sparsity", "0.5", "--backend", BACKEND, "--rounds", "1"]
    table = ringlet("bench", *options, "--peer", "torch")
    assert f"ringlet {BACKEND}, sparse " in table and "skipped" not in table
    assert "Ringlet, sparse " in ringlet("bench", *options, "--ring", "1")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("generate --sparsity 1", "sparsity is 1.0. Pass at least 0 and under 1"),
        ("generate --exact-steps 3", "--exact-steps is 3.*Add --sparsity"),
        ("bench tiny --generation --sparsity 0.8", "Leave out --generation"),
        ("bench llama-tiny --model --sparsity 0.8", "Leave out degrees, --quantize and --sparsity"),
    ],
)
def test_bad_flags(arguments, message):
    with pytest.raises(ValueError, match=message):
        ringlet(*arguments.split())
