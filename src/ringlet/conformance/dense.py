"""Attention written out from its definition, all in the dtype of its input."""

import itertools
from typing import Any

import torch
from torch import Tensor

from ..kernels.common.dropout import Dropout, threshold_for
from ..masks.block_sparse import BlockSparseMask


def visibility(queries: int, keys: int, options: dict[str, Any]) -> Tensor:
    left, right = (
        queries + keys if side is None else side for side in options.get("window", (None, None))
    )
    right = 0 if options.get("causal") else right
    rows, columns = [0, queries], [0, keys]
    if (cuts := options.get("cu_seqlens_q")) is not None:
        rows, columns = cuts.tolist(), options.get("cu_seqlens_k", cuts).tolist()
    visible = torch.zeros(queries, keys, dtype=torch.bool)
    for (top, bottom), (first, stop) in zip(*map(itertools.pairwise, (rows, columns)), strict=True):
        ahead = torch.arange(first - stop, 0) - torch.arange(top - bottom, 0)[:, None]
        visible[top:bottom, first:stop] = (ahead >= -left) & (ahead <= right)
    return visible


def attention(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> tuple[Tensor, Tensor]:
    """The output and the LSE, on the CPU."""
    batch, queries, heads, size = q.shape
    k, v = (x.repeat_interleave(heads // x.shape[2], 2) for x in (k, v))
    scores = torch.einsum("bihd,bjhd->bhij", q, k) * options.get("scale", size**-0.5)
    if cap := options.get("softcap"):
        scores = (scores / cap).tanh() * cap
    visible = visibility(queries, k.shape[1], options)
    if "key_mask" in options:
        visible = visible & options["key_mask"][:, None, None]
    if isinstance(mask := options.get("mask"), BlockSparseMask):
        mask = mask.keep.repeat_interleave(mask.sizes[0], 2).repeat_interleave(mask.sizes[1], 3)
        mask = mask[..., :queries, : k.shape[1]]
    if mask is not None and mask.dtype == torch.bool:
        visible = visible & mask
    elif mask is not None:
        visible, scores = visible & (mask != -torch.inf), scores + mask
    # A sink is one more score. Where there is none, the lowest number keeps an empty row finite.
    sinks = options.get("sinks", q.new_full((heads,), torch.finfo(q.dtype).min))
    scores = scores.masked_fill(~visible, -torch.inf)
    scores = torch.cat([scores, sinks[:, None, None].expand(batch, -1, queries, 1)], 3)
    weights, lse = scores.softmax(3)[..., :-1], scores.logsumexp(3)
    if "dropout_p" in options:
        dropout = Dropout(options["seed"], threshold_for(options["dropout_p"]))
        weights = weights * dropout.keep(batch, *map(range, weights.shape[1:])) * dropout.rescale
    if "sinks" not in options:
        lse = lse.masked_fill(~visible.any(-1), -torch.inf)
    return torch.einsum("bhij,bjhd->bihd", weights, v), lse
