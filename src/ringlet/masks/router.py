"""The router of `sparsity`: from the blocks' means and spreads, to the blocks computed in full.

Note [Same blocks]
Two blocks can score so alike that one rounding error decides between them, and the order of a sum
depends on the sharding and on the GEMM's shape. So the sums and the scores are made in float64,
where they are exact or nearly so, and only then rounded. Ties go to the earlier block.

On a GPU, `kernels/summaries/choosing.py` makes the same choice.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .varlen import NO_LIMIT, Packing

BLOCK = 128  # tokens, from global multiples of this
_MOST_SCORES = 2**24  # at a time
# The best of a block's keys lies about so many standard deviations above their mean. A block whose
# keys differ much is also the one that its summary serves worst.
DEVIATIONS = 3


class Rule(NamedTuple):
    """What decides beside the scores."""

    sparsity: float
    exact_tokens: tuple[int, ...]  # empty, or the start and the stop
    queries: int  # in the whole call
    keys: int
    packing: Packing | None  # the band and the sequences, unless every query sees every key

    @property
    def even_budget(self) -> int:
        """How many blocks a row computes in full, if there is no band."""
        return math.ceil((1 - self.sparsity) * self.keys / BLOCK - 1e-9)

    @property
    def is_causal(self) -> bool:
        return bool(self.packing and self.packing.left is None and self.packing.right is not None)


class Choice(NamedTuple):
    """bool [batch, heads, query blocks, key blocks]. A block that is neither is hidden."""

    keep: Tensor
    summarized: Tensor


class Summaries(NamedTuple):
    """Each block of keys, as if all its visible keys and values were their means."""

    k: Tensor  # [batch, blocks, K/V heads, size], finite
    v: Tensor
    log_counts: Tensor  # fp32 [batch, blocks]


def blocks_of(tokens: range) -> range:
    """Those that hold any of these positions."""
    return range(tokens.start // BLOCK, -(-tokens.stop // BLOCK)) if tokens else range(0)


def parts_of(rows: list[range], scores_in_a_row: int) -> list[range]:
    """As many rows as are scored at a time."""
    step = max(_MOST_SCORES // scores_in_a_row, 1)
    return [run[top : top + step] for run in rows for top in range(0, len(run), step)]


def choose(q: Tensor, k: Tensor, log_counts: Tensor, rule: Rule, rows: list[range]) -> Choice:
    """Decide these rows of blocks, and leave the others hidden.

    q and k are float64 [batch, blocks, heads, 2 * size]: each block's mean, and then the mean of
    its squares. q is scaled. `log_counts` is like k without its size: of the visible keys, or NaN
    where a mean isn't finite.
    """
    batch, height, heads, _ = q.shape
    shape = batch, heads, height, k.shape[1]
    parts = parts_of(rows, batch * heads * k.shape[1])
    if parts == [range(height)]:
        return _choose_rows(q, k, log_counts, rule, parts[0])
    whole = Choice(*q.new_zeros((2, *shape), dtype=torch.bool))
    for part in parts:
        for table, chosen in zip(whole, _choose_rows(q, k, log_counts, rule, part), strict=True):
            table[:, :, part.start : part.stop] = chosen
    return whole


def _choose_rows(q: Tensor, k: Tensor, log_counts: Tensor, rule: Rule, rows: range) -> Choice:
    scores = _scores(q[:, rows.start : rows.stop], k, log_counts)
    # A block without visible keys scores -inf. One that holds NaN must be seen, so as to show it.
    visible, optional = scores != -torch.inf, scores.isfinite()
    budget: Tensor | int = rule.even_budget
    if rule.packing is not None:
        in_reach, is_whole = _reach(rule, rule.packing, rows)
        visible &= in_reach
        optional &= is_whole
        if rule.is_causal:
            optional &= visible.cumsum(3) > 1  # A decoder gives its first token much of the weight.
        spent = (visible & ~optional).sum(3, keepdim=True)
        budget = (_budget(rule, rule.packing, rows) - spent).clamp_(min=1)
    if rule.exact_tokens:
        exact = blocks_of(range(*rule.exact_tokens))
        optional[:, :, :, exact.start : exact.stop] = False
        optional[:, :, max(exact.start - rows.start, 0) : max(exact.stop - rows.start, 0)] = False
    order = scores.where(optional, -torch.inf).argsort(dim=3, descending=True, stable=True)
    is_late = torch.arange(k.shape[1], device=k.device) >= budget
    summarized = torch.empty_like(optional).scatter_(3, order, is_late.expand_as(order))
    summarized &= optional
    return Choice(visible ^ summarized, summarized)


def _scores(q: Tensor, k: Tensor, log_counts: Tensor) -> Tensor:
    """[batch, heads, rows, key blocks]. The spread treats the keys' channels as independent."""
    q_mean, q_square = q.unflatten(2, (k.shape[2], -1)).chunk(2, -1)
    k_mean, k_square = k.chunk(2, -1)
    k_variance = k_square.addcmul(k_mean, k_mean, value=-1).clamp_(min=0)
    spread = torch.einsum("bihgd,bjhd->bhgij", q_square, k_variance).sqrt_()
    scores = torch.einsum("bihgd,bjhd->bhgij", q_mean, k_mean).add_(spread, alpha=DEVIATIONS)
    return scores.add_(log_counts.transpose(1, 2)[:, :, None, None]).flatten(1, 2).float()


def _reach(rule: Rule, packing: Packing, rows: range) -> tuple[Tensor, Tensor]:
    """[rows, key blocks]: where any query sees a key, and where each sees them all."""
    tokens = range(rule.queries)[rows.start * BLOCK : rows.stop * BLOCK]
    bounds = packing.key_bounds(tokens.start, len(tokens))
    bounds = torch.cat([bounds, bounds[:, -1:].expand(2, -len(tokens) % BLOCK)], 1)
    first, stop = bounds.view(2, len(rows), BLOCK)
    is_empty = first >= stop
    least_first, most_first = first.masked_fill(is_empty, NO_LIMIT).aminmax(dim=1, keepdim=True)
    least_stop, most_stop = stop.masked_fill(is_empty, 0).aminmax(dim=1, keepdim=True)
    left = torch.arange(0, rule.keys, BLOCK, device=bounds.device)
    right = (left + BLOCK).clamp_(max=rule.keys)
    return (right > least_first) & (left < most_stop), (left >= most_first) & (right <= least_stop)


def _budget(rule: Rule, packing: Packing, rows: range) -> Tensor:
    """[rows, 1]: how many blocks each row computes in full.

    All rows of a sequence get as many. Under a causal mask, that leaves the early rows exact, which
    halves the error of giving each row the same share.
    """
    own, other = packing.cu_seqlens_q.contiguous(), packing.cu_seqlens_k
    tops = torch.arange(rows.start * BLOCK, rows.stop * BLOCK, BLOCK, device=own.device)
    sequence = torch.searchsorted(own, tops, right=True) - 1
    queries, most = (F.pad(x.diff(), (0, 1))[sequence, None].float() for x in (own, other))
    most = most.clamp(max=rule.keys)
    if packing.left is not None and packing.right is not None:
        most = most.clamp(max=packing.left + packing.right + 1)
    least = (most - queries).clamp(min=0) if rule.is_causal else most
    # The rows see from `least` to `most` keys. This many for each leaves `sparsity` of the area.
    even = (1 - rule.sparsity) * (least + most) / 2
    beyond_early_rows = most - (rule.sparsity * (most - least) * (most + least)).sqrt()
    return (even.where(even <= least, beyond_early_rows) / BLOCK - 1e-3).ceil()
