"""Packed sequences. Their lengths stay on the device, so that they may change in a CUDA graph."""

import functools
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from ..common.memory import is_capturing

NO_LIMIT = 2**30
_checked = WeakTensorKeyDictionary()


@dataclass(frozen=True)
class Packing:
    """Sequences laid end to end, and the window inside each one.

    Tokens are numbered by their global positions, except in a block table.

    Note [Block table]
    A ring step may hold several runs of queries and of keys, and so a table of blocks. The runs are
    stored in order, so the keys that a query sees still lie side by side, and one range for each
    row describes the whole table. Tokens are then numbered as they are stored. A band that isn't
    packed counts as one sequence.
    """

    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    left: int | None
    right: int | None
    query_runs: tuple[range, ...] = (range(NO_LIMIT),)  # global positions, rising
    key_runs: tuple[range, ...] = (range(NO_LIMIT),)

    def transposed(self) -> "Packing":
        """The same mask, with queries and keys exchanged."""
        offsets, runs = (self.cu_seqlens_k, self.cu_seqlens_q), (self.key_runs, self.query_runs)
        return Packing(*offsets, self.right, self.left, *runs)

    def key_bounds(self, first_query: int, queries: int) -> Tensor:
        """int32 [2, queries]: the first key that each query sees, and the one after its last."""
        own, other = self.cu_seqlens_q, self.cu_seqlens_k
        first = first_query + self.query_runs[0].start
        positions = torch.arange(first, first + queries, device=own.device, dtype=own.dtype)
        for earlier, later in pairwise(self.query_runs):
            positions += (positions >= earlier.stop) * (later.start - earlier.stop)
        following = torch.searchsorted(own.contiguous(), positions, right=True)
        start = other[following - 1]
        # Padding lies past the last sequence, so this gives it an empty range.
        following = following.clamp(max=len(own) - 1)
        stop = other[following]
        diagonal = positions + (stop - own[following])
        if self.left is not None:
            start = torch.maximum(start, diagonal - self.left)
        if self.right is not None:
            stop = torch.minimum(stop, diagonal + (self.right + 1))
        bounds = torch.stack([start, stop]).int()
        stored_before = [(bounds - run.start).clamp_(0, len(run)) for run in self.key_runs]
        return functools.reduce(torch.add, stored_before)

    def query_bounds(self, first_key: int, keys: int) -> Tensor:
        """int32 [2, keys]: the same for the queries that see each key."""
        return self.transposed().key_bounds(first_key, keys)


def check_offsets(name: str, offsets: Tensor, tokens: int, may_read: bool) -> None:
    """Raise if `offsets` is malformed. Without `may_read`, the device checks it in its own time."""
    # A model's layers share their offsets, and the check is eight launches. A graph must hold it.
    tracked = not (offsets.is_cpu or offsets.is_inference() or is_capturing(offsets.device))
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
