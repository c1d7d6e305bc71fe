"""Dropout on a shard.

Every rank draws keys for all the ranks from torch's generator, and makes its mask from its own
key. So the masks are independent, the generators advance alike however unequal the shards are,
and checkpointing, which restores the generators, gets the same mask again.
"""

import torch
from torch import Tensor

from ..common.memory import is_capturing

_WORD = 2**32


def dropout_on_shard(x: Tensor, p: float, rank: int, ranks: int) -> Tensor:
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
