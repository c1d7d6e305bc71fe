"""Choosing the order of a model's tokens for each call: in tiles, unless something would notice."""

from typing import Any

import torch
from torch import nn

from ...compiler.logs import Log
from ...dispatch.sdpa_watchers import watchers
from .. import internals
from ..caches import reset_caches
from ..guidance.survey import Survey
from ..known_hooks import ignores_order
from ..streams import Order
from .known import GridOf
from .tiles import Grid, tile_order


class TokenOrder:
    """Exact steps are tiled too, because a cache carries tokens from one step to another."""

    def __init__(self, model: nn.Module, stream: str, grid_of: GridOf, log: Log) -> None:
        self._model, self._stream, self._grid_of, self._log = model, stream, grid_of, log
        self.grid: Grid | None = None  # of the latest call, if that was tiled
        self._survey: Survey | None = None
        self._obstacle: str | None = None
        # None is ever dropped, as a CUDA graph may have its address.
        self._orders: dict[tuple[Grid, torch.device], Order] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_survey": None, "_orders": {}}

    def choose(self, given: dict[str, Any]) -> Order | None:
        grid = self._why_not(given) or self._grid_of(self._model.config, given)
        if isinstance(grid, str):
            self._log.say(f"doesn't group its tokens into tiles for sparsity, because {grid}")
            self.change_to(None)
            return None
        self.change_to(grid)
        key = grid, given["hidden_states"].device
        if key not in self._orders:
            with torch.inference_mode(False):  # It may outlast that mode.
                order = tile_order(grid)
                both = (x.to(key[1], torch.int32) for x in (order, order.argsort()))
                self._orders[key] = Order(self._stream, *both)
        return self._orders[key]

    def change_to(self, grid: Grid | None) -> None:
        if (grid is None) != (self.grid is None):
            with internals.keeping_cache_context(self._model):
                reset_caches(self._model)  # What they have kept is in the other order.
        self.grid = grid

    def _why_not(self, given: dict[str, Any]) -> str | None:
        if watchers():
            return "a TorchFunctionMode or a patch watches torch's attention"
        for name in ("attention_kwargs", "joint_attention_kwargs"):
            if others := sorted({*(given.get(name) or ())} - {"scale"}):
                return f"{name} has {others[0]}, which may follow their order"
        if self._survey is None or not self._survey.is_current():
            self._survey = Survey(self._model)
            self._obstacle = _why_not_attached(self._model, self._survey)
        return self._obstacle


def _why_not_attached(model: nn.Module, survey: Survey) -> str | None:
    for hook in survey.hooks:
        if hook.module is not model:  # The model's own run before the split and after the gather.
            return f"{hook} would see them"
    for module in model.modules():
        for hook in internals.hooks_on(module).values():
            if not ignores_order(hook):
                return f"a {type(hook).__name__} may depend on their order"
    return survey.obstacle
