"""`--verify`: the same work on one device, with diffusers' own attention."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ... import disable_parallelism


class Verification:
    """Later steps magnify rounding, so the verdict rests on single steps, given the same input."""

    def __init__(self, model: Any, quantized: bool = False) -> None:
        self._model = model
        self._allowed = tolerance_of(model, quantized)
        self._inputs: list[Any] = []  # of the first step and of the latest
        self._outputs: list[Tensor] = []
        self._hooks = [
            model.register_forward_pre_hook(self._note_input, with_kwargs=True, prepend=True),
            model.register_forward_hook(self._note_output),
        ]

    def _note_input(self, model: Any, args: Any, kwargs: Any) -> None:
        self._inputs = [*self._inputs[:1], (args, kwargs)]

    def _note_output(self, model: Any, args: Any, output: Any) -> None:
        self._outputs = [*self._outputs[:1], output[0].double()]

    @torch.no_grad()
    def finish(self, image: Tensor, draw: Callable[[], Tensor]) -> None:
        for hook in self._hooks:
            hook.remove()
        disable_parallelism(self._model)
        self._model.reset_attention_backend()
        errors = []
        for (args, kwargs), output in zip(self._inputs, self._outputs, strict=True):
            alone = self._model(*args, **kwargs)[0].double()
            errors.append((output - alone).norm() / alone.norm())
        step, allowed = torch.stack(errors).max().item(), self._allowed
        pixels = (image - draw()).abs() * 255
        print(
            f"Difference from one device: {step:.1e} in a step (rounding allows {allowed:.0e}); "
            f"pixels differ by {pixels.mean():.2g} of 255 on average, {pixels.max():.2g} at most."
        )
        if not step <= allowed:
            raise RuntimeError("--verify failed: the difference is beyond rounding.")
        print("Verified.", flush=True)
