"""Summing blocks of tokens, choosing among them and attending to their means, in plain PyTorch.

For 16-bit tensors on an NVIDIA GPU, Triton kernels do each instead. A tensor of tokens here holds
one run of positions, which starts at `first` and may do so inside a block.
"""

import functools
import importlib
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...common.memory import wide
from ...common.triton_setup import runs_triton
from ...masks.router import BLOCK, Choice, Rule, Summaries, blocks_of, choose

_IN_CACHE, _IN_MEMORY = 2**20, 2**24  # elements at a time, on a CPU and on other devices


def exact_dtype(device: torch.device) -> torch.dtype:
    """For Note [Same blocks]. Apple's and Ascend's devices have no float64."""
    return torch.float64 if device.type in ("cpu", "cuda") else torch.float32


def block_sums(x: Tensor, first: int, shown: Tensor | None, squares: bool) -> Tensor:
    """[batch, blocks, heads, size], and with `squares`, the sums of those after each head's.

    `shown` is bool [batch, tokens], and the other tokens may hold NaN.
    """
    batch, tokens, heads, size = x.shape
    blocks, skew = len(blocks_of(range(first, first + tokens))), first % BLOCK
    sums = x.new_empty((batch, blocks, heads, size * (1 + squares)), dtype=exact_dtype(x.device))
    if sums.numel() and (kernels := _kernels_for(x.dtype, x.device, size)):
        return kernels.block_sums(x, skew, shown, sums)
    step = _at_a_time(x, batch * BLOCK * heads * size)
    for block in range(0, blocks, step):
        rows = slice(max(block * BLOCK - skew, 0), (block + step) * BLOCK - skew)
        own = x[:, rows] if shown is None else x[:, rows].where(shown[:, rows, None, None], 0)
        before = 0 if block else skew
        if (after := -(before + own.shape[1]) % BLOCK) or before:
            own = F.pad(own, (0, 0, 0, 0, before, after))
        own = own.unflatten(1, (-1, BLOCK)).to(sums.dtype, copy=True)
        sums[:, block : block + step, :, :size] = own.sum(2)
        if squares:
            sums[:, block : block + step, :, size:] = own.square_().sum(2)
    return sums


def summarize_and_choose(
    sums: list[Tensor],
    key_mask: Tensor | None,
    scale: float,
    dtype: torch.dtype,
    rule: Rule,
    rows: list[range],
) -> tuple[Summaries, Choice]:
    """From the `block_sums` of all of q and k, with squares, and of v. `dtype` is the tokens'."""
    q, k, v = sums
    size = k.shape[3] // 2
    if kernels := _kernels_for(dtype, q.device, max(size, v.shape[3])):
        return kernels.summarize_and_choose(sums, key_mask, scale, dtype, rule, rows)
    counts = _counts(rule.keys, key_mask, k).expand(len(k), -1)
    divisors, log_counts = counts.clamp(min=1)[:, :, None, None], counts.log()
    q = q * (scale / _counts(rule.queries, None, q))[..., None, None]
    q[..., size:] *= scale  # The squares take it twice.
    k, v = k / divisors, v / divisors
    nan_or_zero = (k.sum(3) + v.sum(3)) * 0
    choice = choose(q, k, log_counts[..., None] + nan_or_zero, rule, rows)
    k, v = (x.nan_to_num(0, 0, 0).to(dtype) for x in (k[..., :size], v))
    return Summaries(k, v, log_counts.to(wide(dtype))), choice


def _counts(tokens: int, shown: Tensor | None, like: Tensor) -> Tensor:
    """[batch or 1, blocks]: the visible tokens in each block."""
    if shown is None:
        left = torch.arange(tokens, 0, -BLOCK, device=like.device, dtype=like.dtype)
        return left.clamp_(max=BLOCK)[None]
    return F.pad(shown, (0, -tokens % BLOCK)).unflatten(1, (-1, BLOCK)).sum(2, dtype=like.dtype)


def merge_summaries(
    q: Tensor,
    first: int,
    summaries: Summaries,
    summarized: Tensor,
    scale: float,
    softcap: float | None,
    out: Tensor,
    lse: Tensor,
) -> None:
    """Merge attention to some summaries into the output and the LSE of the other blocks.

    `summarized` is bool [batch, heads, query blocks, key blocks], over the whole sequence.
    """
    if kernels := _kernels_for(q.dtype, q.device, max(q.shape[3], out.shape[3])):
        return kernels.merge_summaries(q, first, summaries, summarized, scale, softcap, out, lse)
    batch, tokens, heads, _ = q.shape
    k, v = (x.to(wide(q.dtype)).repeat_interleave(heads // x.shape[2], 2) for x in summaries[:2])
    k, v = k.permute(0, 2, 3, 1).contiguous(), v.transpose(1, 2).contiguous()
    step = _at_a_time(q, batch * heads * max(v.shape[2:]))
    with torch.autocast(q.device.type, enabled=False):
        for top in range(0, tokens, step):
            own, before = out[:, top : top + step].transpose(1, 2), lse[:, :, top : top + step]
            scores = (q[:, top : top + step].transpose(1, 2).to(k.dtype) @ k).mul_(scale)
            scores = scores.div_(softcap).tanh_().mul_(softcap) if softcap else scores
            rows = (first + top + torch.arange(own.shape[2], device=q.device)) // BLOCK
            scores = scores.add_(summaries.log_counts[:, None, None])
            scores = scores.where(summarized.index_select(2, rows), -torch.inf)
            after = torch.logaddexp(before, scores.logsumexp(3))
            shift = after.clamp(min=torch.finfo(after.dtype).min)[..., None]
            weighted = scores.sub_(shift).exp_() @ v
            own.copy_(weighted.addcmul_(own, (before[..., None] - shift).exp()))
            before.copy_(after)


def _at_a_time(x: Tensor, elements_in_each: int) -> int:
    return max((_IN_CACHE if x.is_cpu else _IN_MEMORY) // max(elements_in_each, 1), 1)


def _kernels_for(dtype: torch.dtype, device: torch.device, size: int) -> Any:
    return _kernels(device) if dtype.itemsize == 2 and size <= 256 else None


@functools.cache
def _kernels(device: torch.device) -> Any:
    return importlib.import_module(".triton_kernels", __package__) if runs_triton(device) else None
