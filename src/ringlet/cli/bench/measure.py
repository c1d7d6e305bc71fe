"""Timing implementations in interleaved rounds, so that a throttling GPU slows them all alike."""

import math
import random
import statistics
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ...common.errors import one_line
from .baselines import Implementation
from .exact import error_meter
from .wall_time import seconds_for
from .workloads import Workload, to_fp8

# A graph holds up to 20 calls, so that starting it doesn't count, or as few as make this much work.
_OPERATIONS_IN_GRAPH = 5e11
# An eager round has so many calls, unless they would take longer than this.
_EAGER_CALLS, _EAGER_SECONDS = 200, 0.25
_WARM_CALLS = 3


@dataclass
class Result:
    name: str
    ms: float | None = None
    tflops: float | None = None
    speedup: float | None = None  # over the fastest exact peer
    error: float | None = None  # relative, against float64; dropout has none
    host_us: float | None = None
    memory_mib: float | None = None  # the peak of one call, its results included
    skipped: str | None = None


def measure(
    workload: Workload, tensors: list[Tensor], implementations: list[Implementation], rounds: int
) -> list[Result]:
    """`tensors` are q, k, v and the output's gradient."""
    error_of = None if workload.dropout_p else error_meter(workload, tensors)
    results, entries = [], []
    for implementation in implementations:
        results.append(Result(implementation.name))
        try:
            with implementation.setting(), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                entries.append(
                    _Entry(implementation, workload, tensors, error_of, results[-1], rounds)
                )
        except Exception as error:  # Each peer has its own way to refuse a call.
            results[-1].skipped = one_line(error)[:120]
    # A card at its power limit slows whoever follows a hungry kernel, so no order is kept.
    order = random.Random(0)
    for _ in range(rounds):
        for entry in order.sample(entries, len(entries)):
            entry.run_round()

    peers = [e.ms for e in entries if e.implementation.exact and not e.implementation.ours]
    for entry in entries:
        result = entry.result
        result.ms, result.tflops = entry.ms, workload.operations / entry.ms / 1e9
        result.speedup = min(peers) / entry.ms if peers else None
        result.host_us = statistics.median(entry.host_us) if entry.host_us else None
    return results


class _Entry:
    """One implementation, warmed up on a workload."""

    def __init__(
        self,
        implementation: Implementation,
        workload: Workload,
        tensors: list[Tensor],
        error_of: Callable[[list[Tensor]], float] | None,
        result: Result,
        rounds: int,
    ) -> None:
        self.implementation, self.result, self._on_gpu = implementation, result, tensors[0].is_cuda
        self._times: list[float] = []
        self.host_us: list[float] = []
        self._call, from_native = _bind(implementation, workload, tensors, rounds)
        self._timed: Callable[[], object] = self._call
        self._calls = 1
        answer = [from_native(x) for x in self._call()]
        result.error = error_of(answer) if error_of else None
        if self._on_gpu:
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            self._call()
            result.memory_mib = (torch.cuda.max_memory_allocated() - before) / 2**20
        self._device, self._eager_calls = tensors[0].device, 0
        if workload.eager or not self._on_gpu:  # A CPU has only wall time.
            seconds = seconds_for(self._call, 1, self._device)
            self._eager_calls = min(math.ceil(_EAGER_SECONDS / seconds), _EAGER_CALLS)
        if workload.graph:
            graph = torch.cuda.CUDAGraph()
            self._calls = min(math.ceil(_OPERATIONS_IN_GRAPH / workload.operations), 20)
            with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
                for _ in range(self._calls):
                    self._call()
            self._timed = graph.replay

    @property
    def ms(self) -> float:
        return statistics.median(self._times) / self._calls

    def run_round(self) -> None:
        if self._eager_calls:
            with self.implementation.setting():
                self._times.append(1e3 * seconds_for(self._call, self._eager_calls, self._device))
            return
        from triton.testing import do_bench

        with self.implementation.setting():
            self._times.append(do_bench(self._timed, warmup=10, rep=40, return_mode="median"))
            for _ in range(8):  # few enough that the GPU's queue never fills
                start = time.perf_counter()
                self._call()
                self.host_us.append((time.perf_counter() - start) * 1e6)
        torch.cuda.synchronize()


def _bind(
    implementation: Implementation, workload: Workload, tensors: list[Tensor], rounds: int
) -> tuple[Callable[[], list[Tensor]], Callable[[Tensor], Tensor]]:
    """The call, and a function from its layout to [batch, tokens, heads, size]."""

    def swap_layout(x: Tensor) -> Tensor:
        if workload.sequences:
            return x[0] if x.dim() == 4 else x[None]
        return x.transpose(1, 2) if implementation.heads_first else x

    options = workload.options(tensors[0].device, tensors[0].dtype)
    if implementation.fp8:
        quantized = to_fp8(tensors[:3])
        tensors = [*(x for x, _ in quantized), tensors[3]]
        for name, (_, descale) in zip("qkv", quantized, strict=True):
            options[f"{name}_descale"] = descale.repeat(workload.sequences or 1, 1)
    q, k, v, dout = (swap_layout(x.clone()) for x in tensors)  # Sage changes its keys.
    attend = implementation.bind(q, k, **options)
    if workload.grows:
        keys, more = workload.shape[2], _WARM_CALLS + rounds * _EAGER_CALLS
        caches = [x.repeat(1, 2 + more // keys, 1, 1) for x in tensors[1:3]]
        filled = iter([[swap_layout(x[:, : keys + n]) for x in caches] for n in range(more)])
        return lambda: [attend(q, *next(filled))], swap_layout
    if not workload.backward:
        return lambda: [attend(q, k, v)], swap_layout
    qkv = [x.requires_grad_() for x in (q, k, v)]
    if workload.eager:
        return lambda: list(torch.autograd.grad(attend(q, k, v), qkv, dout)), swap_layout
    out = attend(q, k, v)
    return lambda: list(torch.autograd.grad(out, qkv, dout, retain_graph=True)), swap_layout
