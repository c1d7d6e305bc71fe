"""Running a `mask_mod` on some blocks alone. It takes single positions, so it needs `vmap`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

# An eager `mask_mod` has temporaries in int64, so it gets about this many pairs at a time.
_PAIRS_AT_ONCE = 2**25

MaskMod = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
Scores = tuple[int, int, int, int]  # the unsharded [batch, heads, queries, keys]


def evaluate(
    mask_mod: MaskMod, where: Tensor, grid: torch.Size, sizes: tuple[int, int], scores: Scores
) -> Tensor:
    """`PartialBlocks.blocks`, for the blocks at these indices of the flattened grid."""
    if torch.compiler.is_compiling() or isinstance(where.shape[0], torch.SymInt):
        return _at_once(mask_mod, where, grid, sizes, scores)
    # Only the first part tells whether the result differs by batch entry and by head.
    pairs = sizes[0] * sizes[1] * (scores[0] // grid[0]) * (scores[1] // grid[1])
    parts, start = [], 0
    while start < len(where):
        stop = start + max(_PAIRS_AT_ONCE // pairs, 1)
        parts.append(_at_once(mask_mod, where[start:stop], grid, sizes, scores))
        pairs, start = parts[-1].shape[1:].numel(), stop
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def _at_once(
    mask_mod: MaskMod, where: Tensor, grid: torch.Size, sizes: tuple[int, int], scores: Scores
) -> Tensor:
    batch, heads, rows, columns = grid
    where, device = where.unsqueeze(1), where.device
    # Each index is [blocks, its values in a block]. Lists that are shared stand for all of them.
    b, h = (
        where // stride % size
        if size > 1
        else torch.arange(whole, device=device).expand(where.shape[0], -1)
        for size, whole, stride in (
            (batch, scores[0], heads * rows * columns),
            (heads, scores[1], rows * columns),
        )
    )
    # A ragged block repeats its last position, because `mask_mod` may index a tensor.
    i, j = (
        (block * size + torch.arange(size, device=device)).clamp(max=length - 1)
        for block, size, length in (
            (where // columns % rows, sizes[0], scores[2]),
            (where % columns, sizes[1], scores[3]),
        )
    )
    for axis in (3, 2, 1, 0):
        mask_mod = torch.vmap(mask_mod, tuple([0 if n == axis else None for n in range(4)]))
    with _IndexingOnDevice():
        shown = torch.vmap(mask_mod)(b, h, i, j)
    if shown.dtype != torch.bool or shown.dim() != 5:
        raise TypeError(
            f"mask has a mask_mod that returns {shown.dtype} of shape {list(shown.shape[5:])}. It "
            "must return one torch.bool, True where a key is visible."
        )
    for dim in (1, 2):  # `vmap` broadcasts a result that doesn't depend on an index.
        shown = shown.narrow(dim, 0, 1) if shown.stride(dim) == 0 else shown
    return shown


class _IndexingOnDevice(TorchFunctionMode):
    """`x[i]` would read a tensor of one element on the host, which `vmap` forbids.

    FlexAttention has a mode for that, but it takes milliseconds, and it copies an int index to the
    device, which a CUDA graph can't capture.
    """

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func is torch.Tensor.__getitem__:
            x, index = args[0], args[1] if isinstance(args[1], tuple) else (args[1],)
            if all([type(n) is int or _is_integer_tensor(n) for n in index]):
                for dim in reversed(range(len(index))):
                    x = x.select(dim, index[dim]) if type(index[dim]) is int else x
                tensors = [n for n in index if type(n) is not int]
                return torch.ops.aten.index.Tensor(x, tensors) if tensors else x
        return func(*args, **(kwargs or {}))


def _is_integer_tensor(x: Any) -> bool:
    return isinstance(x, Tensor) and x.dtype in (torch.int64, torch.int32)
