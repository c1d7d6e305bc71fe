"""Random numbers in a model on the fallback. Its whole tensors must be equal on every rank."""

import hashlib

import torch
from torch import Tensor

from ...common.memory import is_capturing
from ...parallel.mesh import Mesh


class SameDraws:
    """Round one eager forward, in which the ranks' generators may differ.

    In training, ranks that differ take one seed for the forward, and checkpointing records it.
    Inference seldom draws, so there the ranks talk only afterwards, if something has.
    """

    def __init__(self, mesh: Mesh, device: torch.device, is_training: bool) -> None:
        self._agreement, self._generators = mesh.agreement, []
        if self._agreement and not is_capturing(device):
            self._generators = [torch.default_generator, *_generators_of(device)]
        self._own = self._start = self._states()
        self._is_agreed = is_training
        if is_training and self._generators and len(set(seeds := self._ranks_seeds())) > 1:
            self._seed(seeds[0])
            self._start = self._states()

    def end(self, has_failed: bool) -> None:
        has_drawn = not all(map(torch.equal, self._start, self._states()))
        if self._start is not self._own:
            for generator, state in zip(self._generators, self._own, strict=True):
                generator.set_state(state)
            if has_drawn:  # The next forward must draw other numbers.
                self._seed(_seed_from(self._own, b"next"))
        elif has_drawn and not (self._is_agreed or has_failed) and self._differ():
            raise ValueError(
                "The model draws random numbers in eval mode, and the ranks' generators differ. "
                "Call torch.manual_seed(seed) on every rank, with one seed."
            )

    def _differ(self) -> bool:
        return len(set(self._ranks_seeds())) > 1

    def _states(self) -> list[Tensor]:
        return [generator.get_state() for generator in self._generators]

    def _ranks_seeds(self) -> list[int]:
        assert self._agreement
        return list(self._agreement.share(_seed_from(self._own), is_new_call=False).values())

    def _seed(self, seed: int) -> None:
        for generator in self._generators:
            generator.manual_seed(seed)


def _generators_of(device: torch.device) -> list[torch.Generator]:
    """An offloaded model moves input from the CPU to the current accelerator."""
    module = torch.get_device_module(None if device.type == "cpu" else device)
    if not (generators := getattr(module, "default_generators", ())):
        return []
    return [generators[module.current_device() if device.index is None else device.index]]


def _seed_from(states: list[Tensor], salt: bytes = b"") -> int:
    data = b"".join([salt, *(state.numpy().tobytes() for state in states)])
    return int.from_bytes(hashlib.sha256(data).digest()[:7], "little")
