"""Seeing what a piece of code does with some tokens."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ..attachments.effects import tensors_in
from ..dispatch.sdpa_watchers import OwnMode

_READS = {"item", "tolist", "numpy", "is_nonzero", "__bool__", "__float__", "__int__", "__index__"}
_WRITES = {"__setitem__", "__set__"}


class TokenUse(OwnMode):
    """With an `answer`, code that reads a number made from the tokens gets that instead."""

    def __init__(self, answer: float | None = None) -> None:
        super().__init__()
        self._answer, self._derived = answer, WeakIdKeyDictionary()
        self.functions: set[str] = set()  # the names of those that the tokens went through
        self.has_written = False

    def __reduce__(self) -> Any:
        return TokenUse, (self._answer,)  # A copy of a model has other tensors.

    def follow(self, tokens: Any) -> None:
        for x in tensors_in(tokens):
            self._derived[x] = None

    def is_derived(self, x: Tensor) -> bool:
        return x in self._derived

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if not any(map(self.is_derived, tensors_in((args, kwargs)))):
            return func(*args, **kwargs)
        if self._answer is not None and name in _READS:
            return func(torch.full_like(args[0], self._answer), *args[1:], **kwargs)
        if self._answer is not None and name in ("equal", "allclose"):
            return bool(self._answer)
        result = func(*args, **kwargs)
        in_place = name.endswith("_") and not name.endswith("__")
        if in_place or name in _WRITES or "out" in kwargs or kwargs.get("inplace"):
            self.has_written = True
            self.follow(args[:1])
        self.functions.add(name)
        self.follow(result)
        return result
