"""Moving tokens and heads between ranks.

Tensors travel together in one buffer, [tokens, batch, features]. With tokens outermost, what
arrives from several ranks is already one tensor, and kernels read q, k and v from it in place.
"""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from .. import memory
from .link import Link
from .placement import Pool

Heads = Sequence[range]  # those of each rank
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


def _shapes_by_rank(tensors: Sequence[Tensor], heads: Sequence[Heads]) -> list[Shapes]:
    return [
        [(len(own), x.shape[3]) for x, own in zip(tensors, of_rank, strict=True)]
        for of_rank in zip(*heads, strict=True)
    ]


def _features(shapes: Shapes) -> int:
    return sum(map(math.prod, shapes))


def _is_copied(heads: Heads) -> bool:
    return sum(map(len, heads)) > max(own.stop for own in heads)


def _places(
    flat: Tensor, tensors: Sequence[Tensor], heads: Sequence[Heads]
) -> Iterator[tuple[Tensor, Tensor]]:
    """Matching views of tensors with all heads, and of a buffer for each rank, end to end."""
    batch, tokens = tensors[0].shape[:2]
    shapes = _shapes_by_rank(tensors, heads)
    if shapes.count(shapes[0]) == len(shapes) and not any(map(_is_copied, heads)):
        buffers = flat.view(len(shapes), tokens, batch, _features(shapes[0]))
        for place, x in zip(unpack(buffers, shapes[0]), tensors, strict=True):
            yield place, x.unflatten(2, (len(shapes), place.shape[3])).movedim(2, 0)
        return
    for rank, buffer in enumerate(flat.split([tokens * batch * _features(s) for s in shapes])):
        places = unpack(buffer.view(tokens, batch, _features(shapes[rank])), shapes[rank])
        for place, x, own in zip(places, tensors, heads, strict=True):
            yield place, memory.part(x, 2, own[rank])


def scatter_heads(
    link: Link, pool: Pool, tensors: Sequence[Tensor], heads: Sequence[Heads]
) -> list[Tensor]:
    """From this rank's tokens with all heads, to the pool's tokens with this rank's heads."""
    batch, tokens = tensors[0].shape[:2]
    shapes = _shapes_by_rank(tensors, heads)
    features = _features(shapes[link.rank])
    sent = [tokens * batch * _features(of_rank) for of_rank in shapes]
    flat = tensors[0].new_empty(sum(sent))
    for place, x in _places(flat, tensors, heads):
        place.copy_(x)
    flat = link.all_to_all(flat, sent, [count * batch * features for count in pool.counts])
    buffer = flat.view(sum(pool.counts), batch, features)
    return unpack(memory.take(buffer, 0, pool.arrange), shapes[link.rank])


def gather_heads(
    link: Link,
    pool: Pool,
    tensors: Sequence[Tensor],
    heads: Sequence[Heads],
    memory_order: str,
    dtype: torch.dtype,
) -> list[Tensor]:
    """The adjoint of `scatter_heads`: a head that several ranks hold is summed."""
    batch, tokens = tensors[0].shape[0], pool.counts[link.rank]
    summed = any(map(_is_copied, heads))
    dtype = memory.wide(dtype) if summed else dtype
    buffer = memory.take(pack(tensors, dtype), 0, pool.restore)
    flat = link.all_to_all(
        buffer.flatten(),
        [count * batch * buffer.shape[2] for count in pool.counts],
        [tokens * batch * _features(of_rank) for of_rank in _shapes_by_rank(tensors, heads)],
    )
    results = [
        memory.empty(flat, (batch, tokens, own[-1].stop, x.shape[3]), memory_order, dtype)
        for x, own in zip(tensors, heads, strict=True)
    ]
    if summed:
        results = [x.zero_() for x in results]
    for place, x in _places(flat, results, heads):
        (x.add_ if summed else x.copy_)(place)
    return results


def gather_tokens(link: Link, pool: Pool, x: Tensor) -> Tensor:
    """The pool's tokens, which lie along the first dimension, from each rank's own."""
    if link.size == 1:
        return x
    longest = max(pool.counts)
    if len(x) < longest:
        x = torch.cat([x, x.new_zeros((longest - len(x), *x.shape[1:]))])
    arrived = link.all_gather(x.contiguous()).flatten(0, 1)
    if min(pool.counts) < longest:
        real = [range(rank * longest, rank * longest + n) for rank, n in enumerate(pool.counts)]
        arrived = memory.take(arrived, 0, real)
    return memory.take(arrived, 0, pool.arrange)


def sum_tokens(link: Link, pool: Pool, x: Tensor) -> Tensor:
    """The adjoint of `gather_tokens`: this rank's tokens, summed over the ranks."""
    if link.size == 1:
        return x
    row, own = math.prod(x.shape[1:]), pool.counts[link.rank]
    flat = memory.take(x, 0, pool.restore).contiguous().flatten()
    flat = link.all_to_all(flat, [count * row for count in pool.counts], [own * row] * link.size)
    return flat.view(link.size, own, *x.shape[1:]).sum(0, dtype=memory.wide(x.dtype))
