"""Sending each branch's results to the others, in one collective."""

import math
from typing import Any

import torch
from torch import Tensor

from ...parallel.collectives import Collectives

Layout = tuple[list[int], str, str]  # a tensor's shape, dtype and type of device, as JSON has them
_ALIGNMENT = 16


def layouts_of(tensors: list[Tensor]) -> list[Layout]:
    return [(list(x.shape), str(x.dtype).removeprefix("torch."), x.device.type) for x in tensors]


def swap(
    everyone: Collectives, own: list[Tensor], layouts: dict[int, list[Layout]], device: torch.device
) -> dict[int, list[Tensor]]:
    """`layouts` has what each rank of `everyone` that takes part holds, this one included."""
    parts = [torch.empty(0, dtype=torch.uint8, device=device)]
    for x, layout in zip(own, layouts[everyone.rank], strict=True):
        data = x.to(device).squeeze().contiguous().view(-1).view(torch.uint8)
        parts += [data, data.new_empty(_room(layout) - len(data))]
    sent = [sum(map(len, parts)) if rank in layouts else 0 for rank in range(everyone.size)]
    received = [sum(map(_room, layouts.get(rank, []))) for rank in range(everyone.size)]
    flat = everyone.all_to_all(torch.cat(parts * len(layouts)), sent, received)
    return {
        rank: [
            _unpack(x, layout)
            for x, layout in zip(
                data.split([*map(_room, layouts[rank]), 0]), layouts[rank], strict=False
            )
        ]
        for rank, data in enumerate(flat.split(received))
        if rank in layouts
    }


def _size(layout: Layout) -> int:
    dtype: Any = getattr(torch, layout[1])
    return math.prod(layout[0]) * int(dtype.itemsize)


def _room(layout: Layout) -> int:
    return -(-_size(layout) // _ALIGNMENT) * _ALIGNMENT


def _unpack(data: Tensor, layout: Layout) -> Tensor:
    """A copy, as a view would keep all results alive, and `torch.save` would write them all."""
    shape, dtype, device = layout
    x = data[: _size(layout)].view(getattr(torch, dtype)).view(shape)
    return x.clone() if x.device.type == device else x.to(device)
