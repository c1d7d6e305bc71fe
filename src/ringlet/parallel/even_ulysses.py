"""Even Ulysses: the common case in which every rank gets as many heads, with one pack and unpack.

Both are plain tensor code, so that the compiler can fuse them with what comes before and after.
The heads may go in several groups, of which one travels while another is computed.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..common.memory import swap_layout, take
from . import exchange
from .collectives import Collectives
from .placement import Pool


def pack(tensors: Sequence[Tensor], ranks: int, groups: int) -> list[Tensor]:
    """For each group, q, k and v side by side, as [ranks, tokens, batch, features]."""
    by_group = [
        x.unflatten(2, (ranks, groups, x.shape[2] // ranks // groups)).flatten(4).transpose(0, 2)
        for x in tensors
    ]
    return [torch.cat([x[:, :, :, n] for x in by_group], 3).contiguous() for n in range(groups)]


def in_groups(packed: Tensor, widths: list[int], groups: int) -> list[Tensor]:
    """What `pack` gives for so many groups, from its one. `widths` are those of q, k and v."""
    by_group = [x.chunk(groups, 3) for x in packed.split(widths, 3)]
    return [torch.cat(qkv, 3) for qkv in zip(*by_group, strict=True)]


def unpack(received: Sequence[Tensor], value_size: int, memory_order: str) -> Tensor:
    """The output, from each group's [ranks, tokens, batch, features]."""
    parts = [x.transpose(0, 2) for x in received]
    out = (parts[0] if len(parts) == 1 else torch.cat(parts, 3)).flatten(2)
    out = out.unflatten(2, (out.shape[2] // value_size, value_size))
    return swap_layout(swap_layout(out, memory_order).contiguous(), memory_order)


def pipeline(
    collectives: Collectives,
    pool: Pool,
    packed: Sequence[Tensor],
    shapes: exchange.Shapes,
    attend: Callable[[int, list[Tensor]], Tensor],
) -> list[Tensor]:
    """Send each group's pack, call `attend(group, [q, k, v])`, and return what `unpack` takes.

    `shapes` are those of q, k and v in one group.
    """
    ranks, tokens, batch, features = packed[0].shape

    def start(x: Tensor, sent: list[int], received: list[int]) -> Callable[[], Tensor]:
        row = batch * x.shape[-1]
        arguments = x.flatten(), [n * row for n in sent], [n * row for n in received]
        if len(packed) > 1:
            return collectives.start_all_to_all(*arguments)
        result = collectives.all_to_all(*arguments)  # On the compute stream, it spares two waits.
        return lambda: result

    arrivals, returns = [start(x, [tokens] * ranks, pool.counts) for x in packed], []
    for group in range(len(packed)):
        buffer = arrivals.pop(0)().view(sum(pool.counts), batch, features)
        out = attend(group, exchange.unpack(take(buffer, 0, pool.arrange), shapes))
        out = take(exchange.pack([out], buffer.dtype), 0, pool.restore)
        returns.append(start(out, pool.counts, [tokens] * ranks))
    return [finish().view(ranks, tokens, batch, shapes[0][0] * shapes[2][1]) for finish in returns]
