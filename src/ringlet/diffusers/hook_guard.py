"""Trying a `ModelHook` that we don't know, as it runs on shards.

Note [Trying a ModelHook]
Such a hook often has a state, and behaves differently from step to step. So the guard notes what
it does with the tokens in each call, and tries it whenever that is something new and has changed
the call's arguments or result. The trial runs on a copy of the hook as it was before the call, for
two steps, and repeats the module's result in place of running it. A cache may also decide from the
tokens, which ranks would do differently. That shows when the numbers that it reads are replaced.
"""

import contextlib
import copy
import functools
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import _get_current_function_mode_stack
from torch.utils._pytree import tree_leaves, tree_map_only

from ..attachments.effects import tensors_in, undone
from ..attachments.guards import Guard
from . import internals
from .streams import Streams
from .token_use import TokenUse
from .watchers import modes_set_to

_ANSWERS = 0.0, 1e4  # on both sides of any likely threshold
_CODE = (type, types.ModuleType, types.FunctionType, types.MethodType, functools.partial)
_SHARED = (
    *_CODE,
    nn.Module,
    internals.diffusers.DiffusionPipeline,
    internals.HookFunctionReference,
)


class _Call(NamedTuple):
    given: Any  # the arguments
    lengths: list[int]  # those that a shard may have
    before: Any  # a copy of the hook, or None in compiled code
    passed_on: list[Any]  # the arguments and the result of each call of the module


