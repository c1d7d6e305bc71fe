"""Guidance branches side by side, under pipelines that know nothing of them."""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch._dynamo.eval_frame import skip_code

from ...parallel.config import ParallelConfig
from ...parallel.mesh import mesh_for
from .. import internals
from .branches import Branches
from .fake_rounds import FakeRounds
from .rounds import Rounds

# The classes whose `__call__` is ours: the one that each had itself, and its models with branches.
_patched: "dict[type, tuple[Any, weakref.WeakSet[nn.Module]]]" = {}


def install(models: list[Any], config: ParallelConfig) -> None:
    """`models` are one pipeline's denoisers, which already have their model hooks."""
    mesh = mesh_for(config)
    rounds = (FakeRounds if dist.get_backend() == "fake" else Rounds).of(mesh)
    rounds.finish()
    family: list[Branches] = []
    for model in models:
        family.append(_Intercepted(model, rounds, family, config.shard_weights))
        if rounds.agreement:
            family[-1].weights.warn_if_different(rounds.agreement)
        family[-1].start_afresh()
        _put_on(family[-1])
    if rounds.agreement:  # With fqn="auto", diffusers picks from a set, whose order may differ.
        orders = rounds.agreement.share(internals.search_order())
        internals.set_search_order(orders[min(orders)])


def remove(model: Any) -> None:
    """It does nothing to a model without branches."""
    if branches := vars(model).get("_ringlet_branches"):
        _take_off(branches)
        branches.start_afresh()


@contextlib.contextmanager
def removed(model: Any) -> Iterator[None]:
    if branches := vars(model).get("_ringlet_branches"):
        _take_off(branches)
    try:
        yield
    finally:
        if branches:
            _put_on(branches)


class _Intercepted(Branches):
    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy of the model keeps the class patched."""
        super().__setstate__(state)
        _patch_class_of(self.model)


def _put_on(branches: Branches) -> None:
    vars(branches.model)["_ringlet_branches"] = branches
    _patch_class_of(branches.model)


def _take_off(branches: Branches) -> None:
    branches.rounds.finish()
    del vars(branches.model)["_ringlet_branches"]
    kind = _class_of(branches.model)
    own, models = _patched[kind]
    models.discard(branches.model)
    if not models:
        del _patched[kind], kind.__call__
        if own:
            kind.__call__ = own


def _class_of(model: nn.Module) -> Any:
    """Past those that FSDP and parametrizations put in front of it for a while."""
    return next(x for x in type(model).__mro__ if not x.__module__.startswith(("torch.", "abc")))


def _patch_class_of(model: nn.Module) -> None:
    """Only `__call__` is outside torch's hooks, `Module.compile` and Ringlet's CUDA graphs."""
    if (kind := _class_of(model)) not in _patched:
        _patched[kind] = vars(kind).get("__call__"), weakref.WeakSet()
        kind.__call__ = _intercepting(kind.__call__)
    _patched[kind][1].add(model)


def _pass() -> Any:
    """With `fullgraph=True`, torch raises if a call runs no compiled code."""
    return torch.empty(0, device="cpu")


def _intercepting(call: Any) -> Any:
    def run(model: nn.Module, args: Any, kwargs: Any) -> Any:
        return call(model, *args, **kwargs)

    def __call__(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        branches = self.__dict__.get("_ringlet_branches")
        if branches is None or (turn := branches.begin(args, kwargs)) is None:
            return run(self, args, kwargs)
        try:
            output = run(self, turn.args, turn.kwargs) if turn.is_ours else _pass()
        except BaseException as error:
            branches.fail(turn, error)
            raise
        return branches.end(turn, output)

    skip_code(__call__.__code__)  # So `torch.compile(model)` compiles `run`, as one graph.
    return __call__
