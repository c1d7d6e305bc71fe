"""From FlexAttention's `BlockMask` to `keep` and `PartialBlocks`. `torch.compile` traces this.

The mask's lists are read and its `mask_mod` is run in each call, on the device. So both may change,
even inside a CUDA graph. The host needs only the number of partial blocks, to give them memory.
"""

import operator
import sys
from typing import Any

import torch
from torch import Tensor

from ..common.errors import UnsupportedError
from ..masks import block_lists
from ..masks.block_lists import BlockLists
from ..masks.block_sparse import CELL, BlockSparseMask, PartialBlocks
from ..masks.mask_mod import Scores, evaluate

_MODULE = "torch.nn.attention.flex_attention"
_LEAST_ROOM = 2  # The compiler treats sizes 0 and 1 apart, and can't ask for this one.


def is_flex_mask(x: Any) -> bool:
    """Without importing that class, which takes seconds."""
    module = sys.modules.get(_MODULE)
    return module is not None and isinstance(x, module.BlockMask)


def convert(
    mask: Any, scores: Scores, device: torch.device, is_traced: bool
) -> tuple[BlockSparseMask, PartialBlocks | None]:
    if tuple(mask.seq_lengths) != scores[2:]:
        raise ValueError(
            f"mask is a BlockMask for {mask.seq_lengths[0]} queries and {mask.seq_lengths[1]} "
            f"keys, but the call has {scores[2]} queries and {scores[3]} keys, before any "
            "sharding. Make it again with create_block_mask, for those lengths."
        )
    sizes = _block_size(mask, scores)
    grid = -(-scores[2] // sizes[0]), -(-scores[3] // sizes[1])
    lists = BlockLists(
        mask.kv_num_blocks, mask.kv_indices, mask.full_kv_num_blocks, mask.full_kv_indices
    )
    _check_lists(lists, scores, grid[0], device)
    has_pairs = all([size > 0 for size in scores]) and device.type != "meta"
    if not has_pairs or mask.mask_mod is sys.modules[_MODULE].noop_mask:
        return BlockSparseMask(block_lists.kept(lists, *grid), sizes), None
    if is_traced:
        keep, places, where = _find_op(*lists, *grid)
    elif count := block_lists.total(lists.counts):
        keep, places, where = block_lists.find_partial_blocks(lists, *grid, max(count, _LEAST_ROOM))
    else:
        return BlockSparseMask(block_lists.find_partial_blocks(lists, *grid, 0)[0], sizes), None
    blocks = evaluate(mask.mask_mod, where, keep.shape, sizes, scores)
    return BlockSparseMask(keep, sizes), PartialBlocks(places, blocks)


def _block_size(mask: Any, scores: Scores) -> tuple[int, int]:
    """A block that covers its whole side is cut to that side, whatever its size."""
    given = mask.BLOCK_SIZE
    pair = given if isinstance(given, (tuple, list)) else (given, given)
    height, width = (  # `index` makes them constants, even with `dynamic=True`.
        operator.index(size if size < length else max(-(-length // CELL), 1) * CELL)
        for size, length in zip(pair, scores[2:], strict=True)
    )
    if height % CELL or width % CELL:
        raise UnsupportedError(
            f"mask is a BlockMask whose BLOCK_SIZE is {given}, but our kernels need multiples of "
            f"{CELL}. Make it with create_block_mask(..., BLOCK_SIZE=128), from a mask_mod that "
            "describes the whole pattern."
        )
    return height, width


def _check_lists(lists: BlockLists, scores: Scores, rows: int, device: torch.device) -> None:
    shape = lists.counts.shape
    for name, x in zip(("kv", "kv", "full_kv", "full_kv"), lists, strict=True):
        if x is not None and x.device != device:
            raise ValueError(
                f"mask is a BlockMask on {x.device} but q is on {device}. Pass "
                f"mask.to('{device}'), and move the tensors that its mask_mod reads."
            )
        is_counts = x is lists.counts or x is lists.full_counts
        if x is not None and (x.shape if is_counts else x.shape[:-1]) != shape:
            raise ValueError(
                f"mask has kv_num_blocks of shape {list(shape)}, but {name}_"
                f"{'num_blocks' if is_counts else 'indices'} of shape {list(x.shape)}. Give all "
                "its lists the same batch, heads and blocks of queries."
            )
    batch, heads = (1, 1, *shape[:-1])[-2:]
    if len(shape) > 3 or batch not in (1, scores[0]) or heads not in (1, scores[1]):
        raise ValueError(
            f"mask is a BlockMask whose [batch, heads] are {list(shape[:-1])}, but q's are "
            f"{[*scores[:2]]}. Make it with those as B and H, or with None."
        )
    if shape[-1] < rows:
        raise ValueError(
            f"mask is a BlockMask that lists {shape[-1]} blocks of queries, but its {scores[2]} "
            f"queries need {rows}. If it is a slice, set its seq_lengths to the slice's, and its "
            "mask_mod to one that adds the slice's offset."
        )


# To a tracer, the number of partial blocks is a size that depends on data.
@torch.library.custom_op(
    "ringlet::find_partial_blocks", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,)
)
def _find_op(
    counts: Tensor,
    indices: Tensor,
    full_counts: Tensor | None,
    full_indices: Tensor | None,
    rows: int,
    columns: int,
) -> list[Tensor]:
    lists = BlockLists(counts, indices, full_counts, full_indices)
    room = max(block_lists.total(counts), _LEAST_ROOM)
    found = block_lists.find_partial_blocks(lists, rows, columns, room)
    return [x.clone(memory_format=torch.contiguous_format) for x in found]


@_find_op.register_fake
def _(counts: Tensor, *arguments: Any) -> list[Tensor]:
    grid = (1, 1, *counts.shape[:-1])[-2:] + arguments[-2:]
    room = torch.library.get_ctx().new_dynamic_size(min=_LEAST_ROOM)
    shapes = (grid, torch.bool), (grid, torch.int32), ((room,), torch.int64)
    return [counts.new_empty(shape, dtype=dtype) for shape, dtype in shapes]
