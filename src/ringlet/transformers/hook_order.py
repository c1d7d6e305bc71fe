"""Keeping our hooks next to a module's forward, so that users' hooks see whole tensors."""

import functools
from typing import Any

from torch import nn

from ..common.hook_tables import make_innermost

_METHODS = ("register_forward_pre_hook", "register_forward_hook")


class InnermostHooks:
    """A pre-hook that stays the last, and a forward hook that stays the first.

    torch copies its tables before it calls a module, so they are sorted when a hook is added.
    """

    def __init__(self, module: nn.Module, before: Any, after: Any) -> None:
        self._module = module
        self._before = module.register_forward_pre_hook(before, with_kwargs=True)
        self._after = module.register_forward_hook(after, with_kwargs=True)
        make_innermost(module, self._before, self._after)
        for method in _METHODS:
            setattr(module, method, functools.partial(self._register, method))

    def remove(self) -> None:
        self._before.remove()
        self._after.remove()
        for method in _METHODS:
            delattr(self._module, method)

    def _register(self, method: str, *args: Any, **kwargs: Any) -> Any:
        handle = getattr(type(self._module), method)(self._module, *args, **kwargs)
        make_innermost(self._module, self._before, self._after)
        return handle
