"""Our Gluon kernel for the H100 and H200."""

import functools
import importlib
from types import ModuleType

import torch
from torch import Tensor

from .. import memory
from ..kernels.call import Call
from ..problem import Problem
from .contract import Backend, why_no_nvidia_gpu, why_not_ampere, why_not_value_size
from .reference import Reference


class Hopper(Backend):
    name = "hopper"
    features = frozenset({"deterministic"})

    def why_unavailable(self) -> str | None:
        if reason := why_no_nvidia_gpu():
            return reason
        if (9, 0) not in map(torch.cuda.get_device_capability, range(torch.cuda.device_count())):
            return "it needs a Hopper GPU, such as the H100 or H200"
        try:
            _launcher()
        except Exception as error:  # Gluon is experimental, and a new Triton can fail in any way.
            return f"it doesn't load ({error}); run `pip install 'triton>=3.6,<3.10'`"
        return None

    def why_not(self, problem: Problem) -> str | None:
        if reason := why_not_ampere(problem, (torch.float16, torch.bfloat16)):
            return reason
        if torch.cuda.get_device_capability(problem.device) != (9, 0):
            return f"it needs a Hopper GPU, and {problem.device} isn't one"
        if problem.head_size not in (64, 128):
            return f"it takes head sizes 64 and 128, not {problem.head_size}"
        if (reason := why_not_value_size(problem)) or _launcher().TESTED_ON_GPU:
            return reason
        try:
            return self_check(problem.device, problem.dtype, problem.head_size)
        except _CapturingError:
            return "it must be checked on this Triton first; make one call before the capture"

    def forward(self, q: Tensor, k: Tensor, v: Tensor, call: Call) -> tuple[Tensor, Tensor]:
        dtype = torch.float32 if call.partial else q.dtype
        out = memory.empty(q, q.shape, call.memory_order, dtype)
        # Where a tile is cut for sharing depends on the head count, which Ulysses changes.
        return out, _launcher().forward(q, k, v, out, call.scale, not call.deterministic)


@functools.cache
def _launcher() -> ModuleType:
    return importlib.import_module("..kernels.hopper.launch", __package__)


class _CapturingError(Exception):
    """The check can't read its result during a graph capture. Raising keeps this uncached."""


@functools.cache
def self_check(device: torch.device, dtype: torch.dtype, head_size: int) -> str | None:
    """Run every path of the kernel against `reference`, and say what went wrong."""
    if torch.cuda.is_current_stream_capturing():
        raise _CapturingError
    generator = torch.Generator(device).manual_seed(0)
    # Ragged lengths, GQA, and more tiles than multiprocessors, so that the last ones are shared.
    q, k, v = (
        torch.randn(1, tokens, heads, head_size, generator=generator, device=device, dtype=dtype)
        for tokens, heads in [(1700, 16), (1100, 2), (1100, 2)]
    )
    k[:, -1, 0] *= 300  # This key overflows the fixed shift in half of the heads.
    exact = Call(scale=head_size**-0.5, partial=True)
    expected, expected_lse = Reference().forward(q, k, v, exact)
    way_out = "on this version of Triton; run `pip install triton==3.6.0`"
    for call in (Call(scale=exact.scale), exact):
        try:
            out, lse = Hopper().forward(q, k, v, call)
        except Exception as error:
            return f"it fails to compile or launch ({type(error).__name__}) {way_out}"
        worst = ((out - expected).norm(dim=3) / expected.norm(dim=3)).max().item()
        if not (worst < 2 * torch.finfo(dtype).eps and lse.allclose(expected_lse, 1e-4, 1e-3)):
            return f"it fails its check against the reference (error {worst:.2g}) {way_out}"
    return None
