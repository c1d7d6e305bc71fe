"""Compiling a block for the first size that it meets, and once more for all others.

Note [Any size]
Left to itself, Dynamo makes only those sizes symbolic that it has seen change, so the first new
prompt length would compile a third time. It also tries its latest graph first, so the first size
would lose its faster kernels, and round otherwise than before. So each block has two compiled
forwards, and we choose between them. In the second, every size that may count tokens is symbolic.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .hooked_steps import Forward, Tables

_TABLES = r".*\.streams\.step\b"  # the way to them from a block, as Dynamo writes it


class AnySize:
    """It compiles the forwards of one model's blocks."""

    def __init__(
        self,
        model: nn.Module,
        compiled: Callable[[Forward, bool | None], Forward],
        tables: Tables,
        keeps_first_static: bool,
    ) -> None:
        # A copy of the model shares the forwards, and mustn't keep this one's weights alive.
        self._model, self._compiled, self._tables = weakref.ref(model), compiled, tables
        self._keeps_first_static = keeps_first_static
        self._first: weakref.WeakKeyDictionary[nn.Module, Any] = weakref.WeakKeyDictionary()

    def __call__(self, forward: Forward) -> Forward:
        static, symbolic = self._compiled(forward, False), self._compiled(forward, None)

        @functools.wraps(forward)
        def any_size(block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling():
                return forward(block, *args, **kwargs)
            model = self._model()
            tables = [] if model is None else self._tables(model)
            leaves = _leaves((args, kwargs, tables))
            sizes = [x.shape if isinstance(x, Tensor) else x for x in leaves]
            if self._keeps_first_static and self._first.setdefault(block, sizes) == sizes:
                return static(block, *args, **kwargs)
            args, kwargs = _without_base(args), {k: _without_base(x) for k, x in kwargs.items()}
            with _marked(_leaves((args, kwargs))), _with_symbolic_tables(), _with_own_cache():
                return symbolic(block, *args, **kwargs)

        vars(any_size)["_ringlet_compiled"] = forward
        return any_size


def _leaves(tree: Any) -> list[Tensor | int]:
    """Its tensors and whole numbers. torch's pytree would take several times as long."""
    if isinstance(tree, Tensor) or type(tree) is int:
        return [tree]
    branches = tree.values() if type(tree) is dict else tree if type(tree) in (tuple, list) else ()
    return [leaf for branch in branches for leaf in _leaves(branch)]


def _without_base(x: Any) -> Any:
    """Dynamo would compile once for a first block that gets views, and again for the others."""
    if type(x) is tuple:
        return tuple(map(_without_base, x))
    return x.detach() if type(x) is Tensor and x._base is not None and not x.requires_grad else x


@contextlib.contextmanager
def _marked(leaves: list[Tensor | int]) -> Iterator[None]:
    """torch's marks are attributes. Left on a tensor, they would reach the static forward too."""
    tensors = [x for x in leaves if type(x) is Tensor]
    before = [dict(vars(x)) for x in tensors]
    for x in tensors:
        has_features = x.is_floating_point() or x.is_complex()  # Masks and indices end in tokens.
        torch._dynamo.maybe_mark_dynamic(x, list(range(x.dim() - has_features)))
    try:
        yield
    finally:
        for x, attributes in zip(tensors, before, strict=True):
            vars(x).clear()
            vars(x).update(attributes)


def _with_symbolic_tables() -> contextlib.AbstractContextManager[None]:
    """Dynamo would take any int that it reaches through a module for a constant."""
    config: Any = torch.compiler.config
    return config.patch(dynamic_sources=f"{config.dynamic_sources},{_TABLES}")


def _with_own_cache() -> contextlib.AbstractContextManager[None]:
    """Ranks have equal graphs, but each has its own guard on its share of the tokens.

    On an even length they all hold. A rank that found another's graph on disk would take on its
    guard too, and compile again at the first uneven length.
    """
    config: Any = torch.compiler.config
    rank = dist.get_rank() if dist.is_available() and dist.is_initialized() else 0
    return config.patch(cache_key_tag=f"{config.cache_key_tag}ringlet-rank-{rank}")
