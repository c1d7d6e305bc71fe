"""Launching several linear layers as one kernel."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..global_memory import UNIT
from ..linear_schedule import MOST_LAYERS, Layer, Tile, Tiling, schedule_in
from . import arguments, binaries
from .launcher import load_all


@functools.cache  # A CUDA graph holds the table's address. Rows count in 64s, so there are few.
def _table_for(layers: tuple[Layer, ...], tiling: Tiling, device: int) -> Tensor:
    """[turns, programs, 8], of the fields of a `Tile`."""
    lists = schedule_in(layers, tiling, arguments.sm_count(device)).tiles
    end = Tile._make([0] * len(Tile._fields))
    turns = [*itertools.zip_longest(*lists, fillvalue=end), [end] * len(lists)]
    rows = [[(*tile, 0) for tile in turn] for turn in turns]
    return torch.tensor(rows, dtype=torch.int32, device=f"cuda:{device}")


def linears(
    xs: Sequence[Tensor],
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    layers: tuple[Layer, ...],
    tiling: Tiling,
) -> list[Tensor]:
    """`x @ weight` of each, on the current device. Each weight is a transposed view."""
    device, dtype = xs[0].get_device(), xs[0].dtype
    table, kernel = _table_for(layers, tiling, device), binaries.linears(device, dtype, tiling)
    load_all(f"linear layers, {dtype}", [kernel])

    def tensor_map(index: int, x: Tensor) -> tuple[Any, ...]:
        (rows, columns), (row, column) = x.shape, x.stride()
        return kernel.tensor_map(index, x.data_ptr(), (1, rows, 1, columns), (*[row] * 3, column))

    def filled(items: list[tuple[Any, ...]]) -> tuple[tuple[Any, ...], ...]:
        return *items, *items[:1] * (MOST_LAYERS - len(items))

    of_xs = filled([tensor_map(0, x) for x in xs])
    of_weights = filled([tensor_map(MOST_LAYERS, weight.T) for weight in weights])
    outs = [
        arguments.allocate((len(x), layer.features), (layer.features, 1), dtype)
        for x, layer in zip(xs, layers, strict=True)
    ]
    results = [
        (
            out.data_ptr(),
            len(out),
            out.shape[1] // UNIT.value,
            0 if bias is None else bias.data_ptr(),
        )
        for out, bias in zip(outs, biases, strict=True)
    ]
    maps = itertools.chain(*of_xs, *of_weights)
    kernel.launch(table.shape[1], *maps, filled(results), table.data_ptr(), None)
    return outs
