"""Telling the first steps of a generation from the timesteps that its denoisers are given.

A model isn't told its step, nor how many there will be. But within a generation the noise only
falls. So the same noise is the same step, as in a second guidance call, less noise is the next
step, and more noise is a new generation.
"""

import logging
from typing import Any

import torch

from ...common.errors import UnsupportedError
from ...common.memory import is_capturing

# By default, steps are exact until the noise has fallen by this share. At Wan's shift of 5 that is
# a fifth of 50 steps, and one of 4.
_FALL = 0.05
_MOST_EXACT_STEPS = 10  # Mochi's schedule spends half of its steps within that share.
_RISES_TO_WARN_AT = 3


class StepCounter:
    """A pipeline's denoisers share one, so that a second expert continues the count."""

    def __init__(self, exact_steps: int | None) -> None:
        self._exact_steps = exact_steps
        self._first = self._latest = -torch.inf
        self._step = self._rises = 0

    def is_sparse(self, noise: float) -> bool:
        """Of the step that has this much noise, in any unit."""
        if noise < self._latest:
            self._step, self._rises = self._step + 1, 0
        elif noise != self._latest:
            self._step, self._first, self._rises = 0, noise, self._rises + 1
            if self._rises == 1 + _RISES_TO_WARN_AT:
                logging.getLogger("ringlet").warning(
                    "The noise rises from call to call, so each counts as a first step, and is "
                    "exact. For sparsity in all of them, pass exact_steps=0."
                )
        self._latest = noise
        if self._exact_steps is not None:
            return self._step >= self._exact_steps
        return self._first - noise > _FALL * abs(self._first) or self._step >= _MOST_EXACT_STEPS


def argument_in(formula: str) -> str:
    """Of a plan's `timestep`, such as "timestep" or "1000 - timestep"."""
    return formula.rpartition("-")[2].strip()


def noise_in(formula: str, given: dict[str, Any]) -> float:
    """That of the noisiest token, as conditioning frames have less. It waits for the device."""
    name, end = argument_in(formula), formula.rpartition("-")[0]
    if given.get(name) is None:
        raise ValueError(
            f"{name} is None, so sparsity can't tell the first steps. Pass it, or call "
            "ringlet.set_attention_backend with exact_steps=0."
        )
    timesteps = torch.as_tensor(given[name]).detach()
    if is_capturing(timesteps.device):
        raise UnsupportedError(
            f"{name} can't be read within your own CUDA graph, so sparsity can't tell the first "
            "steps. Use ringlet.compile, or call ringlet.set_attention_backend with exact_steps=0."
        )
    return float(end) - float(timesteps.min()) if end else float(timesteps.max())
