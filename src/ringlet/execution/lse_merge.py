"""The LSE merge, and sums of gradients, in fp32. A block that covers everything isn't copied."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..common.memory import part, wide


class Sum:
    """A [batch, tokens, heads, size] tensor, summed from runs of tokens."""

    def __init__(self, like: Tensor, shape: Sequence[int]) -> None:
        self._like, self._shape = like, shape
        self._total: Tensor | None = None

    def covers(self, tokens: range) -> bool:
        """Whether these tokens would be the first and only ones so far."""
        return self._total is None and len(tokens) == self._shape[1]

    def add(self, tokens: range, x: Tensor) -> None:
        if self.covers(tokens):
            self._total = x
        else:
            self.rows(tokens).add_(x)

    def rows(self, tokens: range) -> Tensor:
        self._total = self.total().to(wide(self._like.dtype))
        return part(self._total, 1, tokens)

    def total(self) -> Tensor:
        if self._total is None:
            self._total = self._like.new_zeros(self._shape, dtype=wide(self._like.dtype))
        return self._total


class Merge:
    """The output and LSE over all the keys so far."""

    def __init__(self, like: Tensor, shape: Sequence[int], sinks: Tensor | None) -> None:
        self._like, self._shape = like, shape
        self.sinks = sinks  # that are still to be merged, to broadcast like the LSE
        self._out = Sum(like, shape)
        self._lse: Tensor | None = None

    def covers(self, queries: range) -> bool:
        return self._out.covers(queries)

    def rows(self, queries: range) -> tuple[Tensor, Tensor]:
        """Those queries' output and LSE so far, to be updated in place."""
        return self._out.rows(queries), part(self._lse_so_far(), 2, queries)

    def add(self, queries: range, out: Tensor | None, lse: Tensor) -> None:
        """Merge in more keys. `out` is None for keys whose values are 0."""
        if out is not None and self.covers(queries):
            self._out.add(queries, out)
            self._lse = lse
            return
        rows, old = self.rows(queries)
        # The difference is NaN if both are empty; then both outputs are 0, and any weights will do.
        lead = (lse - old).nan_to_num_().transpose(1, 2).unsqueeze(3)
        rows.mul_((-lead).sigmoid_())
        if out is not None:
            rows.addcmul_(out, lead.sigmoid_())
        torch.logaddexp(old, lse, out=old)

    def result(self) -> tuple[Tensor, Tensor]:
        if self.sinks is not None:
            self.add(range(self._shape[1]), None, self.sinks)
            self.sinks = None
        return self._out.total(), self._lse_so_far()

    def _lse_so_far(self) -> Tensor:
        if self._lse is None:
            batch, queries, heads, _ = self._shape
            dtype = wide(self._like.dtype)
            self._lse = self._like.new_full((batch, heads, queries), -torch.inf, dtype=dtype)
        return self._lse
