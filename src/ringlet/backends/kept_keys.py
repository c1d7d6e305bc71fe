"""Block masks on a dense kernel: each row of blocks attends to a copy of the keys that it keeps.

It reads the mask on the host, so it suits only a CPU.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..common.memory import part, wide
from ..kernels.common.call import Call
from ..masks.block_sparse import CELL
from .bias import BiasBackend
from .contract import Gradients

_MOST_QUERIES = 512  # in one call, so that the bias of a tall block isn't quadratic
_MOST_COPIED = 2**19  # elements of K in one call, for each thread: they should stay in its cache


class _Batch(NamedTuple):
    """One call of the kernel. Its entries are patterns that keep equally many cells."""

    entries: Tensor  # each one's index in q's batch
    patterns: Tensor
    queries: slice
    cells: Tensor  # of all the entries, end to end, as indices into `KeptKeys._in_cells`
    call: Call


class KeptKeys:
    """One call. A cell is `CELL` keys, and a pattern is one head, or all if they share `keep`."""

    def __init__(self, kernel: BiasBackend, q: Tensor, k: Tensor, v: Tensor, call: Call) -> None:
        assert call.block_mask is not None and call.mask is None
        self._kernel, self._call, self._q, self._keys = kernel, call, q, k.shape[1]
        keep, (self._height, self._width) = call.block_mask.keep, call.block_mask.sizes
        self._keep = keep if keep.stride(1) else keep[:, :1]
        self._patterns = self._keep.shape[1]
        self._kv_patterns = min(self._patterns, k.shape[2])
        # Cells lie on multiples of `CELL` in global positions, so the first and last are padded.
        self._before = call.first_key % CELL
        self._count = -(-(self._before + self._keys) // CELL)
        shown = k.new_zeros((len(k), self._count * CELL), dtype=torch.bool)
        self._real(shown)[:] = True if call.key_mask is None else call.key_mask
        self._shown = shown.unflatten(1, (-1, CELL))
        self._k, self._v = self._in_cells(k), self._in_cells(v)

    def forward(self) -> tuple[Tensor, Tensor]:
        out = self._q.new_zeros(self._q.shape)
        lse = out.new_full(out.shape[:3], -torch.inf, dtype=wide(out.dtype))
        for batch in self._batches():
            found, found_lse = self._kernel.kernel_forward(*self._operands(batch), batch.call)
            if batch.call.mask is not None:
                found_lse = found_lse.masked_fill(batch.call.mask.amax(3) < 0, -torch.inf)
            self._put(out, batch, found)
            self._put(lse, batch, found_lse.mT)
        return out, lse.mT

    def backward(self, dout: Tensor, out: Tensor, lse: Tensor) -> Gradients:
        dq = self._q.new_zeros(self._q.shape)
        dk, dv = (torch.zeros_like(x, dtype=wide(x.dtype)) for x in (self._k, self._v))
        for batch in self._batches():
            d_rows, rows, rows_lse = (self._take(x, batch) for x in (dout, out, lse.mT))
            q, k, v = self._operands(batch)
            found = self._kernel.kernel_backward(d_rows, q, k, v, rows, rows_lse.mT, batch.call)
            self._put(dq, batch, found[0])
            for total, share in zip((dk, dv), found[1:], strict=True):
                total.index_add_(0, batch.cells, share.reshape(-1, *total.shape[1:]).to(total))
        return dq, self._by_token(dk), self._by_token(dv)

    def _batches(self) -> Iterator[_Batch]:
        call, (entries, queries, *_) = self._call, self._q.shape
        starts = torch.arange(self._count, device="cpu") * CELL - self._before
        columns = (starts + call.first_key) // self._width * (self._keep.shape[3] > 1)
        has_keys, is_whole = self._shown.any(2)[:, None], self._shown.all(2)
        top = 0
        while top < queries:
            row, offset = divmod(call.first_query + top, self._height)
            rows = range(top, min(top + min(self._height - offset, _MOST_QUERIES), queries))
            top = rows.stop
            kept = self._keep[:, :, row if self._keep.shape[2] > 1 else 0].index_select(2, columns)
            kept = kept & has_keys & (starts < rows.stop) if call.causal else kept & has_keys
            kept = kept.view(entries * self._patterns, -1)
            by_count = defaultdict(list)
            for index, count in enumerate(kept.sum(1).tolist()):
                by_count[count].append(index)
            by_count.pop(0, None)
            for count, members in by_count.items():
                most = _MOST_COPIED * torch.get_num_threads() // (count * self._k[0].numel())
                for some in torch.tensor(members, device="cpu").split(max(most, 1)):
                    cells = kept[some].nonzero()[:, 1].view(-1, count)
                    yield self._batch(some, rows, cells, is_whole)

    def _batch(self, members: Tensor, rows: range, cells: Tensor, is_whole: Tensor) -> _Batch:
        entries, patterns = members // self._patterns, members % self._patterns
        bias = None
        if not is_whole[entries[:, None], cells].all():
            shown = self._shown[entries[:, None], cells].flatten(1)[:, None]
            bias = self._q.new_zeros(()).where(shown, -torch.inf)
        if self._call.causal:
            bias = self._with_diagonal(bias, rows, cells)
        sources = members // (self._patterns // self._kv_patterns)
        indices = (sources[:, None] * self._count + cells).flatten()
        call = Call(scale=self._call.scale, mask=None if bias is None else bias[:, None])
        return _Batch(entries, patterns, slice(rows.start, rows.stop), indices, call)

    def _with_diagonal(self, bias: Tensor | None, rows: range, cells: Tensor) -> Tensor | None:
        """Cells are in order, so only the last few can have keys that come after a query."""
        starts = cells * CELL - self._before
        late = int((starts + (CELL - 1) > rows.start).sum(1).max())
        if not late:
            return bias
        keys = (starts[:, -late:, None] + torch.arange(CELL, device="cpu")).flatten(1)[:, None]
        whole = self._q.new_empty(len(cells), len(rows), cells.shape[1] * CELL)
        whole[:] = 0 if bias is None else bias
        is_later = keys > torch.arange(rows.start, rows.stop, device="cpu")[:, None]
        whole[:, :, -late * CELL :].masked_fill_(is_later, -torch.inf)
        return whole

    def _operands(self, batch: _Batch) -> tuple[Tensor, Tensor, Tensor]:
        shape = len(batch.entries), -1, *self._k.shape[2:]
        k, v = (x.index_select(0, batch.cells).view(shape) for x in (self._k, self._v))
        return self._take(self._q, batch), k, v

    def _take(self, x: Tensor, batch: _Batch) -> Tensor:
        """From [batch, queries, heads, ...] to [entries, their queries, their heads, ...]."""
        return x.unflatten(2, (self._patterns, -1))[batch.entries, batch.queries, batch.patterns]

    def _put(self, x: Tensor, batch: _Batch, rows: Tensor) -> None:
        x.unflatten(2, (self._patterns, -1))[batch.entries, batch.queries, batch.patterns] = rows

    def _in_cells(self, x: Tensor) -> Tensor:
        """[batch x patterns of K/V x cells, CELL, heads in a pattern, size]."""
        batch, _, heads, size = x.shape
        cells = x.new_zeros(
            batch * self._kv_patterns * self._count, CELL, heads // self._kv_patterns, size
        )
        tokens = self._tokens_of(cells).copy_(x.unflatten(2, (self._kv_patterns, -1)))
        if self._call.key_mask is not None:  # Hidden keys may hold NaN.
            tokens[~self._call.key_mask] = 0
        return cells

    def _by_token(self, cells: Tensor) -> Tensor:
        return self._tokens_of(cells).flatten(2, 3)

    def _tokens_of(self, cells: Tensor) -> Tensor:
        """A view: [batch, keys, patterns of K/V, heads in a pattern, size]."""
        padded = cells.view(len(self._q), self._kv_patterns, -1, *cells.shape[2:])
        return self._real(padded.transpose(1, 2))

    def _real(self, padded: Tensor) -> Tensor:
        return part(padded, 1, range(self._before, self._before + self._keys))
