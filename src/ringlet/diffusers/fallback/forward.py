"""What the fallback does round a whole forward, to keep the ranks' whole tensors equal."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from ...common.memory import is_capturing
from ..streams import Streams
from .generators import SameDraws
from .layers import FallbackLayers
from .shares import from_all_ranks


class Fallback:
    """Building it changes nothing."""

    def __init__(self, model: nn.Module, streams: Streams) -> None:
        self.layers = FallbackLayers(model, streams)
        self._model, self._streams = model, streams
        self._draws: SameDraws | None = None
        self._verdict: Tensor | None = None

    def attach(self, model: nn.Module) -> list[Any]:
        return [model.register_forward_hook(self._end, always_call=True)]

    def add_to_comparison(
        self, given: dict[str, Any], tensors: dict[str, Tensor], settings: dict[str, Any]
    ) -> None:
        for name in sorted(given):
            # A word may pick a path through the model. A device's name, "cuda:1", is a rank's own.
            if words := [x for x in tree_leaves(given[name]) if type(x) is str and ":" not in x]:
                settings[f"the strings in {name}"] = words
        name = "the feed-forward modules that stay whole (attach the same hooks on every rank)"
        settings[name] = self.layers.whole
        settings["training mode (call train() or eval() on every rank)"] = self._is_training()
        if not tensors:  # The call and the weights are compared all the same.
            tensors["input"] = next(self._model.parameters()).new_zeros(1)
        device = next(iter(tensors.values())).device
        is_recorded = torch.compiler.is_compiling() or is_capturing(device)
        if is_recorded and any([x.training for x in self.layers.dropouts]):
            # A graph can't seed a generator, so there they have to be equal already.
            tensors["random numbers"] = torch.randint(2**31, (1,), device=device)

    def begin(self, device: torch.device, verdict: Tensor | None) -> None:
        """After the comparison. If no input could carry its verdict, the output does."""
        self.layers.in_forward, self._verdict = True, verdict
        if not torch.compiler.is_compiling():
            self._draws = SameDraws(self._streams.mesh, device, self._is_training())

    def _is_training(self) -> bool:
        return self._model.training or any([x.training for x in self.layers.dropouts])

    def _end(self, model: nn.Module, args: Any, output: Any) -> Any:
        has_begun, draws, verdict = self.layers.in_forward, self._draws, self._verdict
        self.layers.in_forward, self._draws, self._verdict = False, None, None
        if draws is not None:
            draws.end(has_failed=output is None)
        if not has_begun or not has_floats(output):
            return None
        if not torch.is_grad_enabled():
            # Ranks may pick kernels that round differently, and their latents would drift apart.
            output = with_first_floats(
                output, functools.partial(from_all_ranks, self._streams.mesh)
            )
        return output if verdict is None else with_first_floats(output, lambda x: x * verdict)


def has_floats(tree: Any) -> bool:
    return any([_is_floats(x) for x in tree_leaves(tree)])


def with_first_floats(tree: Any, change: Callable[[Tensor], Tensor]) -> Any:
    leaves, structure = tree_flatten(tree)
    place = next(iter([index for index, x in enumerate(leaves) if _is_floats(x)]))
    return tree_unflatten([*leaves[:place], change(leaves[place]), *leaves[place + 1 :]], structure)


def _is_floats(x: Any) -> bool:
    """Times a number of fp32, they keep their dtype."""
    return isinstance(x, Tensor) and x.is_floating_point() and x.dim() > 0 and x.numel() > 0
