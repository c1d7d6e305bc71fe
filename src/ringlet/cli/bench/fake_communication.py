"""One rank without its peers, on torch's fake process group: all its work, and no wire time.

What arrives is noise. On zeros or NaN the GPU would draw less power, and so run faster.
"""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ...parallel.collectives import Collectives, Transfers
from ...parallel.config import ContextParallelConfig, ParallelConfig, unwrap, wrap
from ...parallel.mesh import flat_mesh_for, mesh_for

_BUFFERS = 8  # of each size: more than a block has on their way at once


class _Noise:
    """Buffers that are filled in advance, and then handed out in turn."""

    def __init__(self) -> None:
        self._turns: dict[Any, Iterator[Tensor]] = {}

    def clear(self) -> None:
        self._turns.clear()

    def like(self, x: Tensor, *shape: int) -> Tensor:
        size = math.prod(shape)
        if x.element_size() == 1:  # Int8 rows carry their scales, which noise would spoil.
            return x.flatten().repeat(-(-size // x.numel()))[:size].view(shape)
        if (key := (size, x.dtype, x.device)) not in self._turns:
            self._turns[key] = itertools.cycle(
                [x.new_empty(size).normal_() for _ in range(_BUFFERS)]
            )
        return next(self._turns[key]).view(shape)


class _FakeCollectives(Collectives):
    def __init__(self, group: Any, noise: _Noise) -> None:
        super().__init__(group)
        self._noise = noise

    def all_to_all(self, flat: Tensor, sent: list[int], received: list[int]) -> Tensor:
        return self._noise.like(flat, sum(received))

    def start_all_to_all(
        self, flat: Tensor, sent: list[int], received: list[int]
    ) -> Callable[[], Tensor]:
        return functools.partial(self.all_to_all, flat, sent, received)

    def all_gather(self, x: Tensor) -> Tensor:
        return x.expand(self.size, *x.shape).contiguous()

    def start(self, sends: Transfers, receives: Transfers) -> Callable[[], None]:
        for x, _ in receives:
            x.data = self._noise.like((sends or receives)[0][0], *x.shape)
        return lambda: None


@contextlib.contextmanager
def one_rank_of(config: ContextParallelConfig | ParallelConfig) -> Iterator[None]:
    """The last rank, which has the most tokens and heads if they don't divide."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    context, noise = unwrap(config), _Noise()
    ranks = wrap(config).cfg_degree * context.ring_degree * context.ulysses_degree
    collectives_of_diffusers = {
        "all_to_all_single": lambda x, rows, *_: noise.like(x, sum(rows), *x.shape[1:]),
        "all_gather_into_tensor": lambda x, n, _: noise.like(x, n * len(x), *x.shape[1:]),
    }
    dist.init_process_group("fake", store=FakeStore(), rank=ranks - 1, world_size=ranks)
    try:
        for mesh in (mesh_for(config), flat_mesh_for(config)):
            mesh.ring, mesh.ulysses, mesh.branches = (
                _FakeCollectives(x.group, noise) for x in (mesh.ring, mesh.ulysses, mesh.branches)
            )
        with torch.library._scoped_library("_c10d_functional", "IMPL") as library:
            for name, device in itertools.product(collectives_of_diffusers, ("CPU", "CUDA")):
                library.impl(name, collectives_of_diffusers[name], device)
            yield
    finally:
        dist.destroy_process_group()
        noise.clear()
