"""Our Triton kernel: every option, on any GPU that Triton serves."""

import functools
import importlib
from types import ModuleType

import torch
from torch import Tensor

from ..kernels.common.call import Call
from ..masks.band import Block
from .contract import FEATURES, Backend, Gradients, why_not_ampere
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
            return f"it doesn't load ({error}); run `pip install 'triton>=3.6'`"
        if interpreted or torch.cuda.is_available():
            return None
        return "it needs an NVIDIA or AMD GPU, and a build of torch for it"

    def why_not(self, problem: Problem) -> str | None:
        if (size := max(problem.head_size, problem.value_size)) > 512:
            return f"it takes head sizes up to 512, not {size}"
        if {"deterministic", "mask_grad"} <= problem.features:
            return "it doesn't support deterministic=True with the gradient of mask"
        if _launcher().INTERPRETED:
            fits = problem.dtype in (torch.float16, torch.float32)
            return None if fits else f"Triton's interpreter has no {problem.dtype}"
        return why_not_ampere(problem, (torch.float16, torch.bfloat16, torch.float32))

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
