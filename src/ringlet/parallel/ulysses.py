"""Ulysses' all-to-all for any heads and lengths: from shards of tokens to heads, and back."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ..common import memory
from .collectives import Collectives
from .exchange import Shapes, pack, unpack
from .placement import Pool

Heads = Sequence[range]  # those of each rank


def _shapes_by_rank(tensors: Sequence[Tensor], heads: Sequence[Heads]) -> list[Shapes]:
    return [
        [(len(own), x.shape[3]) for x, own in zip(tensors, of_rank, strict=True)]
        for of_rank in zip(*heads, strict=True)
    ]


def _features(shapes: Shapes) -> int:
    return sum(map(math.prod, shapes))


def is_copied(heads: Heads) -> bool:
    """Whether several ranks hold one of the heads."""
    return sum(map(len, heads)) > max(own.stop for own in heads)


def _places(
    flat: Tensor, tensors: Sequence[Tensor], heads: Sequence[Heads]
) -> Iterator[tuple[Tensor, Tensor]]:
    """Matching views of tensors with all heads, and of a buffer for each rank, end to end."""
    batch, tokens = tensors[0].shape[:2]
    shapes = _shapes_by_rank(tensors, heads)
    if shapes.count(shapes[0]) == len(shapes) and not any(map(is_copied, heads)):
        buffers = flat.view(len(shapes), tokens, batch, _features(shapes[0]))
        for place, x in zip(unpack(buffers, shapes[0]), tensors, strict=True):
            yield place, x.unflatten(2, (len(shapes), place.shape[3])).movedim(2, 0)
        return
    for rank, buffer in enumerate(flat.split([tokens * batch * _features(s) for s in shapes])):
        places = unpack(buffer.view(tokens, batch, _features(shapes[rank])), shapes[rank])
        for place, x, own in zip(places, tensors, heads, strict=True):
            yield place, memory.part(x, 2, own[rank])


def scatter_heads(
    collectives: Collectives, pool: Pool, tensors: Sequence[Tensor], heads: Sequence[Heads]
) -> list[Tensor]:
    """From this rank's tokens with all heads, to the pool's tokens with this rank's heads."""
    batch, tokens = tensors[0].shape[:2]
    shapes = _shapes_by_rank(tensors, heads)
    features = _features(shapes[collectives.rank])
    sent = [tokens * batch * _features(of_rank) for of_rank in shapes]
    flat = tensors[0].new_empty(sum(sent))
    for place, x in _places(flat, tensors, heads):
        place.copy_(x)
    flat = collectives.all_to_all(flat, sent, [count * batch * features for count in pool.counts])
    buffer = flat.view(sum(pool.counts), batch, features)
    return unpack(memory.take(buffer, 0, pool.arrange), shapes[collectives.rank])


def gather_heads(
    collectives: Collectives,
    pool: Pool,
    tensors: Sequence[Tensor],
    heads: Sequence[Heads],
    memory_order: str,
    dtype: torch.dtype,
) -> list[Tensor]:
    """The adjoint of `scatter_heads`: a head that several ranks hold is summed."""
    batch, tokens = tensors[0].shape[0], pool.counts[collectives.rank]
    summed = any(map(is_copied, heads))
    dtype = memory.wide(dtype) if summed else dtype
    buffer = memory.take(pack(tensors, dtype), 0, pool.restore)
    flat = collectives.all_to_all(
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
