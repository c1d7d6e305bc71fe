"""`generate` on a sharded cache, where all ranks must take the same tokens and stop together."""

import contextlib
from typing import Any

import torch

from ..common.errors import UnsupportedError
from ..parallel.agreement import Header
from ..parallel.generators import from_first_rank
from ..parallel.mesh import Mesh


class SharedGeneration:
    """It stands in for the model's `generate`."""

    def __init__(self, model: Any, mesh: Mesh) -> None:
        self._model, self._mesh, self._own = model, mesh, vars(model).get("generate")
        model.generate = self

    def remove(self) -> None:
        del self._model.generate
        if self._own is not None:
            self._model.generate = self._own

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model, mesh = self._model, self._mesh
        configs = model.generation_config, kwargs.get("generation_config"), *args[1:2]
        limits = [kwargs.get("max_time"), *(getattr(x, "max_time", None) for x in configs)]
        if seconds := next(filter(None, limits), None):
            raise UnsupportedError(
                f"max_time is {seconds}, which would stop the ranks at different tokens. Pass "
                "max_new_tokens instead."
            )
        if mesh.agreement:
            mesh.agreement.check(Header({"operation": "generate"}))
        with self._drawing_as_first_rank():
            if self._own is not None:
                return self._own(*args, **kwargs)
            return type(model).generate(model, *args, **kwargs)

    def _drawing_as_first_rank(self) -> contextlib.ExitStack:
        """The first rank's generator advances as in one process. The others' are put back."""
        device, undo = self._model.device, contextlib.ExitStack()
        module: Any = torch if device.type == "cpu" else torch.get_device_module(device)
        place = () if device.type == "cpu" else (device,)
        own = module.get_rng_state(*place)
        module.set_rng_state(from_first_rank(self._mesh, own), *place)
        if self._mesh.rank:
            undo.callback(module.set_rng_state, own, *place)
        return undo
