"""Wrappers round three methods of diffusers' models. They act only on what belongs to Ringlet."""

import functools
from typing import Any

from ..backends.registry import BACKENDS, loaded
from ..common.errors import UnsupportedError
from ..parallel.config import ContextParallelConfig, ParallelConfig, wrap
from . import internals, models
from .model_hooks import hooks_of


def install() -> None:
    mixin = internals.diffusers.ModelMixin
    stock_enable, stock_set = mixin.enable_parallelism, mixin.set_attention_backend
    stock_reset = mixin.reset_attention_backend

    @functools.wraps(stock_enable)
    def enable_parallelism(self: Any, *, config: Any, **options: Any) -> None:
        inner = getattr(config, "context_parallel_config", config)
        if not isinstance(config, ParallelConfig) and not isinstance(inner, ContextParallelConfig):
            if hooks_of(self):
                raise ValueError(
                    "config is diffusers' own, but the model runs on Ringlet. Call "
                    "ringlet.disable_parallelism(model) and model.reset_attention_backend() first."
                )
            return stock_enable(self, config=config, **options)
        plan = options.pop("cp_plan", None)
        options["tensor_parallel_config"] = getattr(config, "tensor_parallel_config", None)
        for name, value in options.items():
            if value is not None:
                raise UnsupportedError(f"Ringlet doesn't take {name} yet. Leave it out.")
        ours = config if isinstance(config, ParallelConfig) else inner
        return models.enable_parallelism(self, wrap(ours), plan)

    @functools.wraps(stock_set)
    def set_attention_backend(self: Any, backend: str) -> None:
        hooks = hooks_of(self)
        only_ours = backend in ("auto", *BACKENDS) and not internals.knows(backend)
        if only_ours or (hooks and hooks.parallel):
            name = backend if backend in BACKENDS else backend.lower()
            return models.set_attention_backend(self, loaded(name))
        if hooks is None:
            return stock_set(self, backend)
        with hooks.removed():  # If diffusers refuses the name, the model stays as it was.
            stock_set(self, backend)
        return hooks.remove()

    @functools.wraps(stock_reset)
    def reset_attention_backend(self: Any) -> None:
        if hooks := hooks_of(self):
            hooks.remove()
        stock_reset(self)
        if hooks and hooks.parallel:
            hooks.install(hooks.streams.mesh, None)

    mixin.enable_parallelism = enable_parallelism
    mixin.set_attention_backend = set_attention_backend
    mixin.reset_attention_backend = reset_attention_backend
