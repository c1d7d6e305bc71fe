"""Attributes that are set on one trainer and its accelerator, and can be taken off again."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any


class Overrides:
    def __init__(self) -> None:
        self._undo = contextlib.ExitStack()

    def set(self, owner: Any, name: str, value: Any) -> None:
        if name in vars(owner):
            self._undo.callback(setattr, owner, name, vars(owner)[name])
        else:
            self._undo.callback(delattr, owner, name)
        setattr(owner, name, value)

    def wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """`wrapper` gets the present method as its first argument."""
        method = getattr(owner, name)
        self.set(owner, name, functools.wraps(method)(functools.partial(wrapper, method)))

    def undo(self) -> None:
        self._undo.close()


class Counting:
    """An object of accelerate's, but with another number of processes."""

    def __init__(self, real: Any, **numbers: int) -> None:
        vars(self).update(numbers, _real=real)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._real, name, value)
