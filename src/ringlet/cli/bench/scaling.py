"""A model's step, or attention alone, shared among ranks."""

import contextlib
import functools
import gc
import itertools
import json
import math
import os
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ... import ContextParallelConfig, ParallelConfig, Sharding, attention
from ...common.errors import one_line
from ...launcher.devices import accelerators, join_ranks, take_device
from ...parallel.generation import fastest
from ...parallel.mesh import flat_mesh_for
from ...parallel.placement import balanced_order
from ...parallel.speeds import Topology
from ..known_jobs import GENERATIONS
from .decoders import DECODERS
from .fake_communication import one_rank_of
from .wall_time import ALONE, OURS, race
from .workloads import Workload, parse

Step = Callable[[], Tensor]
_TITLES = {"step": "one step", "generation": "a whole generation", "vae": "the VAE's decoding"}


class RanksError(RuntimeError):
    pass


class Point(NamedTuple):
    """One measurement: what runs, and on which ranks."""

    shape: str
    is_model: bool
    ring: int
    ulysses: int
    causal: bool
    quantize: bool
    layers: int | None
    backend: str
    dtype: str
    rounds: int
    job: str = "step"  # or "generation", or "vae"
    cfg: int = 1
    sparsity: float = 0.0

    @property
    def ranks(self) -> int:
        return self.cfg * self.ring * self.ulysses


def degrees_to_measure(rings: list[int], ulysses: list[int]) -> list[tuple[int, int]]:
    """Each degree on its own. Under torchrun, one of each makes the whole world."""
    if not dist.is_torchelastic_launched():
        return [(1, n) for n in ulysses or ([] if rings else [1, 4, 8])] + [(n, 1) for n in rings]
    world = int(os.environ["WORLD_SIZE"])
    pairs = list(itertools.product(rings or [1], ulysses or [1 if rings else world]))
    if any(math.prod(pair) != world for pair in pairs):
        raise ValueError(
            f"--ring is {rings} and --ulysses is {ulysses}, but torchrun started {world} ranks. "
            f"Choose degrees whose product is {world}."
        )
    return pairs


