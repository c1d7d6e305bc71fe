"""FlexAttention's lists of key blocks, as grids of [batch, heads, query blocks, key blocks].

Each row of blocks has a count, and that many of its indices are valid. There is one such list for
the partial blocks, and perhaps another for the full ones.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from ..common.errors import UnsupportedError
from ..common.memory import is_capturing

_totals = WeakTensorKeyDictionary()  # by the tensor of counts: its version, and its sum


class BlockLists(NamedTuple):
    counts: Tensor  # [..., rows]
    indices: Tensor  # [..., rows, any width]
    full_counts: Tensor | None
    full_indices: Tensor | None


def kept(lists: BlockLists, rows: int, columns: int) -> Tensor:
    return _kept_and_partial(lists, rows, columns)[0]


def find_partial_blocks(lists: BlockLists, rows: int, columns: int, room: int) -> list[Tensor]:
    """`keep`, `PartialBlocks.places`, and for each of `room` places, its index in the flat grid.

    Spare places get the grid's last block, and nothing refers to them.
    """
    keep, partial = _kept_and_partial(lists, rows, columns)
    running = partial.flatten().cumsum(0, dtype=torch.int32)
    torch._assert_async(
        running[-1] <= room,
        "mask is a BlockMask whose lists now have more partial blocks than when they were counted. "
        "Make a new BlockMask, and capture a CUDA graph with the most that it will ever have.",
    )
    places = torch.where(partial, running.view(partial.shape) - 1, -1)
    wanted = torch.arange(room, device=keep.device, dtype=torch.int32)
    return [keep, places, torch.searchsorted(running[:-1], wanted, right=True)]


def total(counts: Tensor) -> int:
    """The sum of the counts. A GPU is asked once for each tensor, and again if torch changes it.

    Other changes go unseen: those by a CUDA graph or a bare kernel, and those to an inference
    tensor. `find_partial_blocks` has the device assert that the sum is still enough.
    """
    known, version = _totals.get(counts), None if counts.is_inference() else counts._version
    if is_capturing(counts.device):
        if known is None:
            raise UnsupportedError(
                "mask is a BlockMask that is first used while a CUDA graph is captured, when its "
                "partial blocks can't be counted. Make it, and one call with it, before the "
                "capture."
            )
    elif known is None or known[0] != version or _is_free_to_read(counts):
        known = _totals[counts] = version, int(counts.clamp(min=0).sum())
    return known[1]


def _is_free_to_read(x: Tensor) -> bool:
    return x.is_cpu


def _kept_and_partial(lists: BlockLists, rows: int, columns: int) -> tuple[Tensor, Tensor]:
    partial = _grid(lists.counts, lists.indices, rows, columns)
    if lists.full_counts is None or lists.full_indices is None:
        return partial.contiguous(), partial
    full = _grid(lists.full_counts, lists.full_indices, rows, columns)
    return partial | full, partial & ~full


def _grid(counts: Tensor, indices: Tensor, rows: int, columns: int) -> Tensor:
    """Blocks beyond the lengths hold no pair. They go to a spare column, like unused indices."""
    if counts.shape[-1] > rows:
        counts, indices = counts[..., :rows], indices[..., :rows, :]
    is_used = torch.arange(indices.shape[-1], device=counts.device) < counts.unsqueeze(-1)
    targets = indices.clamp(max=columns).where(is_used & (indices >= 0), columns)
    shape = (*[1] * (3 - counts.dim()), *counts.shape)
    grid = counts.new_zeros((*shape, columns + 1), dtype=torch.bool)
    return grid.scatter_(3, targets.long().view(*shape, targets.shape[-1]), True)[..., :columns]
