"""`--all-gpus`: each job that the manual times as one rank, on real ranks and with their wire."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch.distributed as dist

from ...launcher.devices import accelerators
from ...parallel.generation import fastest
from ...parallel.speeds import Topology
from ..known_jobs import GENERATIONS
from .scaling import Point, RanksError, measure_point, title_of


class _Job(NamedTuple):
    shape: str
    kind: str  # "attention", or a `Point`'s job
    strategy: str  # "ring", "Ulysses", or "planned" for what `ringlet plan` picks
    most_rounds: int  # One round of a video takes a minute.
    causal: bool = False


_LONG = "1x12x131072x128"
_JOBS = (
    _Job(_LONG, "attention", "ring", 15),
    _Job(_LONG, "attention", "ring", 15, causal=True),
    _Job(_LONG, "attention", "Ulysses", 15),
    _Job("flux-1024", "step", "Ulysses", 9),
    _Job("wan-480p", "step", "Ulysses", 3),
    _Job("flux-2048", "vae", "Ulysses", 3),
    _Job("wan-720p", "vae", "Ulysses", 3),
    _Job("flux-1024", "generation", "planned", 7),
    _Job("wan-480p", "generation", "planned", 1),
)


def points_on_all_gpus(layers: int | None, backend: str, dtype: str, rounds: int) -> list[Point]:
    if dist.is_torchelastic_launched():
        raise ValueError(
            "--all-gpus starts ranks of its own for each job. Run it without torchrun."
        )
    if (gpus := accelerators()) < 2:
        raise ValueError(
            f"--all-gpus needs two GPUs or more, and this machine has {gpus}. To time one rank "
            "without its wire, run `ringlet bench --model`."
        )
    points = []
    for shape, kind, strategy, most_rounds, causal in _JOBS:
        cfg, ring, ulysses = (1, gpus, 1) if strategy == "ring" else (1, 1, gpus)
        if strategy == "planned":
            cfg, ring, ulysses = fastest(GENERATIONS[shape], gpus, Topology())
        is_model = kind != "attention"
        settings = False, layers if is_model else None, backend, dtype, min(rounds, most_rounds)
        job = kind if is_model else "step"
        points.append(Point(shape, is_model, ring, ulysses, causal, *settings, job, cfg))
    return points


def measure_each(points: list[Point]) -> Iterator[dict[str, Any] | None]:
    """A job that fails, as one that doesn't fit these GPUs will, doesn't cost the others."""
    for point in points:
        try:
            yield measure_point(point)
        except RanksError as error:
            skipped = {"name": "This job", "ms": None, "skipped": str(error)}
            yield title_of(point, is_faked=False) | {"results": [skipped]}
