"""How a sequence is divided among ranks, and moving tensors into and out of that division."""

import functools
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ..common.derivatives import refuse_tangent
from .agreement import Header
from .config import ContextParallelConfig, ParallelConfig
from .exchange import gather_tokens, sum_tokens
from .mesh import MESHES, Mesh, mesh_for
from .placement import ORDERS, Pool, bounds_of, pool, runs_by_rank


class Sharding:
    """The positions of a sequence that each rank holds. Build it on every rank, and reuse it.

    `order="zigzag"` gives each rank an early and a late run, which balances causal attention.
    `order="striped"` gives it 16 runs of whole blocks, which balances an uneven block mask.
    `length` may be a tuple, for streams that are each sharded and then joined, as text and image.
    """

    def __init__(
        self,
        config: ContextParallelConfig | ParallelConfig | Mesh,
        length: int | Sequence[int],
        order: str = "contiguous",
    ) -> None:
        lengths = tuple(length) if isinstance(length, (tuple, list)) else (length,)
        if not lengths or not all(isinstance(n, (int, torch.SymInt)) for n in lengths):
            raise TypeError(f"length is {length!r}. Pass the whole sequence's length, as an int.")
        self._lengths: tuple[int, ...] = lengths
        if any(n < 0 for n in self._lengths):
            raise ValueError(f"length is {length}. It must be 0 or more.")
        if order not in ORDERS:
            raise ValueError(f"order is {order!r}. Use 'contiguous', 'zigzag' or 'striped'.")
        self._mesh = config if isinstance(config, Mesh) else mesh_for(config)
        self._bounds = bounds_of(self._lengths, order, self._mesh.rank, self._mesh.size)
        self.order = order
        self.length = sum(self._lengths)
        self.local_length = sum([stop - start for start, stop in self._bounds])

    def __repr__(self) -> str:
        place = f"rank {self._mesh.rank} of {self._mesh.size}"
        return f"Sharding(length={self.length}, order={self.order!r}, {place})"

    @property
    def positions(self) -> Tensor:
        """The global position of each of this rank's tokens: int64, on the default device."""
        return torch.cat([torch.arange(start, stop) for start, stop in self._bounds])

    def split(self, x: Tensor, dim: int) -> Tensor:
        """This rank's shard of a tensor that every rank holds whole. It needs no communication."""
        if x.size(dim) != self.length:
            raise ValueError(
                f"x has size {x.size(dim)} in dim {dim}, but this Sharding is of length "
                f"{self.length}. Pass the whole sequence, and check `dim`."
            )
        if len(self._bounds) > 4:  # The backward of each `narrow` fills a whole tensor.
            cuts = [0, *(cut for bounds in self._bounds for cut in bounds), self.length]
            return torch.cat(
                x.split([stop - start for start, stop in pairwise(cuts)], dim)[1::2], dim
            )
        return torch.cat([x.narrow(dim, start, stop - start) for start, stop in self._bounds], dim)

    def gather(self, x: Tensor, dim: int) -> Tensor:
        """The whole tensor on every rank, from each rank's shard.

        Its backward sums over the ranks. So if each rank computes the same loss from the result,
        the average of their parameter gradients is the one-device gradient.
        """
        if self._mesh.size == 1:
            return self.split(x, dim)
        if forward_ad._current_level >= 0:
            refuse_tangent("x", x)
        whole = _gather(x.movedim(dim, 0), self._mesh.name, list(self._lengths), self.order)
        return whole.movedim(0, dim).contiguous()


def shard_fault(name: str, tokens: int, expected: int, mesh: Mesh) -> ValueError | None:
    if tokens == expected:
        return None
    return ValueError(
        f"{name} has length {tokens}, but `sharding` gives rank {mesh.rank} of {mesh.size} a shard "
        f"of length {expected}. Make the shard with `sharding.split`."
    )


@functools.lru_cache(maxsize=256)
def _pools(mesh: Mesh, lengths: tuple[int, ...], order: str) -> tuple[Pool, Pool]:
    """Those of this rank's Ulysses group, and of the ring."""
    runs, degree = runs_by_rank(lengths, order, mesh.size), mesh.ulysses.size
    groups = [pool(runs[first : first + degree], True) for first in range(0, mesh.size, degree)]
    return groups[mesh.ring.rank], pool([group.runs for group in groups], True)


@torch.library.custom_op("ringlet::gather", mutates_args=())
def _gather(x: Tensor, mesh_name: str, lengths: list[int], order: str) -> Tensor:
    mesh = MESHES[mesh_name]
    group, ring = _pools(mesh, tuple(lengths), order)
    if fault := shard_fault("x", len(x), group.counts[mesh.ulysses.rank], mesh):
        mesh.refuse(fault)
        raise fault
    with mesh.operation(_header(mesh, "gather", x, lengths, order), x.device):
        return gather_tokens(mesh.ring, ring, gather_tokens(mesh.ulysses, group, x))


@torch.library.custom_op("ringlet::gather_backward", mutates_args=())
def _gather_backward(x: Tensor, mesh_name: str, lengths: list[int], order: str) -> Tensor:
    mesh = MESHES[mesh_name]
    group, ring = _pools(mesh, tuple(lengths), order)
    with mesh.operation(_header(mesh, "the backward of gather", x, lengths, order), x.device):
        return sum_tokens(mesh.ulysses, group, sum_tokens(mesh.ring, ring, x)).to(x.dtype)


def _header(mesh: Mesh, operation: str, x: Tensor, lengths: list[int], order: str) -> Header:
    fields = {"dtype": x.dtype, "other sizes": x.shape[1:], "length": lengths, "order": order}
    return mesh.header({"operation": operation, **fields})


@_gather.register_fake
def _(x: Tensor, mesh_name: str, lengths: list[int], order: str) -> Tensor:
    return x.new_empty((sum(lengths), *x.shape[1:]))


@_gather_backward.register_fake
def _(x: Tensor, mesh_name: str, lengths: list[int], order: str) -> Tensor:
    return x.new_empty((Sharding(MESHES[mesh_name], lengths, order).local_length, *x.shape[1:]))


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.sharding = inputs[1:]


_gather.register_autograd(
    lambda ctx, gradient: (_gather_backward(gradient, *ctx.sharding), None, None, None),
    setup_context=_remember,
)


def stack_over_ranks(x: Tensor, mesh: Mesh) -> Tensor:
    """Every rank's `x`, along a new first dimension. It is differentiable, as `gather` is."""
    return Sharding(mesh, mesh.size).gather(x[None], 0)
