"""Machines that we don't have. Backends are chosen as on their GPU, and run on CPU tensors."""

import contextlib
import inspect
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import torch._dynamo  # Imported later, it would keep the answers that `machine` fakes.
import triton

from ringlet import backends
from ringlet.backends import hopper, portable, probe, registry
from ringlet.backends.reference import Reference
from ringlet.dispatch.prepared import forget_prepared_calls
from tests.standins.aten import Kernels

CAPABILITIES = {
    **{"V100": (7, 0), "T4": (7, 5), "A100": (8, 0), "RTX 4090": (8, 9), "H100": (9, 0)},
    **{"B200": (10, 0), "RTX 5090": (12, 0), "MI200": (9, 0), "MI300": (9, 4), "Mac": None},
}


def _up_to_128(problem):
    return "the head is too large" if problem.head_size > 128 else None


def _forget():
    probe._verdicts.clear()
    forget_prepared_calls()
    for _, module in inspect.getmembers(backends, inspect.ismodule):
        for _, cached in inspect.getmembers(module, lambda x: hasattr(x, "cache_clear")):
            cached.cache_clear()


@contextlib.contextmanager
def machine(name, cudnn=92400):
    """Yields its `patch`, torch's `kernels`, and our `triton` kernel, which `reference` plays."""
    capability, rocm = CAPABILITIES[name], name.startswith("MI")
    device = torch.device("cuda:0" if capability else "mps:0")
    ours = SimpleNamespace(
        INTERPRETED=False, forward=Reference().forward, backward=Reference().backward
    )
    host = SimpleNamespace(TESTED_ON_GPU=True)
    answers = {
        "torch.cuda.is_available": bool(capability),
        "torch.cuda.device_count": 1,
        "torch.cuda.get_device_capability": capability,
        "torch.cuda.is_current_stream_capturing": False,
        "torch.backends.mps.is_available": not capability,
        "torch.backends.cudnn.is_available": True,
        "torch.backends.cudnn.version": cudnn,
        "torch.backends.cuda.is_flash_attention_available": True,
    }

    def on_the_gpu(function):
        return lambda name, problem: function(name, replace(problem, device=device))

    def probe_on_the_cpu(backend, sample, eight_bit, real=probe._Probe):
        return real(backend, replace(sample, device=torch.device("cpu")), eight_bit)

    with pytest.MonkeyPatch.context() as patch, Kernels(capability, rocm, cudnn).registered() as k:
        for target, answer in answers.items():
            patch.setattr(target, lambda *_, answer=answer: answer)
        patch.setattr(torch.version, "cuda", "13.0" if capability and not rocm else None)
        patch.setattr(torch.version, "hip", "7.2" if rocm else None)
        patch.setattr(triton.runtime.driver, "_active", object())
        patch.setattr(portable, "_launcher", lambda: ours)
        patch.setattr(hopper, "_host", lambda: host)
        patch.setattr("ringlet.backends.cudnn._why_not_large_head", _up_to_128)
        patch.setattr(probe, "_Probe", probe_on_the_cpu)
        for function in ("choose", "size_class", "explain_choice"):
            patch.setattr(registry, function, on_the_gpu(getattr(registry, function)))
        for vendor in ("flash2", "flash3", "flash4"):
            patch.setattr(registry.BACKENDS[vendor], "why_unavailable", lambda: "it is missing")
        _forget()
        try:
            yield SimpleNamespace(patch=patch, kernels=k, triton=ours)
        finally:
            _forget()
