"""Our Triton kernel: every option, on any GPU that Triton serves."""

import functools
import importlib
from types import ModuleType

import torch
from torch import Tensor

from ..common.triton_setup import install_advice, why_no_driver
from ..kernels.common.call import Call
from ..masks.band import Block
from .contract import FEATURES, REPORT, Backend, Gradients, is_rocm, why_no_gpu, why_not_gpu
from .probe import probe_with_lse
from .problem import Problem


class Portable(Backend):
    name = "triton"
    tested_on = "an H100"
    features = frozenset(FEATURES)
    takes_tables = True

    def why_unavailable(self) -> str | None:
        try:
            interpreted = _launcher().INTERPRETED
        except ImportError as error:
            return f"it doesn't load ({error}); {install_advice()}"
        return None if interpreted else why_no_gpu() or why_no_driver()

    def why_not(self, problem: Problem) -> str | None:
        if (size := max(problem.head_size, problem.value_size)) > 512:
            return f"it takes head sizes up to 512, not {size}"
        if {"deterministic", "mask_grad"} <= problem.features:
            return "it doesn't support deterministic=True with the gradient of mask"
        if _launcher().INTERPRETED:
            fits = problem.dtype in (torch.float16, torch.float32)
            return None if fits else f"Triton's interpreter has no {problem.dtype}"
        return why_not_gpu(problem, (torch.float16, torch.bfloat16, torch.float32))

    def why_it_fails(self, problem: Problem) -> str | None:
        if _launcher().INTERPRETED:
            return None
        is_hopper = not is_rocm() and torch.cuda.get_device_capability(problem.device) == (9, 0)
        if is_hopper and "mask_mod" not in problem.features:
            return None  # The tests have run there, except those of partial blocks.
        return probe_with_lse(self, problem, REPORT)

    def accepts(self, block: Block) -> bool:
        return True

    def forward(self, q: Tensor, k: Tensor, v: Tensor, call: Call) -> tuple[Tensor, Tensor]:
        return _launcher().forward(q, k, v, call)

    def backward(
        self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, call: Call
    ) -> Gradients:
        return _launcher().backward(dout, q, k, v, out, lse, call)


@functools.cache
def _launcher() -> ModuleType:
    return importlib.import_module("..kernels.portable.launch", __package__)
