"""A mask with one entry for each block of queries and keys."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import register_pytree_node

from ..common.memory import take

CELL = 64  # Every block is a whole number of squares of this side.


@dataclass(frozen=True, eq=False)
class BlockSparseMask:
    """For `attention`'s `mask`: a query sees a key only if their block is kept. It is exact.

    Attributes:
        keep: bool, which broadcasts to [batch, heads, ceil(queries / size), ceil(keys / size)].
            It is read on the device in each call, so it may change inside a CUDA graph.
        block_size: A multiple of 64, or a pair of them for queries and keys.
    """

    keep: Tensor
    block_size: int | tuple[int, int] = 128

    def __post_init__(self) -> None:
        if not isinstance(self.keep, Tensor):
            raise TypeError(f"keep is a {type(self.keep).__name__}. Pass a bool tensor.")
        sizes, advice = self.sizes, f"Pass a multiple of {CELL}, or a pair for queries and keys."
        if len(sizes) != 2 or not all([type(size) is int for size in sizes]):
            raise TypeError(f"block_size is {self.block_size!r}. {advice}")
        if any([size <= 0 or size % CELL for size in sizes]):
            raise ValueError(f"block_size is {self.block_size!r}. {advice}")

    @property
    def sizes(self) -> tuple[int, ...]:
        """The queries and the keys in a block."""
        size = self.block_size
        return tuple(size) if isinstance(size, (tuple, list)) else (size, size)


class PartialBlocks(NamedTuple):
    """The kept blocks of a block mask that hide some of their pairs. No two share a place."""

    places: Tensor  # int32, shaped like `keep`: a block's place in `blocks`, or -1
    blocks: Tensor  # bool [count, 1 or batch, 1 or heads, queries in a block, keys in a block]


def kept_blocks(mask: BlockSparseMask, queries: range, keys: range) -> Tensor:
    """The part of a four-dimensional `keep` that these global positions touch."""
    keep = mask.keep
    for dim, tokens, size in zip((2, 3), (queries, keys), mask.sizes, strict=True):
        first, stop = tokens.start // size, -(-tokens.stop // size)
        keep = keep if keep.shape[dim] == 1 else keep.narrow(dim, first, stop - first)
    return keep


def blocks_of_runs(keep: Tensor, dim: int, runs: Iterable[range], size: int) -> Tensor:
    """The blocks along `dim` that these runs of positions touch, end to end."""
    if keep.shape[dim] == 1:
        return keep
    return take(keep, dim, [range(run.start // size, -(-run.stop // size)) for run in runs])


def kept_tokens(mask: BlockSparseMask, queries: range, keys: range) -> Tensor:
    """The same part as a dense mask."""
    keep = mask.keep
    for dim, tokens, size in zip((2, 3), (queries, keys), mask.sizes, strict=True):
        if keep.shape[dim] > 1:
            positions = torch.arange(tokens.start, tokens.stop, device=keep.device)
            keep = keep.index_select(dim, positions // size)
    return keep


def shown_pairs(partial: PartialBlocks, queries: range, keys: range) -> Tensor:
    """A dense mask of these global positions, which is True outside the partial blocks."""
    places, blocks = partial
    _, batch, heads, height, width = blocks.shape
    b, h, i, j = (
        torch.arange(run.start, run.stop, device=blocks.device)
        for run in (range(batch), range(heads), queries, keys)
    )
    place = places.index_select(2, i // height).index_select(3, j // width)
    inside = b[:, None, None, None], h[:, None, None], i[:, None] % height, j % width
    return blocks[(place.clamp(min=0), *inside)] | (place < 0)


def _rebuild(tensors: Any, block_size: Any) -> BlockSparseMask:
    """Tree functions put anything in place of a tensor, so nothing is checked."""
    mask = object.__new__(BlockSparseMask)
    vars(mask).update(keep=next(iter(tensors)), block_size=block_size)
    return mask


# So that a model that is given one can be replayed from a CUDA graph.
register_pytree_node(BlockSparseMask, lambda mask: ([mask.keep], mask.sizes), _rebuild)
