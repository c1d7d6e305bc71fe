"""One call of a denoiser, as every rank records it, whether it runs it or not."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ...parallel.agreement import Header
from ...parallel.same_input import Digest
from .pending import fill


@dataclass(eq=False)
class Call:
    model: nn.Module
    header: Header
    runners: tuple[int, ...]  # the branches that run it, in the order of their samples
    is_shared: bool  # If it isn't, each of them runs all of it, and nothing is sent.
    device: torch.device
    digests: list[Digest]
    may_wait: bool  # for the device, to raise if the digests differ
    results: list[Tensor] | None = None  # this branch's, once it has run
    is_list: bool = False  # The runners' results follow each other, and aren't concatenated.
    outputs: "list[weakref.ref[Tensor]]" = field(default_factory=list)  # pending ones
    is_delivered: bool = False
    error: BaseException | None = None
    # For a rank without peers: what the result of a runner depends on, and a way to compute it.
    imitate: Callable[[int], tuple[Any, Callable[[], list[Tensor]]]] | None = None

    def __post_init__(self) -> None:
        self._is_inference = torch.is_inference_mode_enabled()
        self._stream = torch.get_device_module(self.device).current_stream(self.device)

    def deliver(self, parts: list[list[Tensor]], verdict: Tensor | None = None) -> None:
        """`parts` are the runners' results. `verdict` is NaN if the ranks' input differed."""
        if self.is_list or len(parts) < 2:
            results = [x for part in parts for x in part]
        else:
            results = [torch.cat(xs) for xs in zip(*parts, strict=True)]
        for reference, x in zip(self.outputs, results, strict=True):
            if (output := reference()) is not None:
                is_marked = verdict is not None and x.is_floating_point()
                fill(output, x.mul_(verdict.to(x.device)) if is_marked else x)  # type: ignore[union-attr]
        self.is_delivered, self.digests, self.imitate = True, [], None
        self.results = None if self.results is None else []

    @contextlib.contextmanager
    def resumed(self) -> Iterator[None]:
        """For work on its results, which may come in another mode, stream or thread."""
        devices = torch.get_device_module(self.device)
        is_elsewhere = devices.current_stream(self.device) != self._stream
        stream = devices.stream(self._stream) if self.device.type != "cpu" else None
        with torch.inference_mode(self._is_inference), torch.no_grad():
            with stream or contextlib.nullcontext():
                yield
            if stream and is_elsewhere:
                devices.current_stream(self.device).wait_stream(self._stream)
