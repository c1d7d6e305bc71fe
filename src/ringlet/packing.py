"""Packed sequences. Their lengths stay on the device, so that they may change in a CUDA graph."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

_checked = WeakTensorKeyDictionary()


@dataclass(frozen=True)
class Packing:
    """Sequences laid end to end, and the window inside each one. All positions are global."""

    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    left: int | None
    right: int | None

    def key_bounds(self, first_query: int, queries: int) -> Tensor:
        """int32 [2, queries]: the first key that each query sees, and the one after its last."""
        own, other = self.cu_seqlens_q, self.cu_seqlens_k
        return _bounds(own, other, first_query, queries, self.left, self.right)

    def query_bounds(self, first_key: int, keys: int) -> Tensor:
        """int32 [2, keys]: the same for the queries that see each key."""
        own, other = self.cu_seqlens_k, self.cu_seqlens_q
        return _bounds(own, other, first_key, keys, self.right, self.left)


def _bounds(
    own: Tensor, other: Tensor, first: int, count: int, before: int | None, after: int | None
) -> Tensor:
    positions = torch.arange(first, first + count, device=own.device, dtype=own.dtype)
    following = torch.searchsorted(own.contiguous(), positions, right=True)
    start = other[following - 1]
    # Padding lies past the last sequence, so this gives it an empty range.
    following = following.clamp(max=len(own) - 1)
    stop = other[following]
    diagonal = positions + (stop - own[following])
    if before is not None:
        start = torch.maximum(start, diagonal - before)
    if after is not None:
        stop = torch.minimum(stop, diagonal + (after + 1))
    return torch.stack([start, stop]).int()


def check_offsets(name: str, offsets: Tensor, tokens: int, may_read: bool) -> None:
    """Raise if `offsets` is malformed. Without `may_read`, the device checks it in its own time."""
    # A model's layers share their offsets, and the check is eight launches. A graph must hold it.
    tracked = offsets.is_cuda and not (
        offsets.is_inference() or torch.cuda.is_current_stream_capturing()
    )
    if tracked and not may_read and _checked.get(offsets) == (offsets._version, tokens):
        return
    valid = (offsets[0] == 0) & (offsets[-1] <= tokens) & (offsets.diff() >= 0).all()
    rule = f"{name} must start at 0, never decrease, and end at or before the {tokens} tokens"
    if not may_read:
        torch._assert_async(valid, rule)
    elif not valid:
        raise ValueError(f"{rule}; got {offsets}. Pass running totals, such as [0, 3, 10].")
    if tracked:
        _checked[offsets] = offsets._version, tokens
