"""A call's kernels compile side by side, and a user who has to wait is told why."""

import ast
import gc
import inspect
import os
import subprocess
import sys
import threading
import time

import pytest

import ringlet
from ringlet.common import triton_setup
from tests.support.cases import GPU, noise

triton = pytest.importorskip("triton")
from ringlet.kernels.common import compiling  # noqa: E402


def test_jobs_run_together_and_only_a_long_wait_is_announced(monkeypatch, caplog):
    monkeypatch.setattr(triton.runtime.driver, "_active", object())
    monkeypatch.setattr(triton_setup, "_COMPILES_IN_THREADS", True)
    all_running = threading.Barrier(3, timeout=60)
    compiling.compile_side_by_side("a quick one", -1, [all_running.wait] * 3)
    assert not caplog.messages

    monkeypatch.setattr(compiling, "_SECONDS_FROM_CACHE", 0)

    def until_announced():
        while not caplog.messages:
            threading.Event().wait(0.01)
        raise OSError("no compiler")

    with pytest.raises(OSError, match="no compiler"):
        compiling.compile_side_by_side("hopper", -1, [until_announced])
    assert caplog.messages[0].startswith("Ringlet is compiling 1 kernel(s) for hopper.")


def test_jobs_can_parse_their_source_while_the_collector_runs_python(monkeypatch):
    monkeypatch.setattr(triton.runtime.driver, "_active", object())
    source, trees = inspect.getsource(threading), []

    def let_another_thread_run(phase, info):
        time.sleep(1e-4)

    def parse():
        trees.extend(ast.parse(source) for _ in range(5))

    gc.callbacks.append(let_another_thread_run)
    try:
        compiling.compile_side_by_side("two", -1, [parse] * 2)
    finally:
        gc.callbacks.remove(let_another_thread_run)
    assert len(trees) == 10


def test_the_cache_key_of_a_kernel_does_not_depend_on_which_one_ran_first():
    script = (
        "import os; from ringlet.kernels.hopper.host import binaries as b\n"
        "type(b.hopper_attention_forward).warmup = lambda kernel, **_: kernel.cache_key\n"
        "if not os.fork(): b._compile(b.hopper_attention_backward)\n"
        "else: os.wait()\n"  # Unbuffered, the two lines could interleave.
        "print(b._compile(b.hopper_attention_forward))"
    )
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    first, second = subprocess.check_output([sys.executable, "-c", script], env=environment).split()
    assert first == second


@GPU
@pytest.mark.parametrize("backend", ["hopper", "triton"])
def test_the_forward_of_a_training_call_compiles_its_backward_too(backend, monkeypatch):
    x = noise(3, 1, 300, 2, 40).cuda().half().requires_grad_()
    out = ringlet.attention(*x, softcap=3.0, backend=backend)
    compiled = []
    monkeypatch.setattr(
        triton.knobs.runtime, "jit_cache_hook", lambda **x: compiled.append(x["repr"])
    )
    out.backward(out.detach())
    assert not compiled and x.grad.isfinite().all()
