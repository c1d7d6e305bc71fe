"""What a model's functions do with attention, read from bytecode: a notebook has no source."""

import dis
import functools
import inspect
import itertools
import re
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

from torch import nn
from transformers.modeling_utils import AttentionInterface, PreTrainedModel

_PLUMBING = {*PreTrainedModel.__mro__, *nn.Module.__mro__}


class Code:
    """One function, with the lambdas and comprehensions inside it."""

    def __init__(self, function: FunctionType) -> None:
        self.function, codes = function, list(_nested(function.__code__))
        self.names = {name for code in codes for name in code.co_names}
        self.constants = {x for code in codes for x in _flat(code.co_consts)}  # keywords too
        scope = function.__globals__
        self.is_stock = scope.get("__name__", "").startswith(("transformers.", "torch."))
        used = [scope[name] for name in sorted(self.names) if name in scope]
        self.callees = [inspect.unwrap(x) for x in used if isinstance(x, FunctionType)]
        self.calls_interface = "ALL_ATTENTION_FUNCTIONS" in self.names or any(
            isinstance(x, AttentionInterface) for x in used
        )
        called = self.names | {getattr(x, "__name__", "") for x in self.callees}  # by any alias
        builders = [x for x in called if x.startswith("create_") and "mask" in x]
        self.builds_masks = bool(builders)
        self.builds_causal_masks = any("bidirectional" not in x for x in builders)
        self.attends = not self.names.isdisjoint(
            ("softmax", "Softmax", "scaled_dot_product_attention", "MultiheadAttention")
        )
        self.takes_mask = any("mask" in name for name in inspect.signature(function).parameters)
        local = function.__code__.co_varnames
        self.has_attention_mask = any(re.fullmatch(r"(.*(att|causal).*_)?mask", x) for x in local)
        self.computes_mask = self.calls_interface and any(
            "STORE_FAST" in step.opname and "mask" in str(step.argval)
            for source, step in itertools.pairwise(dis.get_instructions(function))
            if "LOAD_FAST" not in source.opname
        )
        # The names, and the collections of names, that it compares the implementation's with.
        self.compared: set[Any] = set()
        if any("attn_implementation" in str(x) for x in self.names | self.constants):
            self.compared = {x for code in codes for x in _compared(code)}

    def reads(self, variable: str) -> bool:
        code = self.function.__code__
        return variable in code.co_cellvars or any(
            "LOAD_FAST" in step.opname and variable in _flat([step.argval])
            for step in dis.get_instructions(code)
        )


read = functools.lru_cache(4096)(Code)


def methods_of(kind: type) -> list[Code]:
    """Those of a module's class, and the functions of the same file that they call."""
    bases = [x for x in kind.__mro__ if x not in _PLUMBING and issubclass(x, nn.Module)]
    members = [getattr(x, "__func__", x) for base in bases for x in vars(base).values()]
    waiting = [inspect.unwrap(x) for x in members if isinstance(x, FunctionType)]
    found: dict[FunctionType, Code] = {}
    while waiting:
        if (function := waiting.pop()) not in found and isinstance(function, FunctionType):
            found[function] = code = read(function)
            waiting += [x for x in code.callees if x.__module__ == function.__module__]
    return list(found.values())


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _flat(constants: Any) -> Iterator[str]:
    for constant in constants:
        if isinstance(constant, tuple | frozenset):
            yield from _flat(constant)
        elif isinstance(constant, str):
            yield constant


def _compared(code: CodeType) -> Iterator[Any]:
    for load, use in itertools.pairwise(dis.get_instructions(code)):
        is_names = load.opname == "LOAD_CONST" and isinstance(load.argval, str | tuple | frozenset)
        if is_names and use.opname in ("COMPARE_OP", "CONTAINS_OP"):
            yield load.argval
