"""Dealing out the tiles of several linear layers among the SMs. This is arithmetic alone."""

import functools
import heapq
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

MOST_LAYERS = 6  # The kernel has arguments for so many.
STEP = 64  # input features
_ROWS = 64  # of one warpgroup


@dataclass(frozen=True)
class Tiling:
    groups: int  # warpgroups
    panels: int  # see Note [Panels]
    panel_width: int  # in output features
    stages: int


class Tile(NamedTuple):
    """One of 0 steps ends a program's list."""

    steps: Any
    layer: Any
    top: Any
    left: Any
    groups: Any  # that have rows
    has_bias: Any
    has_gelu: Any


_TILINGS = Tiling(2, 1, 128, 6), Tiling(3, 3, 64, 4), Tiling(3, 2, 128, 3)

# In microseconds. They are fitted to groups of 64 to 1,152 rows, which they miss by about 6%.
_LAUNCHING = 1.8
_MULTIPLYING = 1.31e-3  # one step of one warpgroup, for each output feature
_LOADING = 0.19e-3  # what each row that a step loads adds to that, at the GPU's power limit
_LATENCY = 1.5  # of a load, which the other stages have to cover
_STORING, _WITH_GELU = 8e-3, 31e-3  # for each output feature of a tile
_STREAMING = 0.043e-3  # one step of one row of a weight, from memory, by all SMs together
_LEAST_ON_NARROW_PANELS = 2.4  # warpgroups' time, as there each waits for its own step to end
_IN_CUBLAS = 1.5e-3  # its own `_MULTIPLYING`
_LEAST_GAIN = 1.04  # for which a larger tiling is taken, as the misses flatter those


class Layer(NamedTuple):
    """All of a linear layer on which its tiles depend."""

    groups: int  # of 64 rows
    features: int  # of the output
    steps: int
    has_bias: bool
    has_gelu: bool


class Schedule(NamedTuple):
    time: float
    tiling: Tiling
    tiles: list[list[Tile]]  # of each program


def layer_of(rows: int, inputs: int, features: int, has_bias: bool, has_gelu: bool) -> Layer:
    return Layer(-(-rows // _ROWS), features, -(-inputs // STEP), has_bias, has_gelu)


@functools.cache
def schedule_for(layers: tuple[Layer, ...], sms: int) -> Schedule:
    smallest, *others = (schedule_in(layers, tiling, sms) for tiling in _TILINGS)
    best = min(others, key=lambda x: x.time)
    return best if best.time * _LEAST_GAIN < smallest.time else smallest


def schedule_in(layers: tuple[Layer, ...], tiling: Tiling, sms: int) -> Schedule:
    """The longest tiles go first, each to the program that is free soonest.

    Those that share weights are neighbours, so they run together and find them in L2.
    """
    width = tiling.panels * tiling.panel_width

    def time_of(tile: Tile) -> float:
        groups = max(tile.groups, _LEAST_ON_NARROW_PANELS * (tiling.panel_width == 64))
        step = max(groups * width * _MULTIPLYING, _LATENCY / (tiling.stages - 1))
        return tile.steps * step + width * (_WITH_GELU if tile.has_gelu else _STORING)

    tiles = [
        Tile(x.steps, n, top * _ROWS, left, min(x.groups - top, tiling.groups), *x[3:])
        for n, x in enumerate(layers)
        for left in range(0, x.features, width)
        for top in range(0, x.groups, tiling.groups)
    ]
    ends = [(0.0, program) for program in range(min(sms, len(tiles)))]
    lists: list[list[Tile]] = [[] for _ in ends]
    for tile in sorted(tiles, key=time_of, reverse=True):
        end, program = ends[0]
        heapq.heapreplace(ends, (end + time_of(tile), program))
        lists[program].append(tile)
    streaming = sum(x.features * x.steps for x in layers) * _STREAMING
    work = sum(
        x.steps * (x.groups * width * _MULTIPLYING + (x.groups * _ROWS + width) * _LOADING)
        for x in tiles
    )
    return Schedule(_LAUNCHING + max(max(ends)[0], streaming, work / sms), tiling, lists)


def time_one_by_one(layers: Sequence[Layer], sms: int) -> float:
    """That of cuBLAS at its best, with tiles of 128 rows that fill every SM."""
    return sum(
        _LAUNCHING
        + x.features * x.steps * max((x.groups + x.groups % 2) * _IN_CUBLAS / sms, _STREAMING)
        for x in layers
    )
