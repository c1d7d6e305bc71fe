"""Letting a call that takes a model take a pipeline from `ringlet.launch` too, or a part of one."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

_Call = TypeVar("_Call", bound=Callable[..., None])


def also_when_launched(call: _Call) -> _Call:
    """Given such a model, the call is made on the ranks."""

    @functools.wraps(call)
    def anywhere(model: Any, *args: Any, **kwargs: Any) -> None:
        if hasattr(type(model), "_ringlet_on_ranks"):
            return model._ringlet_on_ranks(anywhere, *args, **kwargs)
        return call(model, *args, **kwargs)

    return anywhere  # type: ignore[return-value]
