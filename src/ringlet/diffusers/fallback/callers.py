"""Which code calls attention, by the names in it.

That only says where to look out for calls, and what to log. A call that it misses runs whole.
"""

import functools
import inspect
import types
from typing import Any

from ...dispatch.sdpa import TORCH_SDPA

_ATTENTION = {TORCH_SDPA.__name__, "dispatch_attention_fn"}
_FLEX = {"FLEX", "flex_attention"}


def calls_attention(kind: type, method: str) -> bool:
    return not _ATTENTION.isdisjoint(_names_in(kind, method))


def calls_flex_attention(kind: type, method: str) -> bool:
    return not _FLEX.isdisjoint(_names_in(kind, method))


@functools.cache
def _names_in(kind: type, method: str) -> set[str]:
    """In the method, and in the functions and methods that it names."""
    waiting: list[Any] = [getattr(kind, method, None)]
    seen, found = set(), set()
    while waiting:
        function = inspect.unwrap(waiting.pop())
        if not isinstance(function, types.FunctionType) or function in seen:
            continue
        seen.add(function)
        if function.__globals__.get("__name__", "").partition(".")[0] in ("torch", "ringlet"):
            continue
        codes = [function.__code__]
        for code in codes:
            codes += [x for x in code.co_consts if isinstance(x, types.CodeType)]
        names = {name for code in codes for name in code.co_names}
        tables = [function.__globals__, *map(vars, kind.__mro__)]
        named = [table[name] for table in tables for name in names if name in table]
        named = [x.__func__ if isinstance(x, (staticmethod, classmethod)) else x for x in named]
        found |= names | {x.__name__ for x in named if x is TORCH_SDPA}  # under another name
        waiting += [x for x in named if isinstance(x, types.FunctionType)]
    return found
