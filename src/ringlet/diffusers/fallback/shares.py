"""Taking a rank's share of a tensor that every rank holds whole, and whether that gains."""

from typing import Any

import torch
from torch import Tensor

from ...parallel.mesh import Mesh
from ...parallel.sharding import Sharding
from ...parallel.speeds import DENSE_FLOPS, KERNEL_SECONDS, TRANSFER_SECONDS

# Assumed, for a gather with the copies that bring the shares into order.
_LATENCY, _SLOWER_THAN_THE_LINK = TRANSFER_SECONDS + 3 * KERNEL_SECONDS, 1.5


def gains(mesh: Mesh, flops: int, values: int, like: Tensor) -> bool:
    """Whether to share work whose result has so many values. Every rank gets the same answer.

    A CPU's ranks are for trying Ringlet out, at tiny sizes, so there all work is shared.
    """
    if mesh.size == 1 or not values:
        return False
    if like.device.type == "cpu":
        return True
    transfer = values * like.element_size() / mesh.ulysses_speed * _SLOWER_THAN_THE_LINK
    return (flops / DENSE_FLOPS - transfer) * (mesh.size - 1) / mesh.size > _LATENCY


def split(sharding: Sharding, x: Tensor, dim: int) -> Tensor:
    """Backward averages over the ranks, so that each has the whole tensor's one-device gradient."""
    if torch.is_grad_enabled() and x.requires_grad:
        return _Split.apply(x, sharding, dim)
    return sharding.split(x, dim)


def replicate(mesh: Mesh, x: Tensor) -> Tensor:
    """For a tensor that each rank uses whole, for its share of the result."""
    if torch.is_grad_enabled() and x.requires_grad:
        return _Split.apply(x.expand(mesh.size, *x.shape), Sharding(mesh, mesh.size), 0)[0]
    return x


def from_all_ranks(mesh: Mesh, x: Tensor) -> Tensor:
    """`x` with a part from each rank's copy, so that the copies are equal to the last bit."""
    sharding = Sharding(mesh, x.numel())
    return sharding.gather(sharding.split(x.flatten(), 0), 0).view(x.shape)


class _Split(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, sharding: Sharding, dim: int) -> Tensor:
        ctx.sharding, ctx.dim = sharding, dim
        return sharding.split(x, dim)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.sharding.gather(gradient / ctx.sharding._mesh.size, ctx.dim), None, None
