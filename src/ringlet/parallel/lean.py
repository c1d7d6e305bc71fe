"""Ulysses in its common case, where every rank gets as many heads: one pack, and one unpack.

Both are plain tensor code, so that the compiler can fuse them with what comes before and after.
The heads may go in several groups, of which one travels while another is computed.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..memory import swap_layout
from ..problem import Options
from .speeds import ATTENTION_FLOPS, best_groups
from .team import Team


def head_groups(
    team: Team, shapes: Sequence[Sequence[int]], dtype: torch.dtype, options: Options
) -> int:
    """How many groups of heads travel, or 0 if this isn't the common case."""
    ranks, (q, k, v) = team.ulysses.size, shapes
    if ranks == 1 or options.quantize or dtype.itemsize == 1:
        return 0
    if options.query_lengths != options.key_lengths or options.query_order != options.key_order:
        return 0
    if q[:2] != k[:2] or k[:3] != v[:3] or not k[2] or q[2] % ranks or k[2] % ranks:
        return 0
    if team.ring.size > 1:  # NCCL can deadlock if two groups' transfers run at once.
        return 1
    return best_groups(*demand(ranks, shapes, dtype, options), team.ulysses_speed, k[2] // ranks)


def demand(
    ranks: int, shapes: Sequence[Sequence[int]], dtype: torch.dtype, options: Options
) -> tuple[float, float]:
    """About how many seconds a rank computes, and how many bytes it sends."""
    (batch, _, heads, head_size), (_, _, kv_heads, value_size) = shapes[0], shapes[2]
    tokens, width = sum(options.query_lengths), batch * (head_size + value_size) / ranks
    operations = tokens * tokens * heads * width * (1 if options.causal else 2)
    size = tokens * (heads + kv_heads) * width * dtype.itemsize * (ranks - 1) / ranks
    return operations / ATTENTION_FLOPS, size


def pack(tensors: Sequence[Tensor], ranks: int, groups: int) -> list[Tensor]:
    """For each group, q, k and v side by side, as [ranks, tokens, batch, features]."""
    by_group = [
        x.unflatten(2, (ranks, groups, x.shape[2] // ranks // groups)).flatten(4).transpose(0, 2)
        for x in tensors
    ]
    return [torch.cat([x[:, :, :, n] for x in by_group], 3).contiguous() for n in range(groups)]


def unpack(received: Sequence[Tensor], value_size: int, memory_order: str) -> Tensor:
    """The output, from each group's [ranks, tokens, batch, features]."""
    parts = [x.transpose(0, 2) for x in received]
    out = (parts[0] if len(parts) == 1 else torch.cat(parts, 3)).flatten(2)
    out = out.unflatten(2, (out.shape[2] // value_size, value_size))
    return swap_layout(swap_layout(out, memory_order).contiguous(), memory_order)
