"""Trying an attention processor that isn't one of those that a built-in plan was tested with."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from ..attachments.guards import Guard
from ..attachments.layout import Layout
from ..attachments.trial import FAILS
from ..common.errors import UnsupportedError


class _Angles(NamedTuple):
    """RoPE's [tokens, size], as a [1, tokens, size] for each stream, which a trial resizes."""

    parts: tuple[Tensor, ...]


class ProcessorGuard(Guard):
    """In its trial attention mixes nothing, so the processor must treat each token alone.

    A trial can fail for its own reasons, such as an argument that counts tokens. A plan that was
    written for the processor vouches for it then. A namesake of diffusers' own has no such plan.
    """

    def __init__(
        self, layout: Layout, layer: nn.Module, subject: str, joins: bool, is_namesake: bool
    ) -> None:
        super().__init__(layout, layer, subject)
        self._joins, self._is_namesake = joins, is_namesake
        self._tried: set[bool] = set()  # in training and in eval mode

    def before(self, processor: Any, args: Any, kwargs: dict[str, Any]) -> None:
        given = args if processor is self.module else args[1:], kwargs
        if self.is_due(given) and self.module.training not in self._tried:
            self.check(given)
            self._tried.add(self.module.training)

    def streams(self, given: Any) -> Any:
        tokens = [x for x in tree_leaves(given) if isinstance(x, Tensor) and x.dim() == 3]
        return tokens[: 1 + self._joins]

    def function(self) -> Callable[..., Any]:
        return functools.partial(_call, self.module)

    @torch.compiler.disable
    def _why_not(self, given: Any, *options: Any) -> str | None:
        """Which argument is which stream isn't known, so it may join them in either order."""
        if not self._is_namesake and any(type(x) is int for x in tree_leaves(given)):
            return None  # It may count tokens, and a trial wouldn't resize it.
        lengths, reason = [x.shape[1] for x in self.streams(given)], None
        for order in (lengths, lengths[::-1])[: len(set(lengths))]:
            parted = tree_map_only(Tensor, functools.partial(_part, order), given)
            reason = super()._why_not(parted, *options)
            if reason is None or (FAILS in reason and not self._is_namesake):
                return None
        return reason

    def _refuse(self, reason: str | None) -> None:
        if reason:
            raise UnsupportedError(
                f"{self._subject} {reason}, and it would see only one rank's tokens. Run this "
                "model on one device. If ringlet.verify shows that it is right on shards, list "
                "the class itself, not its name, in the plan's `processors`."
            )


def _part(lengths: list[int], x: Tensor) -> Any:
    if x.dim() != 2 or not (x.is_floating_point() or x.is_complex()):
        return x
    if len(x) == sum(lengths):
        return _Angles(x[None].split(lengths, 1))
    return _Angles((x[None],)) if len(x) in lengths else x


def _call(layer: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    args, kwargs = tree_map_only(
        _Angles,
        lambda x: torch.cat(x.parts, 1)[0],
        (args, kwargs),
        is_leaf=lambda x: isinstance(x, _Angles),
    )
    if hasattr(layer, "processor"):
        return layer.processor(layer, *args, **kwargs)
    return layer(*args, **kwargs)
