"""What the adapters of all vendors' kernels share: loading, and a probe before the first use."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from ..contract import Backend, why_no_nvidia_gpu, why_not_gpu
from ..probe import probe
from ..problem import Problem
from .sources import Hub, MissingError, Package

_HALVES = (torch.float16, torch.bfloat16)

Method = TypeVar("Method", bound=Callable[..., Any])


def on_inputs_device(method: Method) -> Method:
    """Make the device of the first tensor current for the call, and no longer.

    FlashAttention 4 launches on whichever is current, and SageAttention changes it for good.
    """

    @functools.wraps(method)
    def guarded(self: Backend, first: Tensor, *others: Any) -> Any:
        index = first.get_device()
        if index < 0 or index == torch.accelerator.current_device_index():
            return method(self, first, *others)
        with torch.accelerator.device_index(index):
            return method(self, first, *others)

    return cast(Method, guarded)


class Vendor(Backend):
    source: Package | Hub
    device_type = "cuda"
    dtypes: tuple[torch.dtype, ...] = _HALVES

    def __init__(self, name: str | None = None, source: Hub | None = None) -> None:
        """The arguments make the same adapter serve a Hub build."""
        self.name, self.source = name or self.name, source or self.source
        if source:
            self.tested_on = None

    @functools.cached_property
    def module(self) -> Any:
        return self.source.load()

    def why_unavailable(self) -> str | None:
        reasons = [why_no_nvidia_gpu()] if self.device_type == "cuda" else []
        try:
            self.source.check_offline()
        except MissingError as error:
            reasons.append(str(error))
        return "; ".join(filter(None, reasons)) or None

    def why_not_loaded(self) -> str | None:
        """Unlike `why_unavailable`, this may download."""
        try:
            self.module  # noqa: B018
        except MissingError as error:
            return str(error)
        return None

    def why_not(self, problem: Problem) -> str | None:
        if problem.device.type != self.device_type:
            return f"it needs tensors on {self.device_type}, and q is on {problem.device}"
        if self.device_type == "cuda":
            return why_not_gpu(problem, self.dtypes)
        if problem.dtype not in self.dtypes and not self.reads(torch.float8_e4m3fn, problem):
            return f"it takes {' or '.join(map(str, self.dtypes))}, and q is {problem.dtype}"
        return None

    def why_it_fails(self, problem: Problem) -> str | None:
        return self.why_not_loaded() or probe(self, problem, self.source.advice)
