"""Telling the torch hooks that only observe from those that change something.

A branch runs a hook in its own calls only. One that changes the result may count calls or mix
samples, so every branch then runs every call. A hook's code says what to expect of it. Where that
is unclear, it is tried in a call that every branch runs. Those taken for observers stay watched.
"""

import contextlib
import dis
import functools
import itertools
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ...attachments.effects import Writes, storage_of, tensors_in
from ...common.hook_tables import move_hooks

_RECORDING = {"append", "extend", "add", "update", "print", "__setitem__"}  # They return None.
_STORES = ("STORE_SUBSCR", "STORE_SLICE", "STORE_ATTR", "INPLACE_")
_RANDOM = ("rand", "normal", "uniform", "bernoulli", "multinomial", "dropout", "exponential")


class UsersHook(NamedTuple):
    module: nn.Module | None  # None if it is on all modules
    path: str
    table_name: str
    table: Any
    key: int

    def __str__(self) -> str:
        return f"the hook {getattr(self.function, '__qualname__', self.function)} on {self.path}"

    @property
    def function(self) -> Any:
        """Past partials, methods and Ringlet's guards."""
        x = self.table.get(self.key)
        while hasattr(x, "func") or isinstance(x, types.MethodType):
            x = x.__func__ if isinstance(x, types.MethodType) else x.func
        return x if isinstance(x, types.FunctionType) else type(x).__call__


def seems_to_observe(hook: UsersHook) -> bool | None:
    """From its code. None means that it has to be tried."""
    if not isinstance(hook.function, types.FunctionType):
        return None
    steps = list(dis.get_instructions(hook.function))
    has_condition = any("JUMP" in x.opname and "IF" in x.opname for x in steps)
    names = [x for x in hook.function.__code__.co_names if not x.endswith("__")]
    writes = any(map(_may_store, steps)) or any(x.endswith("_") for x in names)
    draws = any(x.startswith(_RANDOM) for x in names)
    returned = [
        step if step.opname == "RETURN_CONST" else before
        for before, step in itertools.pairwise(steps)
        if step.opname.startswith("RETURN_")
    ]
    values = [x for x in returned if "CONST" not in x.opname or x.argval is not None]
    called = next((x.argval for x in steps if x.opname in ("LOAD_METHOD", "LOAD_ATTR")), None)
    records = all(x.opname.startswith("CALL") for x in values) and called in _RECORDING
    if writes or draws or (values and (has_condition or not records)):
        return False if has_condition else None  # It may act only in later calls.
    return True


def _may_store(step: dis.Instruction) -> bool:
    is_augmented = step.opname == "BINARY_OP" and step.argrepr.endswith("=")
    return is_augmented or step.opname.startswith(_STORES)


class Watching:
    """For one forward, each hook has one of ours on either side. `close` takes them off."""

    def __init__(self, hooks: list[UsersHook]) -> None:
        self.observed: dict[int, bool] = {}  # by key: whether it has changed nothing so far
        self._undo, self._open = contextlib.ExitStack(), contextlib.ExitStack()
        self._is_unchanged: Callable[[Any], bool] = bool
        for hook in hooks:
            self._surround(hook)

    def close(self) -> None:
        self._open.close()
        self._undo.close()

    def _surround(self, hook: UsersHook) -> None:
        """Our keys are the same in each forward, so that the model seems unchanged."""
        before, after, table = -2 * hook.key - 2, -2 * hook.key - 1, hook.table
        later = list(table)[list(table).index(hook.key) + 1 :]
        table[before], table[after] = _probes(hook.key)
        move_hooks(table, hook.key, after, *later)
        with_kwargs = getattr(hook.module, f"{hook.table_name}_with_kwargs", {})
        for key in (before, after):
            with_kwargs[key] = True
            self._undo.callback(table.pop, key, None)
            self._undo.callback(with_kwargs.pop, key, None)
        _watching[hook.key] = self
        self._undo.callback(_watching.pop, hook.key, None)

    def before(self, module: nn.Module, given: Any) -> None:
        leaves, attributes, written = tree_leaves(given), dict(vars(module)), set()
        writes = self._open.enter_context(Writes(lambda x: written.add(storage_of(x))))
        storages = set(map(storage_of, tensors_in(given)))

        def is_unchanged(now: Any) -> bool:
            return (
                _same(leaves, tree_leaves(now))
                and _same(list(attributes.values()), [vars(module).get(x) for x in attributes])
                and written.isdisjoint([*storages, *map(storage_of, _weights(module, written))])
                and not any(word in name for name in writes.operators for word in _RANDOM)
            )

        self._is_unchanged = is_unchanged

    def after(self, key: int, given: Any) -> None:
        self._open.close()
        self.observed[key] = self.observed.get(key, True) and self._is_unchanged(given)
        self._is_unchanged = bool


_watching: dict[int, Watching] = {}


@functools.cache
def _probes(key: int) -> tuple[Any, Any]:
    def before(module: nn.Module, *given: Any) -> None:
        if not torch.compiler.is_compiling() and key in _watching:
            _watching[key].before(module, given)

    def after(module: nn.Module, *given: Any) -> None:
        if not torch.compiler.is_compiling() and key in _watching:
            _watching[key].after(key, given)

    return before, after


def _weights(module: nn.Module, written: set[int]) -> list[Tensor]:
    return [*module.parameters(), *module.buffers()] if written else []


def _same(ours: list[Any], theirs: list[Any]) -> bool:
    return len(ours) == len(theirs) and all(x is y for x, y in zip(ours, theirs, strict=True))
