"""`--verify`: the same work on one device, with diffusers' own attention."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ... import disable_parallelism
from ...compiler import uncompile_model
from ...models.difference import compare, tolerance_of


class Verification:
    """Later steps magnify rounding, so the verdict rests on single steps, given the same input."""

    def __init__(self, models: list[Any], quantized: bool = False) -> None:
        self._allowed = max(tolerance_of(model, quantized) for model in models)
        self._steps: dict[Any, list[Any]] = {model: [] for model in models}  # first and latest
        self._calls = {model: model._compiled_call_impl for model in models}
        for model in models:  # A hook would keep the step out of its CUDA graph.
            model._compiled_call_impl = functools.partial(self._note_step, model)

    def _note_step(self, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        given = _copy((args, kwargs))
        output = (self._calls[model] or model._call_impl)(*args, **kwargs)
        self._steps[model] = [*self._steps[model][:1], (*given, _copy(output))]
        return output

    @torch.no_grad()
    def finish(self, result: Tensor, draw: Callable[[], Tensor]) -> None:
        outputs, expected = [], []
        for model, steps in self._steps.items():
            model._compiled_call_impl = self._calls[model]
            uncompile_model(model)
            disable_parallelism(model)
            model.reset_attention_backend()
            outputs += [output for _, _, output in steps]
            expected += [model(*args, **kwargs) for args, kwargs, _ in steps]
        step = compare(outputs, expected, self._allowed)
        pixels = (result - draw()).abs() * 255
        print(
            f"Difference from one device: {step.relative:.1e} in a step (rounding allows "
            f"{step.tolerance:.0e}); pixels differ by {pixels.mean():.2g} of 255 on average, "
            f"{pixels.max():.2g} at most."
        )
        if not step:
            raise RuntimeError("--verify failed: the difference is beyond rounding.")
        print("Verified.", flush=True)


def _copy(tree: Any) -> Any:
    """Some pipelines change their latents in place."""
    return tree_map_only(Tensor, Tensor.clone, tree)
