"""Memory layouts. Inside Ringlet every tensor is indexed [batch, tokens, heads, size]."""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

_AXES = {"bhsd": (0, 2, 1, 3), "sbhd": (1, 0, 2, 3)}


def swap_layout(x: Tensor, layout: str) -> Tensor:
    """View a tensor in `layout` as "bshd", or the other way round."""
    if layout == "bshd":
        return x
    return x.transpose(1, 2) if layout == "bhsd" else x.transpose(0, 1)


def empty(like: Tensor, shape: Sequence[int], order: str, dtype: torch.dtype) -> Tensor:
    """An uninitialised tensor that is contiguous when viewed in the layout `order`."""
    if order == "bshd":
        return like.new_empty(*shape, dtype=dtype)  # Unpacked, it is parsed twice as fast.
    return swap_layout(like.new_empty([shape[axis] for axis in _AXES[order]], dtype=dtype), order)


def conform(x: Tensor, order: str, dtype: torch.dtype) -> Tensor:
    """`x` in that dtype and memory order, copied only if it isn't already."""
    if x.dtype == dtype and swap_layout(x, order).is_contiguous():
        return x
    return empty(x, x.shape, order, dtype).copy_(x)


def strides_in(order: str, shape: Sequence[int]) -> tuple[int, int, int, int]:
    """Those of `empty`'s result, if no size is 0."""
    batch, tokens, heads, size = shape
    if order == "bhsd":
        return heads * tokens * size, size, tokens * size, 1
    if order == "sbhd":
        return heads * size, batch * heads * size, size, 1
    return tokens * heads * size, heads * size, size, 1


def aligned(x: Tensor, may_broadcast: bool = False) -> Tensor:
    """`x` with contiguous rows that start on multiples of 16 bytes, copied only if it needs to be.

    Vendors' kernels also assume that no dimension is broadcast.
    """
    *outer, last = x.stride()
    is_aligned = last == 1 and (math.gcd(*outer) * x.itemsize | x.data_ptr()) % 16 == 0
    if is_aligned and (may_broadcast or 0 not in outer):
        return x
    return x.clone(memory_format=torch.contiguous_format)


def zeroed(x: Tensor, rows: Tensor) -> Tensor:
    """A contiguous copy with zeros in some rows: bool [batch, tokens], and perhaps heads."""
    bits = x.view(torch.int8) if x.element_size() == 1 else x  # FP8 can't be filled.
    return bits.masked_fill(rows[(..., *[None] * (4 - rows.dim()))], 0).contiguous().view(x.dtype)


def is_capturing(device: torch.device) -> bool:
    """Whether work on this device is being recorded into a graph."""
    ask = getattr(torch.get_device_module(device), "is_current_stream_capturing", None)
    return ask is not None and ask()


def wide(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which values of this one are summed."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def part(x: Tensor, dim: int, indices: range) -> Tensor:
    return x if len(indices) == x.shape[dim] else x.narrow(dim, indices.start, len(indices))


def take(x: Tensor, dim: int, runs: Iterable[range]) -> Tensor:
    """Those runs of `x`, end to end. A single run is a view."""
    parts = [part(x, dim, run) for run in runs] or [x.narrow(dim, 0, 0)]
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)


def broadcast_part(x: Tensor, dim: int, indices: range) -> Tensor:
    """Like `part`, for a tensor that may be broadcast along `dim`."""
    return x if x.shape[dim] == 1 else part(x, dim, indices)


def conform_heads_first(x: Tensor, order: str) -> Tensor:
    """`conform` for [batch, heads, tokens, size]. It makes no view of what is right already."""
    batch, heads, tokens, size = x.shape
    by_batch, by_token, by_head, _ = strides_in(order, (batch, tokens, heads, size))
    if x.stride() == (by_batch, by_head, by_token, 1):
        return x
    return conform(x.transpose(1, 2), order, x.dtype).transpose(1, 2)
