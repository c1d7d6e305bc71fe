"""Packed sequences. Their lengths stay on the device, so that they may change in a CUDA graph."""

import functools
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate, pairwise

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from ..common.memory import is_capturing

NO_LIMIT = 2**30
_FEW_RUNS = 8  # Up to so many, a pass over the rows for each is quicker than a search.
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

    @property
    def has_many_runs(self) -> bool:
        return max(len(self.query_runs), len(self.key_runs)) > _FEW_RUNS

    def transposed(self) -> "Packing":
        """The same mask, with queries and keys exchanged."""
        offsets, runs = (self.cu_seqlens_k, self.cu_seqlens_q), (self.key_runs, self.query_runs)
        return Packing(*offsets, self.right, self.left, *runs)

    def key_bounds(self, first_query: int, queries: int) -> Tensor:
        """int32 [2, queries]: the first key that each query sees, and the one after its last."""
        own, other = self.cu_seqlens_q, self.cu_seqlens_k
        # A search needs the runs on the device, and a graph can't record their copy from the host.
        searches = self.has_many_runs and not is_capturing(own.device)
        rows = range(first_query, first_query + queries)
        positions = _positions(rows, self.query_runs, own, searches)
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
        return _stored_before(torch.stack([start, stop]).int(), self.key_runs, searches)

    def query_bounds(self, first_key: int, keys: int) -> Tensor:
        """int32 [2, keys]: the same for the queries that see each key."""
        return self.transposed().key_bounds(first_key, keys)


def _positions(rows: range, runs: tuple[range, ...], like: Tensor, searches: bool) -> Tensor:
    """The global positions of the tokens that are stored in these rows."""
    first = rows.start + (0 if searches else runs[0].start)
    tokens = torch.arange(first, first + len(rows), device=like.device, dtype=like.dtype)
    if searches:
        starts, _, stored = _table_of(runs, like)
        return tokens + (starts - stored)[torch.searchsorted(stored, tokens, right=True) - 1]
    for earlier, later in pairwise(runs):
        tokens += (tokens >= earlier.stop) * (later.start - earlier.stop)
    return tokens


def _stored_before(positions: Tensor, runs: tuple[range, ...], searches: bool) -> Tensor:
    """How many tokens of the runs come before each position."""
    if searches:
        starts, sizes, stored = _table_of(runs, positions)
        run = (torch.searchsorted(starts, positions, right=True) - 1).clamp_(min=0)
        return stored[run] + (positions - starts[run]).clamp_(min=0).minimum(sizes[run])
    return functools.reduce(torch.add, [(positions - x.start).clamp_(0, len(x)) for x in runs])


def _table_of(runs: tuple[range, ...], like: Tensor) -> Tensor:
    """[3, runs]: each one's first position, its size and its first row."""
    sizes = list(map(len, runs))
    columns = [run.start for run in runs], sizes, list(accumulate(sizes[:-1], initial=0))
    table = torch.tensor(columns, dtype=like.dtype, device="cpu", pin_memory=like.is_cuda)
    return table.to(like.device, non_blocking=True)


def read_sequences(cu_seqlens_q: Tensor, cu_seqlens_k: Tensor) -> Callable[[range], range]:
    """From some queries to the keys of their sequences. This waits for the device."""
    own, other = cu_seqlens_q.tolist(), cu_seqlens_k.tolist()

    def keys_of(queries: range) -> range:
        first, last = (bisect_right(own, query) - 1 for query in (queries[0], queries[-1]))
        return range(other[first], other[min(last + 1, len(other) - 1)])

    return keys_of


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
