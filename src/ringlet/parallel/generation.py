"""What a whole generation costs: its text, its steps with their guidance branches, and its VAE."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from . import speeds
from .cost import Choice, Work, choices, cost_of
from .speeds import Topology

_SHARED_WITHOUT_A_PLAN = 0.6  # assumed: attention's and the feed-forward layers' part of a step


@dataclass(frozen=True, kw_only=True)
class Generation:
    branch: Work  # one call of the denoiser, on one guidance branch
    steps: int = 1
    branches: int = 1
    has_plan: bool = True
    has_vae: bool = True
    text_seconds: float = 0  # on one GPU
    vae_seconds: float = 0
    latent_rows: int = 1
    needs_sharded_weights: bool = False


class Degrees(NamedTuple):
    cfg: int
    ring: int
    ulysses: int


class Seconds(NamedTuple):
    text: float
    steps: float
    vae: float


# This package knows nothing of pipelines. `ringlet.models` adds the function that reads one.
describers: list[Callable[[Any, dict[str, Any]], Generation]] = []


def degrees_for(generation: Generation, ranks: int) -> list[Degrees]:
    """Those that leave no rank idle."""
    return [
        Degrees(cfg, choice.ring, choice.ulysses)
        for cfg in range(1, generation.branches + 1)
        if ranks % cfg == 0
        for choice in choices(ranks // cfg)
        if choice.rotate_method == "ring"
    ]


def fastest(generation: Generation, ranks: int, topology: Topology) -> Degrees:
    return min(
        degrees_for(generation, ranks), key=lambda x: sum(seconds_of(generation, x, topology))
    )


def seconds_of(generation: Generation, degrees: Degrees, topology: Topology) -> Seconds:
    """The VAE is taken to be shared, and to last as long as the rank with the most rows needs."""
    work, ranks = generation.branch, math.prod(degrees)
    branch = cost_of(work, Choice(degrees.ring, degrees.ulysses), topology).seconds
    if not generation.has_plan:
        alone = cost_of(work, Choice(1, 1), topology).seconds
        branch = _SHARED_WITHOUT_A_PLAN * branch + (1 - _SHARED_WITHOUT_A_PLAN) * alone
    step = math.ceil(generation.branches / degrees.cfg) * branch
    step += speeds.TRANSFER_SECONDS * (degrees.cfg > 1)  # Only the small result travels.
    share = math.ceil(generation.latent_rows / ranks) / generation.latent_rows
    return Seconds(generation.text_seconds, generation.steps * step, generation.vae_seconds * share)
