"""Seeing and undoing what a user's function does besides returning a value."""

import contextlib
import functools
import io
import random
import sys
import types
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

# How far records are looked for. Beyond that lies the rest of the program, and its data sets.
_DEEPEST, _LONGEST = 10, 1000
# Their state isn't a hook's, and other threads may be changing it.
_LIBRARIES = (sys.stdlib_module_names - {"types", "argparse", "__main__"}) | {"torch", "ringlet"}
_LIBRARY_CODE = _LIBRARIES | {"transformers", "diffusers", "peft", "accelerate"}
_OPAQUE = (types.ModuleType, Tensor, str, bytes, int, float, type(None))


class Writes(TorchDispatchMode):
    """Calls `before` with each tensor that is about to be written in place."""

    def __init__(self, before: Callable[[Tensor], None]) -> None:
        super().__init__()
        self._before = before
        self.operators: set[str] = set()  # all that have run

    def __torch_dispatch__(self, op: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self.operators.add(op._name)
        if op._schema.is_mutable and torch.Tag.inplace_view not in op.tags:
            for index, argument in enumerate(op._schema.arguments):
                if argument.alias_info and argument.alias_info.is_write:
                    value = args[index] if index < len(args) else kwargs.get(argument.name)
                    for x in tensors_in(value):
                        self._before(x)
        return op(*args, **kwargs)


def tensors_in(tree: Any) -> list[Tensor]:
    return [x for x in tree_leaves(tree) if isinstance(x, Tensor)]


def storage_of(x: Tensor) -> int:
    return x.untyped_storage()._cdata if torch._C._has_storage(x) else id(x)


@contextlib.contextmanager
def undone(owners: Any, device: torch.device) -> Iterator[None]:
    """Afterwards, the generators and all that `owners` refer to are as they were."""
    restores, tensors = _record(owners)
    restores.append(functools.partial(random.setstate, random.getstate()))
    if numpy := sys.modules.get("numpy.random"):
        restores.append(functools.partial(numpy.set_state, numpy.get_state()))
    storages, written = set(map(storage_of, tensors)), []

    def save(x: Tensor) -> None:
        if storage_of(x) in storages:
            written.append((x, x.clone()))

    devices = [] if device.type == "cpu" else [device]
    try:
        with (
            torch.random.fork_rng(devices, device_type=device.type),
            contextlib.redirect_stdout(io.StringIO()),
            _disable_current_modes(),  # Selective checkpointing counts the operators that run.
            Writes(save),
        ):
            yield
    finally:
        for x, before in reversed(written):
            x.data.copy_(before)
        for restore in restores:
            restore()


def _record(owners: Any) -> tuple[list[Callable[[], Any]], list[Tensor]]:
    restores: list[Callable[[], Any]] = []
    tensors, seen, level = [], {}, [owners]
    for _ in range(_DEEPEST + 1):
        following = []
        for x in level:
            if isinstance(x, Tensor):
                tensors.append(x)
            elif not isinstance(x, _OPAQUE) and id(x) not in seen:
                seen[id(x)] = x
                following += _parts(x, restores)
        level = following
    return restores, tensors


def _parts(x: Any, restores: list[Callable[[], Any]]) -> list[Any]:
    """What `x` refers to. If it can change, a way to restore it is added to `restores`."""
    if isinstance(x, (dict, list, set, deque)):
        items = list(x.items() if isinstance(x, dict) else x)
        restores.append(functools.partial(_refill, x, items))
        return (list(x.values()) if isinstance(x, dict) else items)[-_LONGEST:]
    if isinstance(x, tuple):
        return list(x)
    if isinstance(x, torch.Generator):
        restores.append(functools.partial(x.set_state, x.get_state()))
    elif isinstance(x, types.MethodType):
        return [x.__self__, x.__func__]
    elif isinstance(x, types.BuiltinMethodType):  # such as a list's `append`
        return [x.__self__]
    elif isinstance(x, functools.partial):
        return [x.func, *x.args, *x.keywords.values()]
    elif isinstance(x, types.FunctionType):
        parts = [vars(x), *(x.__defaults__ or ()), *(x.__kwdefaults__ or {}).values()]
        for cell in x.__closure__ or ():
            with contextlib.suppress(ValueError):  # It is empty.
                parts.append(cell.cell_contents)
                restores.append(functools.partial(setattr, cell, "cell_contents", parts[-1]))
        is_the_users = _package(x.__globals__.get("__name__")) not in _LIBRARY_CODE
        return parts + _globals_of(x, restores) if is_the_users else parts
    elif isinstance(x, type):
        return [] if _package(x.__module__) in _LIBRARY_CODE else [*vars(x).values(), *x.__bases__]
    elif isinstance(x, nn.Module):
        return [vars(x), type(x), *x.children()]
    elif hasattr(x, "__dict__") and _package(type(x).__module__) not in _LIBRARIES:
        return [vars(x), type(x)]
    return []


def _package(module: Any) -> str:
    return str(module).partition(".")[0]


def _globals_of(function: types.FunctionType, restores: list[Callable[[], Any]]) -> list[Any]:
    """Those that it names, and the lists and dicts that it names in imported modules."""
    codes = [function.__code__]
    for code in codes:
        codes += [x for x in code.co_consts if isinstance(x, types.CodeType)]
    names = {name for code in codes for name in code.co_names}
    named = {name: function.__globals__[name] for name in names & function.__globals__.keys()}
    restores.append(functools.partial(function.__globals__.update, named))
    modules = [x for x in named.values() if isinstance(x, types.ModuleType)]
    own = [vars(x) for x in modules if _package(x.__name__) not in _LIBRARY_CODE]
    members = [table.get(name) for table in own for name in names]
    return [*named.values(), *(x for x in members if isinstance(x, (dict, list)))]


def _refill(container: Any, items: list[Any]) -> None:
    """Only if it has changed: other threads may be reading it."""
    now = list(container.items() if isinstance(container, dict) else container)
    if isinstance(container, dict):
        same = all(a[0] is b[0] and a[1] is b[1] for a, b in zip(now, items, strict=False))
    else:
        same = all(a is b for a, b in zip(now, items, strict=False))
    if same and len(now) == len(items):
        return
    container.clear()
    if isinstance(container, (list, deque)):
        container.extend(items)
    else:
        container.update(dict(items) if isinstance(container, dict) else items)
