"""Sparse attention in a denoiser: which layers and steps have it, and the order of its tokens.

Note [Sparse steps]
Whether a step is sparse follows from its timestep, which only the host can decide on. It does so
in the class's `__call__`, outside any graph, and then hands the router to the sparse layers' sites,
or takes it from them. So a compiled block knows two cases, and not the step or its own number.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ...common.errors import UnsupportedError
from ...common.sparsity import NO_GRADIENTS, Sparsity
from ...compiler.logs import Log
from .. import outer_call
from ..dispatch import Site
from ..plans.model_plan import ModelPlan, parameters_of
from ..streams import Streams
from .known import GRIDS, name_under
from .order import TokenOrder
from .routing import Routing, check_sparsity, sparse_layers
from .steps import StepCounter, noise_in


class SparseAttention:
    """Building it checks the model, and changes nothing."""

    def __init__(
        self, model: nn.Module, plan: ModelPlan, options: Sparsity, counter: StepCounter
    ) -> None:
        name = name_under(model, plan)
        check_sparsity(model, plan, options, name)
        self.options, self.counter = options, counter
        self.layers = sparse_layers(model, plan, options.exact_layers)
        self._model, self._timestep, self._parameters = model, plan.timestep, parameters_of(model)
        log = Log(type(model).__name__)
        self._routing = Routing(options, plan.sparse, log)
        self._order = TokenOrder(model, plan.sparse[0], GRIDS[name], log) if name in GRIDS else None
        self._sites: list[Site] = []
        self._streams: Any = None
        self.is_sparse = False  # of the latest call
        self._pinned: bool | None = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy of the model keeps the class patched."""
        vars(self).update(state)
        if self._streams is not None:
            outer_call.patch_class_of(self._model)

    def install(self, streams: Streams, sites: list[Site]) -> None:
        """`sites` are those of `layers`."""
        self._streams, self._sites = streams, sites
        self._route(True)
        outer_call.put_on(self._model, outer_call.SPARSE, self)

    def remove(self) -> None:
        outer_call.take_off(self._model, outer_call.SPARSE)
        self._streams = None
        if self._order:
            self._order.change_to(None)

    @torch.compiler.disable
    def begin(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        given = dict(zip(self._parameters, args, strict=False)) | kwargs
        if self._pinned is not None:
            self.is_sparse = self._pinned
        elif self.options.exact_steps == 0:
            self.is_sparse = True
        else:
            self.is_sparse = self.counter.is_sparse(noise_in(self._timestep, given))
        self._streams.order = self._order.choose(given) if self._order else None
        self._route(self.is_sparse)
        self._routing.in_call = True

    @torch.compiler.disable
    def end(self) -> None:
        self._streams.order, self._routing.in_call = None, False
        self._route(True)  # It then refuses a forward that has gone round `begin`.

    def check_gradients(self, given: dict[str, Any]) -> None:
        """Also in exact steps, so that it fails at once, and not well into a generation."""
        if torch.is_grad_enabled():
            tensors = [*self._model.parameters(), *tree_leaves(given)]
            if any([isinstance(x, Tensor) and x.requires_grad for x in tensors]):
                raise UnsupportedError(NO_GRADIENTS.format(self.options.share))

    def settings(self) -> dict[str, Any]:
        """Of the call that has begun: ranks must agree on them, and a CUDA graph bakes them in."""
        return {
            "the sparsity": self.options,
            "whether the step is sparse": self.is_sparse,
            "the grid that is tiled": self._order and self._order.grid,
        }

    def _route(self, is_sparse: bool) -> None:
        for site in self._sites:
            site.routing = self._routing if is_sparse else None


def sparse_of(model: nn.Module) -> SparseAttention | None:
    return vars(model).get(outer_call.SPARSE)


@contextlib.contextmanager
def pinned(model: nn.Module, is_sparse: bool) -> Iterator[None]:
    """The model's calls are that kind of step whatever their timesteps, and aren't counted."""
    if sparse := sparse_of(model):
        sparse._pinned = is_sparse
    try:
        yield
    finally:
        if sparse:
            sparse._pinned = None