class ModelHookGuard(Guard):
    """It takes the hook's places in the chain of a module's forward, until `remove`."""

    def __init__(self, streams: Streams, module: nn.Module, subject: str, hook: Any) -> None:
        super().__init__(streams.layout, module, subject)
        self.hook, self._streams, self._use = hook, streams, TokenUse()
        self._on_trial = hook  # While Dynamo traces a call, the hook is still as it was before.
        self._tried: set[Any] = set()
        self._call: Any = None  # the one that is running
        link = hook.fn_ref
        self._own = link.pre_forward, link.forward, link.post_forward
        link.pre_forward, link.post_forward = self._pre_forward, self._post_forward
        if link.original_forward is not None:
            link.forward = self._forward

    def remove(self) -> None:
        link = self.hook.fn_ref
        link.pre_forward, _, link.post_forward = self._own
        if link.forward == self._forward:
            link.forward = self._own[1]

    def _pre_forward(self, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if not self.layout.in_trial:
            self._call = _Call((args, kwargs), self._streams.local_lengths(), None, [])
            if not torch.compiler.is_compiling():
                return self._watch_pre_forward(module, args, kwargs)
        return self._own[0](module, *args, **kwargs)

    def _forward(self, *args: Any, **kwargs: Any) -> Any:
        if self._is_watching():
            return self._watch_forward(args, kwargs)
        return self._own[1](*args, **kwargs)

    def _post_forward(self, module: nn.Module, result: Any) -> Any:
        if self._is_watching():
            return self._watch_post_forward(module, result)
        if not self.layout.in_trial:  # Compiled code can't be watched, so it is always tried.
            call, self._call = self._call, None
            given = _shards((call.given, result), call.lengths), call.given, result
            if self.is_due(given):
                self.check(given)
        return self._own[2](module, result)

    def _is_watching(self) -> bool:
        if self.layout.in_trial or torch.compiler.is_compiling():
            return False
        return self._call.before is not None

    @torch.compiler.disable
    def _watch_pre_forward(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        self._call = call = self._call._replace(before=_copy(self.hook))
        self._use.functions, self._use.has_written = set(), False
        self._use.follow(_shards(call.given, call.lengths))
        with self._use:
            changed = self._own[0](module, *args, **kwargs)
        if self.hook.fn_ref.forward != self._forward:
            call.passed_on.append([changed, None])
        return changed

    @torch.compiler.disable
    def _watch_forward(self, args: Any, kwargs: Any) -> Any:
        link = self.hook.fn_ref
        inner = link.original_forward
        link.original_forward = functools.partial(self._pass_on, inner)
        try:
            with self._use:
                return self._own[1](*args, **kwargs)
        finally:
            link.original_forward = inner

    def _pass_on(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with modes_set_to([x for x in _get_current_function_mode_stack() if x is not self._use]):
            result = forward(*args, **kwargs)
            self._use.follow(_shards(result, self._call.lengths))
            self._call.passed_on.append([(args, kwargs), _copy_of_tree(result)])
        return result

    @torch.compiler.disable
    def _watch_post_forward(self, module: nn.Module, result: Any) -> Any:
        (given, lengths, before, passed_on), self._call = self._call, None
        if self.hook.fn_ref.forward != self._forward:
            passed_on[0][1] = _copy_of_tree(result)
        own_result = passed_on[-1][1] if passed_on else result
        self._use.follow(_shards(own_result, lengths))
        with self._use:
            output = self._own[2](module, result)
        behaviour = frozenset(self._use.functions), len(passed_on), module.training
        only_observes = not self._use.has_written and _are_same([[given, output]], passed_on)
        if not (only_observes or behaviour in self._tried):
            self._on_trial = before
            self._refuse(self._why_not((_shards((given, own_result), lengths), given, own_result)))
            self._tried.add(behaviour)
        return output

    def streams(self, given: Any) -> Any:
        return given[0]

    def function(self) -> Callable[..., Any]:
        return functools.partial(_two_steps, self._on_trial, self.module)

    @torch.compiler.disable
    def _why_not(self, given: Any, *options: Any) -> str | None:
        state: list[Tensor] = []
        _copy(self._on_trial, state.append)
        try:
            if not given[0]:
                return None
            return super()._why_not((*given, state), *options) or self._why_it_decides(given, state)
        finally:
            self._on_trial = self.hook

    def _why_it_decides(self, call: Any, state: list[Tensor]) -> str | None:
        shards, given, result = call
        lengths, outcomes = {size for x in shards for size in x.shape[1:-1]} - {1}, []
        for answer in _ANSWERS:
            use, values = TokenUse(answer), []
            for x in state:  # One that was made from tokens and has none is a summary of them.
                is_summary = self._use.is_derived(x) and not lengths.intersection(x.shape)
                values.append(x + answer if is_summary else x.clone())
            copies = tree_map_only(Tensor, Tensor.clone, (given, result))
            use.follow(_shards((copies, values), lengths))
            steps, self.layout.in_trial = self.function(), True
            # An assertion about the tokens fails on one answer, and decides nothing.
            with torch.no_grad(), undone(steps, shards[0].device), contextlib.suppress(Exception):
                with use:
                    outcome = steps(None, *copies, values)
                outcomes.append([x.nan_to_num() for x in tensors_in(outcome)])
            self.layout.in_trial = False
        low, high = outcomes if len(outcomes) == 2 else ([], [])
        if len(low) == len(high) and all(map(torch.equal, low, high)):
            return None
        return "decides from the tokens what to do"


def _shards(tree: Any, lengths: Any) -> list[Tensor]:
    return [x for x in tensors_in(tree) if any(size in lengths for size in x.shape[1:-1][:2])]


def _copy_of_tree(tree: Any) -> Any:
    """A hook may replace an item of the module's result in place."""
    return tree_map_only(Tensor, lambda x: x, tree)


def _are_same(a: Any, b: Any) -> bool:
    a, b = tree_leaves(a), tree_leaves(b)
    return len(a) == len(b) and all(x is y for x, y in zip(a, b, strict=True))


def _two_steps(hook: Any, module: nn.Module, _: Any, given: Any, result: Any, state: Any) -> Any:
    """All that a copy of the hook, with these tensors as its state, hands on."""
    tensors, handed_on = iter(state), []
    hook = _copy(hook, lambda _: next(tensors))

    def forward(*args: Any, **kwargs: Any) -> Any:
        handed_on.append((args, kwargs))
        return tree_map_only(Tensor, functools.partial(_in_step, step), result)

    hook.fn_ref = types.SimpleNamespace(original_forward=forward, forward=forward)
    inner = functools.partial(hook.new_forward, module) if hasattr(hook, "new_forward") else forward
    for step in range(2):
        args, kwargs = tree_map_only(Tensor, functools.partial(_in_step, step), given)
        args, kwargs = hook.pre_forward(module, *args, **kwargs)
        handed_on.append(hook.post_forward(module, inner(*args, **kwargs)))
    return handed_on


def _in_step(step: int, x: Tensor) -> Tensor:
    """Tokens change from step to step, each on its own."""
    return x + step * x.sin() / 8 if x.is_floating_point() and x.dim() > 2 else x.clone()


def _copy(x: Any, change: Callable[[Tensor], Any] = lambda x: x, seen: Any = None) -> Any:
    """A copy of a hook's own objects, with `change` applied to their tensors."""
    if isinstance(x, Tensor):
        return change(x)
    if type(x) in (list, tuple):
        return type(x)([_copy(item, change, seen) for item in x])
    if type(x) is dict:
        return {key: _copy(value, change, seen) for key, value in x.items()}
    if isinstance(x, _SHARED) or not hasattr(x, "__dict__"):
        return x
    seen = {} if seen is None else seen
    if id(x) not in seen:
        seen[id(x)] = twin = copy.copy(x)
        if twin is not x:
            vars(twin).update(_copy(vars(x), change, seen))
    return seen[id(x)]
