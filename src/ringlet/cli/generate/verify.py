"""`--verify`: the same work on one device, with diffusers' own attention.

That has no sparsity, so sparse steps are repeated on Ringlet's.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ... import disable_parallelism
from ...compiler import uncompile_model
from ...diffusers.components import denoisers
from ...diffusers.sparsity import pinned, sparse_of
from ...models.difference import compare, tolerance_of


class _Step(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    output: Any
    is_sparse: bool


class Verification:
    """Later steps magnify rounding, so the verdict rests on single steps, given the same input."""

    def __init__(self, pipeline: Any, quantized: bool = False) -> None:
        self._pipeline, models = pipeline, denoisers(pipeline)
        self._allowed = max(tolerance_of(model, quantized) for model in models)
        self._steps: dict[Any, list[_Step]] = {model: [] for model in models}  # first and latest
        self._calls = {model: model._compiled_call_impl for model in models}
        for model in models:  # A hook would keep the step out of its CUDA graph.
            model._compiled_call_impl = functools.partial(self._note_step, model)

    def _note_step(self, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        given: tuple[Any, Any] = _copy((args, kwargs))
        output = (self._calls[model] or model._call_impl)(*args, **kwargs)
        sparse = sparse_of(model)
        step = _Step(*given, _copy(output), sparse is not None and sparse.is_sparse)
        self._steps[model] = [*self._steps[model][:1], step]
        return output

    @torch.no_grad()
    def finish(self, result: Tensor, draw: Callable[[], Tensor]) -> str:
        """The verdict. It raises if that is bad."""
        for model in self._steps:
            model._compiled_call_impl = self._calls[model]
            uncompile_model(model)
        disable_parallelism(self._pipeline)
        pairs = self._repeat(is_sparse=True)
        sparse_drawing = draw() if pairs else None
        for model in self._steps:
            model.reset_attention_backend()
        pairs += self._repeat(is_sparse=False)
        step = compare([x for x, _ in pairs], [x for _, x in pairs], self._allowed)
        pixels = (result - (draw() if sparse_drawing is None else sparse_drawing)).abs() * 255
        found = (
            f"Difference from one device: {step.relative:.1e} in a step (rounding allows "
            f"{step.tolerance:.0e}); pixels differ by {pixels.mean():.2g} of 255 on average, "
            f"{pixels.max():.2g} at most."
        )
        if not step:
            raise RuntimeError(f"--verify failed: the difference is beyond rounding. {found}")
        return f"{found}\nVerified."

    def _repeat(self, is_sparse: bool) -> list[tuple[Any, Any]]:
        """The steps of one kind: each one's output, and what the model makes of its input now."""
        pairs = []
        for model, steps in self._steps.items():
            with pinned(model, is_sparse):
                chosen = [step for step in steps if step.is_sparse == is_sparse]
                pairs += [(step.output, model(*step.args, **step.kwargs)) for step in chosen]
        return pairs


def _copy(tree: Any) -> Any:
    """Some pipelines change their latents in place."""
    return tree_map_only(Tensor, Tensor.clone, tree)
