"""A request draws on every rank what it would have drawn in the owner, and the owner moves on."""

import contextlib
import random
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor


class Randomness:
    """Of one request, on a rank."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._generators: dict[int, torch.Generator] = {}

    def generator(self, index: int, kind: str, state: Tensor) -> torch.Generator:
        """The copy of one among the arguments. `kind` is its device's type, or "default"."""
        if kind == "default":
            return torch.default_generator
        if index not in self._generators:
            device = self._device if kind == self._device.type else kind
            self._generators[index] = torch.Generator(device).set_state(state)
        return self._generators[index]

    @contextlib.contextmanager
    def starting_from(self, state: Tensor | None) -> Iterator[None]:
        """`state` is that of the owner's default generator, from which the others are seeded."""
        if state is None:
            yield
            return
        torch.set_rng_state(state)
        seed, others = _seed_from(state), (random.getstate(), np.random.get_state())
        random.seed(seed)
        np.random.seed(seed % 2**32)
        if self._device.type != "cpu":
            torch.get_device_module(self._device).manual_seed(seed)
        seeded = self._device_state()
        try:
            yield
        finally:  # Under torchrun, rank 0 shares these with the program.
            random.setstate(others[0])
            np.random.set_state(others[1])
        if not self._device_state().equal(seeded):
            torch.rand(())  # Otherwise the next request would get the same seed.

    def states(self) -> tuple[Tensor, dict[int, Tensor]]:
        """Of the default generator, and of those among the arguments."""
        return torch.get_rng_state(), {n: x.get_state() for n, x in self._generators.items()}

    def _device_state(self) -> Tensor:
        if self._device.type == "cpu":
            return torch.empty(0)
        return torch.get_device_module(self._device).get_rng_state()


def _seed_from(state: Tensor) -> int:
    """Straight after `torch.manual_seed`, it is that seed, which a GPU's generator also has."""
    generator = torch.Generator().set_state(state)
    if torch.Generator().manual_seed(generator.initial_seed()).get_state().equal(state):
        return generator.initial_seed()
    return int(torch.randint(2**62, (), generator=generator))
