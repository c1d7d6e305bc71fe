"""An order of a video's tokens in which each of the router's blocks is a tile of space and time.

In the model's order, a block is one or two whole rows of a frame. A tile's tokens are more alike,
so that its mean key stands for them better, and a query's neighbours lie in fewer blocks.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ...masks.router import BLOCK


class Grid(NamedTuple):
    """In tokens."""

    frames: int
    height: int
    width: int
    offset: int = 0  # the tokens that attention joins in front of these, such as the text's


def tile_order(grid: Grid) -> Tensor:
    """For each position, the token that goes there, on the CPU.

    It halves the tokens along their longest side until each part is one block. The cuts fall on
    the blocks' boundaries, so a side needn't be a multiple of anything.
    """
    axes = [torch.arange(n, device="cpu") for n in grid[:3]]
    points, order = torch.cartesian_prod(*axes), []

    def bisect(tokens: Tensor, start: int) -> None:
        first, last = start // BLOCK, (start + len(tokens) - 1) // BLOCK
        if first >= last:
            order.append(tokens)
            return
        own = points[tokens]
        side = (own.amax(0) - own.amin(0)).argmax()
        tokens = tokens[own[:, side].argsort(stable=True)]
        cut = (first + last + 1) // 2 * BLOCK
        bisect(tokens[: cut - start], start)
        bisect(tokens[cut - start :], cut)

    bisect(torch.arange(len(points), device="cpu"), grid.offset)
    return torch.cat(order)
