"""Trying a hook or a module that we don't know, on the arguments with which it is really called.

Note [Guards]
Only a call shows what a hook is given, so a guard takes the hook's place in torch's table. A hook
that returns nothing and writes to no argument only observes, and is never called a second time.
One that changes something is tried on random tokens, as many as the whole sequence has. While
Dynamo traces, there are no real arguments, so the trial runs on stand-ins of the same shapes.
"""

import functools
import itertools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import has_static_value
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from ..common.errors import UnsupportedError
from .effects import Writes, storage_of
from .trial import why_not_tokenwise

_FEWEST_TOKENS, _MOST_VALUES = 16, 2**25  # in a tensor of a trial
_numbers = itertools.count()
_BY_NAME: "weakref.WeakValueDictionary[str, Named]" = weakref.WeakValueDictionary()


class Named:
    """A function that Dynamo runs while it traces can't take an object, so it takes a name."""

    def __init__(self) -> None:
        self.name = f"attachment{next(_numbers)}"
        _BY_NAME[self.name] = self

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        Named.__init__(self)


@torch.compiler.assume_constant_result
def while_tracing(name: str, method: str, *args: Any) -> str | None:
    return getattr(_BY_NAME[name], method)(*args)


class Layout:
    """Where the tokens are. One model's guards and dropouts share it."""

    def __init__(self, ranks: int) -> None:
        self.ranks = ranks
        self.is_sharded = True  # in the forward, or its recomputation, that is running now
        self.in_trial = False
        self.rows_are_tokens = False
        self.head_counts: set[int] = set()

    def token_dims(self, x: Tensor) -> list[int]:
        """There are two if the tokens can't be told from the heads."""
        if x.dim() == 4:
            return [d for d in (1, 2) if x.shape[d] not in self.head_counts] or [1, 2]
        if x.dim() == 2:
            return [0] if self.rows_are_tokens and x.is_floating_point() else []
        return [1] if x.dim() > 2 else []