def degrees_of_job(shape: str, cfg: int | None, rings: list[int], ulysses: list[int]) -> Any:
    """As (cfg, ring, Ulysses). By default, what is projected fastest for the world, or for 8."""
    world = int(os.environ["WORLD_SIZE"]) if dist.is_torchelastic_launched() else None
    if not (cfg or rings or ulysses) and shape in GENERATIONS:
        return [fastest(GENERATIONS[shape], world or 8, Topology())]
    rest = 1 if rings else max((world or 8) // (cfg or 1), 1)
    degrees = list(itertools.product([cfg or 1], rings or [1], ulysses or [rest]))
    if world and any(math.prod(each) != world for each in degrees):
        raise ValueError(
            f"--cfg is {cfg}, --ring is {rings} and --ulysses is {ulysses}, but torchrun started "
            f"{world} ranks. Choose degrees whose product is {world}."
        )
    return degrees


def check_point(point: Point) -> None:
    if not point.is_model:
        _workload(point)
        return
    from ...diffusers import internals  # noqa: F401  It says what to install.
    from .models import MODELS

    if point.job != "step":
        from .pipelines import JOBS

        if point.shape not in JOBS:
            raise ValueError(
                f"With --{point.job}, SHAPE is {point.shape!r}. Choose from {[*JOBS]}."
            )
    elif point.shape not in MODELS:
        known = [*MODELS, *DECODERS]
        raise ValueError(f"With --model, SHAPE is {point.shape!r}. Choose from {known}.")


def _workload(point: Point) -> Workload:
    workload, *others = parse(point.shape).values()
    plain = Workload(workload.shape, workload.kv_heads, None, workload.causal, workload.window)
    if others or workload != plain:
        raise ValueError(f"SHAPE is {point.shape!r}. Among ranks, give one plain forward's shape.")
    return workload._replace(causal=workload.causal or point.causal)


def measure_point(point: Point) -> dict[str, Any] | None:
    """Its title and results. Under torchrun, None on all ranks but the first."""
    launched = dist.is_torchelastic_launched()
    if not launched and 1 < point.ranks <= accelerators():
        return _launch(point)
    context, device = ContextParallelConfig(point.ring, point.ulysses), take_device()
    config = ParallelConfig(context, point.cfg, parallel_vae=point.job != "step")
    is_faked = point.ranks > 1 and not launched
    if launched and not dist.is_initialized():
        join_ranks(device)
    with (
        one_rank_of(config) if is_faked else contextlib.nullcontext(),
        torch.no_grad(),
        torch._dynamo.config.patch(recompile_limit=64),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        slowest = functools.partial(_slowest, config, device)
        if point.job == "step":
            results = _measure_step(point, context, device, slowest, compares=not is_faked)
        else:
            results = _measure_job(point, config, device, slowest)
        gc.collect()  # A model and its hooks refer to each other, and the next needs the memory.
    for name, result in results.items():
        result["name"] = name
        if result["ms"] is not None:
            result["over_ringlet"] = result["ms"] / results[OURS]["ms"]
    if launched and dist.get_rank():
        return None
    return title_of(point, is_faked) | {"results": list(results.values())}


def title_of(point: Point, is_faked: bool) -> dict[str, Any]:
    degrees = {"cfg": point.cfg, "ring": point.ring, "Ulysses": point.ulysses}
    place = " x ".join(f"{name} {n}" for name, n in degrees.items() if n > 1) or "one device"
    parts = [point.shape, _TITLES[point.job] if point.is_model else "attention"]
    parts += ["causal"] * point.causal + [f"{point.layers} layers"] * bool(point.layers)
    parts += [f"sparsity {point.sparsity}"] * bool(point.sparsity)
    parts.append(f"one rank of {place}, wire time excluded" if is_faked else place)
    return {"name": ", ".join(parts), **point._asdict(), "wireless": is_faked}


def _launch(point: Point) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "results.json")
        torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        torchrun += [f"--nproc-per-node={point.ranks}", "-m", __name__]
        if subprocess.run([sys.executable, *torchrun, json.dumps(point), file]).returncode:
            raise RanksError(f"The {point.ranks} ranks failed. Their errors are above.")
        return json.loads(file.read_text("utf-8"))


def _steps(point: Point, config: ContextParallelConfig, device: torch.device) -> dict[str, Any]:
    import diffusers

    from .models import Steps

    diffusers.utils.logging.set_verbosity_error()
    steps = Steps(point.shape, device, getattr(torch, point.dtype), point.layers)
    entrants = {
        "diffusers": functools.partial(steps.stock, config),
        "diffusers, compiled": functools.partial(steps.stock, config, compiled=True),
    }
    if device.type == "cuda":
        entrants["diffusers, compiled and captured"] = functools.partial(
            steps.stock_captured, config
        )
    entrants[OURS] = functools.partial(steps.ours, config, point.backend)
    if point.quantize:
        entrants[f"{OURS}, quantize=True"] = functools.partial(entrants[OURS], quantize=True)
    if point.sparsity:
        entrants[f"{OURS}, sparse"] = functools.partial(entrants[OURS], sparsity=point.sparsity)
    if point.sparsity and point.quantize:
        both = functools.partial(entrants[f"{OURS}, sparse"], quantize=True)
        entrants[f"{OURS}, sparse, quantize=True"] = both
    if point.ranks > 1:
        entrants[ALONE] = functools.partial(steps.ours, ContextParallelConfig(), point.backend)
    return entrants


def _attentions(point: Point, config: ContextParallelConfig, device: torch.device) -> Any:
    workload = _workload(point)
    whole = workload.tensors(device, getattr(torch, point.dtype))[:3]
    options: dict[str, Any] = {"backend": point.backend, "quantize": point.quantize}
    options |= workload.options(device, whole[0].dtype)
    order = balanced_order(point.ring, workload.causal, workload.window)
    sharding = Sharding(config, workload.shape[2], order)
    shards = [sharding.split(x, 1) for x in whole]
    entrants = {
        ALONE: lambda: lambda: attention(*whole, **options),
        OURS: lambda: lambda: attention(*shards, sharding=sharding, **options),
    }
    if point.sparsity:
        sparse: dict[str, Any] = options | {"sharding": sharding, "sparsity": point.sparsity}
        entrants[f"{OURS}, sparse"] = lambda: lambda: attention(*shards, **sparse)
    return entrants


def _warm_up(
    entrants: dict[str, Callable[[], Step]], compares: bool
) -> tuple[dict[str, Step], dict[str, dict[str, Any]]]:
    """The steps of those that can run, and the start of everyone's result."""
    results: dict[str, dict[str, Any]] = {name: {"name": name, "ms": None} for name in entrants}
    ready, expected = {}, None
    for name, prepare in entrants.items():
        try:
            step = prepare()
            step()
            out = step().double()
        except Exception as error:  # diffusers has many ways to refuse.
            if name.startswith(OURS):
                raise
            results[name]["skipped"] = one_line(error)[:120]
            continue
        expected = out if expected is None else expected
        if compares and out.shape == expected.shape:
            results[name]["difference"] = ((out - expected).norm() / expected.norm()).item()
        ready[name] = step
    return ready, results


def _measure_step(
    point: Point, config: ContextParallelConfig, device: torch.device, slowest: Any, compares: bool
) -> dict[str, dict[str, Any]]:
    entrants = (_steps if point.is_model else _attentions)(point, config, device)
    steps, results = _warm_up(entrants, compares)
    for name, seconds in race(dict(steps), device, point.rounds, slowest).items():
        results[name]["ms"] = 1e3 * seconds
    return results


def _measure_job(point: Point, *setting: Any) -> dict[str, dict[str, Any]]:
    import diffusers

    from .generation import measure_generation, measure_vae

    diffusers.utils.logging.set_verbosity_error()
    return (measure_vae if point.job == "vae" else measure_generation)(point, *setting)


def _slowest(config: ParallelConfig, device: torch.device, seconds: float) -> float:
    """Among real ranks, each time is the slowest's."""
    return flat_mesh_for(config).gather_all(torch.tensor([seconds], device=device)).max().item()


if __name__ == "__main__":  # one of the ranks that `_launch` starts
    if measured := measure_point(Point(*json.loads(sys.argv[1]))):
        Path(sys.argv[2]).write_text(json.dumps(measured), "utf-8")
    dist.destroy_process_group()
