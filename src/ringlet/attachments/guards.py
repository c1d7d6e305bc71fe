"""Trying a hook or a module that we don't know, on the arguments with which it is really called.

Note [Guards]
Only a call shows what a hook is given, so a guard takes the hook's place in torch's table. A hook
that returns nothing and writes to no argument only observes, and is never called a second time.
One that changes something is tried on random tokens, as many as the whole sequence has. While
Dynamo traces, there are no real arguments, so the trial runs on stand-ins of the same shapes.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from ..common.errors import UnsupportedError
from .effects import Writes, storage_of
from .layout import Layout
from .tracing import Named, describe, stand_in, while_tracing
from .trial import why_not_tokenwise

_FEWEST_TOKENS, _MOST_VALUES = 16, 2**25  # in a tensor of a trial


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
            self._refuse(while_tracing(self.name, "_why_not_described", describe(given)))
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
        lengths = {x.shape[d] for x in tensors for d in self.layout.token_dims(x)}
        ids = [x for x in tensors if x.dim() == 2 and not x.is_floating_point()]
        return lengths or {x.shape[1] for x in ids}

    def _why_not_described(self, description: Any) -> str | None:
        return self._why_not(stand_in(description))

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

    def _token_dims(self, leaves: list[Any], lengths: set[int]) -> dict[int, list[int]]:
        """By place. Ids, RoPE's angles and a router's choices go with the tokens."""
        tensors = {i: x for i, x in enumerate(leaves) if isinstance(x, Tensor) and x.numel()}
        dims = {i: self.layout.token_dims(x) for i, x in tensors.items()}
        is_flat = {tensors[i].dim() for i in dims if dims[i]} == {2}
        for i, x in tensors.items():
            if not dims[i] and x.dim() == 2:
                dims[i] = [0 if is_flat or x.is_floating_point() else 1]
            dims[i] = [d for d in dims[i] if x.shape[d] in lengths]
        return {i: options for i, options in dims.items() if options}

    def _try(self, given: Any, lengths: set[int], choice: int) -> str | None:
        leaves, structure = tree_flatten(given)
        dims = self._token_dims(leaves, lengths)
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
        # Named as in a partial, so that `compiler/cuda_graphs.py` sees whose hook this is.
        self.func, self._is_pre = hook, is_pre

    def __call__(self, module: nn.Module, *given: Any) -> Any:
        if not self.is_due(given):
            return self.func(module, *given)
        before = tree_leaves(given)
        storages = {storage_of(x) for x in before if isinstance(x, Tensor)}
        written: list[int] = []
        with Writes(lambda x: written.append(storage_of(x))):
            result = self.func(module, *given)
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
        hook, module = self.func, self.module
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
