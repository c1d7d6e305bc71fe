"""Guidance branches side by side, under pipelines that know nothing of them."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

from ...parallel.config import ParallelConfig
from ...parallel.mesh import mesh_for
from .. import internals, outer_call
from .branches import Branches
from .fake_rounds import FakeRounds
from .rounds import Rounds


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
    if branches := vars(model).get(outer_call.BRANCHES):
        _take_off(branches)
        branches.start_afresh()


@contextlib.contextmanager
def removed(model: Any) -> Iterator[None]:
    if branches := vars(model).get(outer_call.BRANCHES):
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
        outer_call.patch_class_of(self.model)


def _put_on(branches: Branches) -> None:
    outer_call.put_on(branches.model, outer_call.BRANCHES, branches)


def _take_off(branches: Branches) -> None:
    branches.rounds.finish()
    outer_call.take_off(branches.model, outer_call.BRANCHES)
