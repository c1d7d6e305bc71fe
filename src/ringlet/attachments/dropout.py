"""Dropout on a shard.

Every rank draws keys for all the ranks from torch's generator, and makes its mask from its own
key. So the masks are independent, the generators advance alike however unequal the shards are,
and checkpointing, which restores the generators, gets the same mask again.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from ..common.memory import is_capturing
from .known import forward_of
from .layout import Layout

_WORD = 2**32


def is_dropout(module: nn.Module) -> bool:
    return getattr(forward_of(module), "__func__", None) in (nn.Dropout.forward, _forward)


def shard_dropout(module: Any, layout: Layout) -> None:
    """A subclass does it, because a forward set on the instance would rule out CUDA graphs."""
    module._ringlet_layout = layout
    _change_class(module, _sharded(module.__class__))


def unshard_dropout(module: Any) -> None:
    del module._ringlet_layout
    _change_class(module, type(module).__base__)


@functools.cache
def _sharded(kind: type) -> type:
    return type(kind.__name__, (kind,), {"forward": _forward})


def _change_class(module: Any, kind: Any) -> None:
    before, module.__class__ = type(module).forward, kind
    for name in ("forward", "_old_forward"):  # accelerate's hooks keep the bound method there.
        if getattr(vars(module).get(name), "__func__", None) is before:
            vars(module)[name] = kind.forward.__get__(module)


def _forward(self: Any, input: Tensor) -> Tensor:
    layout = self._ringlet_layout
    if layout.in_trial:
        return input
    has_tokens = input.dim() > 2 or layout.rows_are_tokens
    if not (self.training and layout.is_sharded and has_tokens and 0 < self.p < 1):
        return nn.Dropout.forward(self, input)
    output = _drop(input, self.p, layout.rank, layout.ranks)
    return input.copy_(output) if self.inplace else output


def _drop(x: Tensor, p: float, rank: int, ranks: int) -> Tensor:
    if torch.compiler.is_compiling() or is_capturing(x.device):  # A graph can't seed a generator.
        keys = torch.randint(_WORD, (ranks, 2), device=x.device)[rank]
        index = torch.arange(x.numel(), device=x.device).view(x.shape)
        keep = _hash(_hash(index ^ keys[0]) ^ keys[1]) >= int(p * _WORD)
    else:
        seed = int(torch.randint(2**62, (ranks,), device="cpu")[rank])
        keep = torch.empty(x.shape, dtype=torch.bool, device=x.device)
        keep.bernoulli_(1 - p, generator=torch.Generator(x.device).manual_seed(seed))
    return x * keep * (1 / (1 - p))


def _hash(x: Tensor) -> Tensor:
    """Multiply and xorshift, to 32 bits. No product overflows an int64."""
    for _ in range(2):
        x = (((x >> 16) ^ x) & (_WORD - 1)) * 0x45D9F3B & (_WORD - 1)
    return (x >> 16) ^ x
