"""One rank without its peers, on torch's fake process group: all its work, and no wire time.

What arrives is noise. On zeros or NaN the GPU would draw less power, and so run faster.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ...parallel.config import ContextParallelConfig
from ...parallel.link import Link, Transfers
from ...parallel.team import team_for


@contextlib.contextmanager
def one_rank_of(config: ContextParallelConfig) -> Iterator[None]:
    """The last rank, which has the most tokens and heads if they don't divide."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    ranks = config.ring_degree * config.ulysses_degree
    dist.init_process_group("fake", store=FakeStore(), rank=ranks - 1, world_size=ranks)
    try:
        team = team_for(config)
        team.ring, team.ulysses = _Wireless(team.ring.group), _Wireless(team.ulysses.group)
        with torch.library._scoped_library("_c10d_functional", "IMPL") as library:
            _give_noise_to_diffusers(library)
            yield
    finally:
        dist.destroy_process_group()


def _give_noise_to_diffusers(library: torch.library.Library) -> None:
    """Its collectives are these two. Compiled code writes over results, so they take turns."""
    noise, turns = functools.cache(lambda _, *like: _noise(*like)), itertools.cycle(range(8))

    def arriving(x: Tensor, rows: int) -> Tensor:
        return noise(next(turns), rows * x[0].numel(), x.dtype, x.device).view(rows, *x.shape[1:])

    for device in ("CPU", "CUDA"):
        library.impl("all_to_all_single", lambda x, rows, *_: arriving(x, sum(rows)), device)
        library.impl("all_gather_into_tensor", lambda x, n, _: arriving(x, n * len(x)), device)


class _Wireless(Link):
    def __init__(self, group: Any) -> None:
        super().__init__(group)
        self._noise = functools.cache(_noise)

    def all_to_all(self, flat: Tensor, sent: list[int], received: list[int]) -> Tensor:
        if flat.element_size() == 1:  # Codes carry their scales, which noise would spoil.
            return flat.repeat(-(-sum(received) // len(flat)))[: sum(received)]
        return self._noise(sum(received), flat.dtype, flat.device)

    def start_all_to_all(
        self, flat: Tensor, sent: list[int], received: list[int]
    ) -> Callable[[], Tensor]:
        return self.all_to_all(flat, sent, received).clone

    def all_gather(self, x: Tensor) -> Tensor:
        return x.expand(self.size, *x.shape).contiguous()

    def start(self, sends: Transfers, receives: Transfers) -> Callable[[], None]:
        """A block is written beside the kernel, as NCCL would write it."""
        if not receives:
            return lambda: None
        like = (sends or receives)[0][0].flatten()
        blocks = [self.all_to_all(like, [], [x.numel()]) for x, _ in receives]
        device = torch.get_device_module(like.device)
        beside = device.Stream()
        beside.wait_stream(device.current_stream())
        with device.stream(beside):
            for (x, _), block in zip(receives, blocks, strict=True):
                x.view(-1).copy_(block)

        def finish() -> None:
            device.current_stream().wait_stream(beside)
            blocks.clear()

        return finish


def _noise(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.randn(size, dtype=dtype, device=device)
