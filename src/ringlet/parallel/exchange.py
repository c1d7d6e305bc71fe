"""The buffers in which tensors travel between ranks, and gathering a sequence's tokens.

Tensors travel together in one buffer, [tokens, batch, features]. With tokens outermost, what
arrives from several ranks is already one tensor, and kernels read q, k and v from it in place.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..common import memory
from .collectives import Collectives
from .placement import Pool

Shapes = Sequence[Sequence[int]]  # the (heads, size) of each tensor in a buffer


def unpack(buffer: Tensor, shapes: Shapes) -> list[Tensor]:
    parts = buffer.split([heads * size for heads, size in shapes], -1)
    return [
        x.unflatten(-1, shape).transpose(-4, -3) for x, shape in zip(parts, shapes, strict=True)
    ]


def pack(tensors: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    first = tensors[0]
    if len(tensors) == 1:
        return memory.conform(first, "sbhd", dtype).transpose(0, 1).flatten(2)
    if dtype.itemsize > 1 and all(x.dtype == dtype and x.stride(2) == x.shape[3] for x in tensors):
        # One vectorised kernel, where strided copies would take one each.
        return torch.cat([x.transpose(0, 1).flatten(2) for x in tensors], 2).contiguous()
    shapes = [x.shape[2:] for x in tensors]
    features = sum(map(math.prod, shapes))
    buffer = first.new_empty((first.shape[1], first.shape[0], features), dtype=dtype)
    for place, x in zip(unpack(buffer, shapes), tensors, strict=True):
        place.copy_(x)
    return buffer


def gather_tokens(collectives: Collectives, pool: Pool, x: Tensor) -> Tensor:
    """The pool's tokens, which lie along the first dimension, from each rank's own."""
    if collectives.size == 1:
        return x
    longest = max(pool.counts)
    if len(x) < longest:
        x = torch.cat([x, x.new_zeros((longest - len(x), *x.shape[1:]))])
    arrived = collectives.all_gather(x.contiguous()).flatten(0, 1)
    if min(pool.counts) < longest:
        real = [range(rank * longest, rank * longest + n) for rank, n in enumerate(pool.counts)]
        arrived = memory.take(arrived, 0, real)
    return memory.take(arrived, 0, pool.arrange)


def sum_tokens(collectives: Collectives, pool: Pool, x: Tensor) -> Tensor:
    """The adjoint of `gather_tokens`: this rank's tokens, summed over the ranks."""
    if collectives.size == 1:
        return x
    row, own = math.prod(x.shape[1:]), pool.counts[collectives.rank]
    flat = memory.take(x, 0, pool.restore).contiguous().flatten()
    flat = collectives.all_to_all(
        flat, [count * row for count in pool.counts], [own * row] * collectives.size
    )
    return flat.view(collectives.size, own, *x.shape[1:]).sum(0, dtype=memory.wide(x.dtype))
