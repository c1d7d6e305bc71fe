"""Wrapping a model class's `__call__`, for what the host must decide in every call.

Only `__call__` is outside torch's hooks, `Module.compile` and Ringlet's CUDA graphs.
"""

import weakref
from typing import Any

import torch
from torch import nn
from torch._dynamo.eval_frame import skip_code

# The attributes of a model that hold what takes part in its calls
BRANCHES, SPARSE = "_ringlet_branches", "_ringlet_sparse"
# The classes whose `__call__` is ours: the one that each had itself, and its models that need ours.
_patched: "dict[type, tuple[Any, weakref.WeakSet[nn.Module]]]" = {}


def put_on(model: nn.Module, attribute: str, part: Any) -> None:
    vars(model)[attribute] = part
    patch_class_of(model)


def take_off(model: nn.Module, attribute: str) -> None:
    del vars(model)[attribute]
    if BRANCHES in vars(model) or SPARSE in vars(model):
        return
    kind = _class_of(model)
    own, models = _patched[kind]
    models.discard(model)
    if not models:
        del _patched[kind], kind.__call__
        if own:
            kind.__call__ = own


def patch_class_of(model: nn.Module) -> None:
    if (kind := _class_of(model)) not in _patched:
        _patched[kind] = vars(kind).get("__call__"), weakref.WeakSet()
        kind.__call__ = _intercepting(kind.__call__)
    _patched[kind][1].add(model)


def _class_of(model: nn.Module) -> Any:
    """Past those that FSDP and parametrizations put in front of it for a while."""
    return next(x for x in type(model).__mro__ if not x.__module__.startswith(("torch.", "abc")))


def _pass() -> Any:
    """With `fullgraph=True`, torch raises if a call runs no compiled code."""
    return torch.empty(0, device="cpu")


def _intercepting(call: Any) -> Any:
    def run(model: nn.Module, args: Any, kwargs: Any) -> Any:
        return call(model, *args, **kwargs)

    def on_branches(model: nn.Module, args: Any, kwargs: Any) -> Any:
        branches = model.__dict__.get(BRANCHES)
        if branches is None or (turn := branches.begin(args, kwargs)) is None:
            return run(model, args, kwargs)
        try:
            output = run(model, turn.args, turn.kwargs) if turn.is_ours else _pass()
        except BaseException as error:
            branches.fail(turn, error)
            raise
        return branches.end(turn, output)

    def __call__(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if (sparse := self.__dict__.get(SPARSE)) is None:
            return on_branches(self, args, kwargs)
        try:
            sparse.begin(args, kwargs)  # Every rank counts every step, whichever branch runs it.
            return on_branches(self, args, kwargs)
        finally:
            sparse.end()

    for function in (__call__, on_branches):  # So `torch.compile(model)` compiles `run`, whole.
        skip_code(function.__code__)
    return __call__
