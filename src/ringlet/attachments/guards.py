"""Trying a hook or a module that we don't know, on the arguments with which it is really called.

Note [Guards]
Only a call shows what a hook is given, so a guard takes the hook's place in torch's table. A hook
that returns nothing and writes to no argument only observes, and isn't called again, unless its
code compares a size: then it may act on the whole sequence and on no shard. Any other is tried on
random tokens, at least as many as the whole sequence has. It is tried again when the length has
doubled, and when it calls other operators than before, as one does that acts only in some steps.
While Dynamo traces, there are no real arguments, so the trial runs on stand-ins of their shapes.
"""

import dis
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten

from ..common.errors import UnsupportedError
from ..common.named import Named
from .effects import Writes, storage_of, tensors_in
from .layout import Layout
from .tracing import describe, stand_in, while_tracing
from .trial import FAILS, why_not_tokenwise

_FEWEST_TOKENS, _MOST_VALUES = 8, 2**25  # in a tensor of a trial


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

    def check(self, given: Any, observes: bool = False) -> None:
        self._refuse(self._why_not(given, observes))

    def _refuse(self, reason: str | None) -> None:
        if reason:
            raise UnsupportedError(
                f"{self._subject} {reason}, and it would see only one rank's tokens. Remove it, "
                "or call ringlet.disable_parallelism(model) and run this model on one device."
            )

    def _lengths(self, given: Any) -> set[int]:
        tensors = tensors_in(self.streams(given))
        lengths = {x.shape[d] for x in tensors for d in self.layout.token_dims(x)}
        ids = [x for x in tensors if x.dim() == 2 and not x.is_floating_point()]
        return lengths or {x.shape[1] for x in ids}

    def _why_not_described(self, description: Any) -> str | None:
        return self._why_not(stand_in(description))

    def _why_not(self, given: Any, observes: bool = False) -> str | None:
        lengths = self._lengths(given)
        if not any(lengths):
            return None
        counts = [2 * max(lengths) * self.layout.ranks, *filter(None, [self.layout.length])]
        reasons = (self._try(given, lengths, n, choice) for n in counts for choice in (0, -1))
        self.layout.in_trial = True
        try:  # An observer may assert a shape.
            reason = next((x for x in reasons if x and not (observes and FAILS in x)), None)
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

    def _try(self, given: Any, lengths: set[int], count: int, choice: int) -> str | None:
        """On `count` tokens. `choice` picks among the dimensions that may hold them."""
        leaves, structure = tree_flatten(given)
        dims = self._token_dims(leaves, lengths)
        if not dims or (choice and all(len(options) == 1 for options in dims.values())):
            return None
        widest = max(leaves[i].numel() // leaves[i].shape[d[choice]] for i, d in dims.items())
        count = max(min(count, _MOST_VALUES // widest), _FEWEST_TOKENS)
        generator = torch.Generator().manual_seed(0)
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
        self, layout: Layout, module: nn.Module, path: str, hook: Any, is_of_output: bool
    ) -> None:
        name = getattr(hook, "__qualname__", type(hook).__name__)
        super().__init__(layout, module, f"The hook {name} on {path}")
        # Named as in a partial, so that `compiler/cuda_graphs.py` sees whose hook this is.
        self.func = hook
        self._is_of_output, self._compares_sizes = is_of_output, _compares_sizes(hook)
        self._passed_by_operators: dict[frozenset[str], dict[bool, int]] = {}

    def __call__(self, module: nn.Module, *given: Any) -> Any:
        if torch.compiler.is_compiling() or self.layout.in_trial or not self.layout.is_sharded:
            self.is_due(given)  # While Dynamo traces, this is the trial.
            return self.func(module, *given)
        before = tensors_in(given)
        written: set[int] = set()
        with Writes(lambda x: written.add(storage_of(x))) as watcher:
            result = self.func(module, *given)
        after = tensors_in((result, given))
        is_unwritten = written.isdisjoint(map(storage_of, before))
        observes = is_unwritten and set(map(id, after)) <= set(map(id, before))
        self._passed = self._passed_by_operators.setdefault(frozenset(watcher.operators), {})
        if (self._compares_sizes or not observes) and self.is_due(given):
            self.check(given, observes)
        return result

    def streams(self, given: Any) -> Any:
        return given[-1] if self._is_of_output else given

    def function(self) -> Callable[..., Any]:
        hook, module = self.func, self.module
        return lambda *given: (hook(module, *given), given)


class GlobalGuard:
    """In place of a hook that torch calls for all modules. Every parallel model shares it."""

    def __init__(self, hook: Any) -> None:
        self.func = hook
        self.guards: dict[nn.Module, HookGuard] = {}

    def __call__(self, module: nn.Module, *given: Any) -> Any:
        return self.guards.get(module, self.func)(module, *given)


class ModuleGuard(Guard):
    """It is the module's pre-hook."""

    def __init__(self, layout: Layout, module: nn.Module, path: str) -> None:
        super().__init__(layout, module, f"{path} is a {type(module).__name__} whose forward")

    def __call__(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if self.is_due((args, kwargs)):
            self.check((args, kwargs))

    def function(self) -> Callable[..., Any]:
        return functools.partial(_forward_with_no_zeros, self.module)


def _compares_sizes(hook: Any) -> bool:
    while isinstance(hook, functools.partial):
        hook = hook.func
    code = getattr(hook, "__code__", None) or getattr(type(hook).__call__, "__code__", None)
    if code is None or {"shape", "size", "len"}.isdisjoint(code.co_names):
        return False
    return any(step.opname == "COMPARE_OP" for step in dis.get_instructions(code))


def _forward_with_no_zeros(module: nn.Module, args: Any, kwargs: Any) -> Any:
    """An adapter starts at zero, which would hide what it does."""
    generator = torch.Generator().manual_seed(0)
    zeros = [
        (owner._parameters, name, x)
        for owner in module.modules()
        for name, x in owner._parameters.items()
        if type(x) is nn.Parameter and x.is_floating_point() and not x.is_meta and not x.any()
    ]
    try:
        for table, name, x in zeros:
            values = torch.randn(x.shape, generator=generator, device="cpu") / 4
            table[name] = nn.Parameter(values.to(x))
        return module.forward(*args, **kwargs)
    finally:
        for table, name, x in zeros:
            table[name] = x


def _tokens(x: Tensor, dim: int, count: int, generator: torch.Generator) -> Tensor:
    """Like `x`, with `count` tokens. Their mean drifts, so that statistics of shards differ."""
    if not x.is_floating_point():
        index = torch.randint(x.shape[dim], (count,), generator=generator, device="cpu")
        return x.index_select(dim, index.to(x.device))
    shape = x.movedim(dim, -1).shape[:-1]
    values = torch.randn(*shape, count, generator=generator, device="cpu")
    return (values + torch.linspace(-1, 1, count, device="cpu")).movedim(-1, dim).to(x)
