"""A whole generation, or its VAE's decoding alone, beside one device."""

import functools
import itertools
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

from ... import ParallelConfig, compile, enable_parallelism, set_attention_backend
from .pipelines import JOBS, build_pipeline, build_vae, twin
from .wall_time import ALONE, OURS, seconds_for

Results = dict[str, dict[str, Any]]
Slowest = Callable[[float], float]
_PARTS = ("text_ms", "steps_ms", "vae_ms", "output_ms")
_STOCK = "diffusers on one device"


def measure_vae(
    point: Any, config: ParallelConfig, device: torch.device, slowest: Slowest
) -> Results:
    vae, latent = build_vae(point.shape, device, getattr(torch, point.dtype))
    entrants = {_STOCK: vae, f"{OURS}, eager": twin(vae), OURS: twin(vae)}
    for name in list(entrants)[1:]:
        enable_parallelism(entrants[name], config)
    compile(entrants[OURS])
    calls = {name: functools.partial(model.decode, latent) for name, model in entrants.items()}
    # A graph's memory is set aside once, so it is the eager call that shows the peak.
    results = {name: {"memory_mib": _peak_mib(calls[name], device)} for name in list(calls)[:2]}
    for _ in range(2):
        calls[OURS]()
    times = [
        {name: slowest(seconds_for(call, 1, device)) for name, call in calls.items()}
        for _ in range(point.rounds)
    ]
    return {
        name: {"ms": 1e3 * statistics.median(x[name] for x in times), **results.get(name, {})}
        for name in calls
    }


def _peak_mib(call: Callable[[], Any], device: torch.device) -> float | None:
    if device.type != "cuda":
        call()
        return None
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return (torch.cuda.max_memory_allocated() - before) / 2**20


def measure_generation(
    point: Any, config: ParallelConfig, device: torch.device, slowest: Slowest
) -> Results:
    stock = build_pipeline(point.shape, device, getattr(torch, point.dtype), point.layers)
    entrants = {_STOCK: stock, OURS: twin(stock)}
    if point.ranks > 1:
        entrants = {_STOCK: stock, ALONE: twin(stock), OURS: entrants[OURS]}
        enable_parallelism(entrants[OURS], config)
    for pipeline in list(entrants.values())[1:]:
        set_attention_backend(pipeline, point.backend, quantize=point.quantize)
        compile(pipeline)
    runs = {name: _Run(x, JOBS[point.shape].arguments, device) for name, x in entrants.items()}
    first = {name: slowest(sum(run(num_inference_steps=2))) for name, run in runs.items()}
    for run in list(runs.values())[1:]:  # The VAE and the text encoders are captured in this one.
        run(num_inference_steps=2)
    rounds = [{name: run() for name, run in runs.items()} for _ in range(point.rounds)]
    results = {}
    for name in runs:
        middle = sorted((x[name] for x in rounds), key=sum)[len(rounds) // 2]
        results[name] = {"ms": 1e3 * slowest(sum(middle)), "first_call_s": first[name]}
        results[name] |= {part: 1e3 * x for part, x in zip(_PARTS, middle, strict=True)}
    return results


class _Run:
    """One call of a pipeline, to its default kind of output. Its parts add up to its wall time."""

    def __init__(self, pipeline: Any, arguments: dict[str, Any], device: torch.device) -> None:
        self._pipeline, self._arguments, self._device = pipeline, arguments, device
        self._marks: list[Any] = []
        encode, decode = pipeline.encode_prompt, pipeline.vae.decode
        pipeline.encode_prompt = lambda *args, **kwargs: self._mark(encode(*args, **kwargs))
        pipeline.vae.decode = lambda z, **kwargs: self._mark(decode(self._mark(z), **kwargs))

    def _mark(self, passed_on: Any = None) -> Any:
        """On a GPU it is an event, which leaves the host running ahead."""
        if self._device.type == "cuda":
            self._marks.append(torch.cuda.Event(enable_timing=True))
            self._marks[-1].record()
        else:
            self._marks.append(time.perf_counter())
        return passed_on

    def __call__(self, **changes: Any) -> list[float]:
        def generate() -> None:
            self._marks = []
            self._mark()
            generator = torch.Generator(self._device).manual_seed(0)
            self._pipeline(prompt="A lighthouse", generator=generator, **self._arguments | changes)

        whole = seconds_for(generate, 1, self._device)
        parts = [
            b - a if isinstance(a, float) else a.elapsed_time(b) / 1e3
            for a, b in itertools.pairwise(self._marks)
        ]
        return [*parts, whole - sum(parts)]