class Guard(Named):
    """See Note [Guards]."""

    def __init__(self, layout: Layout, module: nn.Module, subject: str) -> None:
        super().__init__()
        self.layout, self.module, self._subject = layout, module, subject
        self._passed: dict[bool, int] = {}  # the most tokens, in training and in eval mode

    def function(self) -> Callable[..., Any]:
        """From the arguments to all that the model goes on with."""
        raise NotImplementedError

    def streams(self, given: Any) -> Any:
        """The arguments that are surely shards, where they have tokens."""
        return given

    def is_due(self, given: Any) -> bool:
        if not self.layout.is_sharded or self.layout.in_trial:
            return False
        if torch.compiler.is_compiling():
            self._refuse(while_tracing(self.name, "_why_not_described", _describe(given)))
            return False
        return any(n > self._passed.get(self.module.training, 0) for n in self._lengths(given))

    def check(self, given: Any) -> None:
        self._refuse(self._why_not(given))

    def _refuse(self, reason: str | None) -> None:
        if reason:
            raise UnsupportedError(
                f"{self._subject} {reason}, and it would see only one rank's tokens. Remove it, "
                "or call ringlet.disable_parallelism(model) and run this model on one device."
            )

    def _lengths(self, given: Any) -> set[int]:
        tensors = [x for x in tree_leaves(self.streams(given)) if isinstance(x, Tensor)]
        return {x.shape[d] for x in tensors for d in self.layout.token_dims(x)}

    def _why_not_described(self, description: Any) -> str | None:
        return self._why_not(_stand_in(description))

    def _why_not(self, given: Any) -> str | None:
        lengths = self._lengths(given)
        if not any(lengths):
            return None
        self.layout.in_trial = True
        try:
            reason = self._try(given, lengths, 0) or self._try(given, lengths, -1)
        finally:
            self.layout.in_trial = False
        if reason is None:
            self._passed[self.module.training] = 2 * max(lengths)
        return reason

    def _try(self, given: Any, lengths: set[int], choice: int) -> str | None:
        leaves, structure = tree_flatten(given)
        dims = {}
        for place, x in enumerate(leaves):
            if isinstance(x, Tensor):
                # Positions and RoPE's angles go with the tokens, and may lack the batch.
                options = self.layout.token_dims(x) or range(x.dim() - x.is_floating_point())[-1:]
                dims[place] = [d for d in options if x.shape[d] in lengths and x.numel()]
        dims = {place: options for place, options in dims.items() if options}
        if not dims or (choice and all(len(options) == 1 for options in dims.values())):
            return None
        widest = max(leaves[i].numel() // leaves[i].shape[d[choice]] for i, d in dims.items())
        count = min(2 * max(lengths) * self.layout.ranks, _MOST_VALUES // widest)
        count, generator = max(count, _FEWEST_TOKENS), torch.Generator().manual_seed(0)
        wholes = {
            i: (_tokens(leaves[i], d[choice], count, generator), d[choice]) for i, d in dims.items()
        }
        function = self.function()

        def on_tokens(index: Tensor) -> Any:
            values = [x.clone() if isinstance(x, Tensor) else x for x in leaves]
            for place, (x, dim) in wholes.items():
                values[place] = x.index_select(dim, index.to(x.device))
            return function(*tree_unflatten(values, structure))

        index = torch.arange(count, device=leaves[next(iter(dims))].device)
        return why_not_tokenwise(on_tokens, index, 0)


class HookGuard(Guard):
    def __init__(
        self, layout: Layout, module: nn.Module, path: str, hook: Any, is_pre: bool
    ) -> None:
        name = getattr(hook, "__qualname__", type(hook).__name__)
        super().__init__(layout, module, f"The hook {name} on {path}")
        self.hook, self._is_pre = hook, is_pre

    def __call__(self, module: nn.Module, *given: Any) -> Any:
        if not self.is_due(given):
            return self.hook(module, *given)
        before = tree_leaves(given)
        storages = {storage_of(x) for x in before if isinstance(x, Tensor)}
        written: list[int] = []
        with Writes(lambda x: written.append(storage_of(x))):
            result = self.hook(module, *given)
        known = set(map(id, before))
        is_new = any(
            isinstance(x, Tensor) and id(x) not in known for x in tree_leaves((result, given))
        )
        if is_new or storages.intersection(written):
            self.check(given)
        return result

    def streams(self, given: Any) -> Any:
        return given if self._is_pre else given[-1]

    def function(self) -> Callable[..., Any]:
        hook, module = self.hook, self.module
        return lambda *given: (hook(module, *given), given)


class ModuleGuard(Guard):
    """It is the module's pre-hook."""

    def __init__(self, layout: Layout, module: nn.Module, path: str) -> None:
        super().__init__(layout, module, f"{path} is a {type(module).__name__} whose forward")

    def __call__(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if self.is_due((args, kwargs)):
            self.check((args, kwargs))

    def function(self) -> Callable[..., Any]:
        return functools.partial(_forward_with_no_zeros, self.module)


def _forward_with_no_zeros(module: nn.Module, args: Any, kwargs: Any) -> Any:
    """An adapter starts at zero, which would hide what it does. The trial restores its weights."""
    generator = torch.Generator().manual_seed(0)
    for owner in module.modules():
        for name, x in owner._parameters.items():
            if type(x) is nn.Parameter and x.requires_grad and not x.is_meta and not x.any():
                values = torch.randn(x.shape, generator=generator, device="cpu") / 4
                owner._parameters[name] = nn.Parameter(values.to(x))
    return module.forward(*args, **kwargs)


def _tokens(x: Tensor, dim: int, count: int, generator: torch.Generator) -> Tensor:
    """Like `x`, with `count` tokens. Their mean drifts, so that statistics of shards differ."""
    if not x.is_floating_point():
        index = torch.randint(x.shape[dim], (count,), generator=generator, device="cpu")
        return x.index_select(dim, index.to(x.device))
    shape = x.movedim(dim, -1).shape[:-1]
    values = torch.randn(*shape, count, generator=generator, device="cpu")
    return (values + torch.linspace(-1, 1, count, device="cpu")).movedim(-1, dim).to(x)


def _describe(x: Any) -> Any:
    """As constants. A size that isn't static is left out, because reading it would make it so."""
    if isinstance(x, Tensor):
        sizes = tuple([int(n) if has_static_value(n) else _FEWEST_TOKENS for n in x.shape])
        return "tensor", sizes, x.dtype, x.device
    if isinstance(x, dict):
        return "dict", tuple([(key, _describe(value)) for key, value in x.items()])
    if isinstance(x, (tuple, list)):
        return "tuple", tuple([_describe(value) for value in x])
    return "constant", x if isinstance(x, (bool, str)) else None


def _stand_in(description: Any) -> Any:
    kind, content, *others = description
    if kind == "tensor":
        return torch.zeros(content, dtype=others[0], device=others[1])
    if kind == "dict":
        return {key: _stand_in(value) for key, value in content}
    return tuple(map(_stand_in, content)) if kind == "tuple" else content
