"""Our Gluon kernels for the H100 and H200."""

import functools
import importlib
from types import ModuleType

import torch
from torch import Tensor

from .. import quantization
from ..common.logs import warn_once
from ..common.triton_setup import install_advice, why_no_driver
from ..kernels.common.call import Call
from ..masks.band import Block
from .contract import (
    FEATURES,
    REPORT,
    Gradients,
    HeadsFirstLauncher,
    Launcher,
    MergingBackend,
    why_no_nvidia_gpu,
    why_not_gpu,
)
from .probe import probe
from .problem import Problem

# Each torch pins its Triton, so Triton can't be changed alone.
_ADVICE = "that is on this version of Triton, so install torch 2.11, which brings Triton 3.6"


class Hopper(MergingBackend):
    name = "hopper"
    tested_on = "an H100"
    features = frozenset(FEATURES)
    takes_tables = True

    def why_unavailable(self) -> str | None:
        if reason := why_no_nvidia_gpu():
            return reason
        if (9, 0) not in map(torch.cuda.get_device_capability, range(torch.cuda.device_count())):
            return "it needs a Hopper GPU, such as the H100 or H200"
        try:
            _host()
        except Exception as error:  # Gluon is experimental, and a new Triton can fail in any way.
            is_missing = isinstance(error, ModuleNotFoundError) and error.name == "triton"
            return f"it doesn't load ({error}); {install_advice() if is_missing else _ADVICE}"
        return why_no_driver()

    def why_not(self, problem: Problem) -> str | None:
        if reason := why_not_gpu(problem, (torch.float16, torch.bfloat16)):
            return reason
        if torch.cuda.get_device_capability(problem.device) != (9, 0):
            return f"it needs a Hopper GPU, and {problem.device} isn't one"
        if problem.additive_mask and (reason := _why_not_bias(problem)):
            return reason
        for size in (problem.head_size, problem.value_size):
            if size % 8 or size > 256:
                return f"it takes head sizes that are multiples of 8 up to 256, not {size}"
        return self._why_probe_fails(problem)

    def _why_probe_fails(
        self, problem: Problem, eight_bit: torch.dtype | None = None
    ) -> str | None:
        if not _host().TESTED_ON_GPU:
            return probe(self, problem, _ADVICE, eight_bit)
        # Partial blocks have had the least time on a GPU, so they are probed on any version.
        return probe(self, problem, REPORT, eight_bit) if "mask_mod" in problem.features else None

    def reads(self, dtype: torch.dtype, problem: Problem) -> bool:
        if problem.additive_mask:
            return False
        if dtype == torch.int8:  # Beyond these limits it gains nothing.
            simple = not problem.features & {"softcap", "dropout"}
            fits = simple and max(problem.head_size, problem.value_size) <= 128
        else:
            fits = problem.head_size % 16 == 0
        if fits and (reason := self._why_probe_fails(problem, dtype)):
            warn_once(f"`hopper` computes on 16 bits, which is slower, because {reason}.")
            return False
        return fits

    def accepts(self, block: Block) -> bool:
        return True

    def forward(self, q: Tensor, k: Tensor, v: Tensor, call: Call) -> tuple[Tensor, Tensor]:
        return _host().forward(*_operands(q, k, v, call), call)

    def launcher_of_plan(self) -> Launcher:
        return _host().launcher_of_plan()

    def heads_first_launcher(self, problem: Problem, call: Call) -> HeadsFirstLauncher:
        launch = _host().launcher_of_plan(is_heads_first=True)
        return lambda q, k, v: launch(q, k, v, call)[0]

    def forward_with_sinks(
        self, q: Tensor, k: Tensor, v: Tensor, call: Call, sinks: Tensor
    ) -> tuple[Tensor, Tensor]:
        lse = sinks.expand(len(q), -1, q.shape[1])
        return _host().forward(*_operands(q, k, v, call), call, _host().Earlier(None, lse))

    def forward_onto(
        self, q: Tensor, k: Tensor, v: Tensor, call: Call, out: Tensor, lse: Tensor
    ) -> None:
        _host().forward(*_operands(q, k, v, call), call, _host().Earlier(out, lse))

    def backward(
        self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, call: Call
    ) -> Gradients:
        return _host().backward(dout, q, k, v, out, lse, call)


def _why_not_bias(problem: Problem) -> str | None:
    """The first two are what fits in shared memory."""
    if problem.mask_dtype != problem.dtype:
        return f"it adds a mask only of q's dtype, {problem.dtype}, not of {problem.mask_dtype}"
    if (size := max(problem.head_size, problem.value_size)) > 128:
        return f"it adds a mask only at head sizes up to 128, not {size}"
    if {"deterministic", "mask_grad"} <= problem.features:
        return "it doesn't support deterministic=True with the gradient of mask"
    return None


def _operands(q: Tensor, k: Tensor, v: Tensor, call: Call) -> tuple[Tensor, Tensor, Tensor]:
    if k.dtype == torch.int8 and not call.keys_are_grouped:
        k = quantization.regroup(k)
    return q, k, v


@functools.cache
def _host() -> ModuleType:
    return importlib.import_module("..kernels.hopper.host", __package__)
