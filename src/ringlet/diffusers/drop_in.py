"""Wrappers round three methods of diffusers' models. They act only on what belongs to Ringlet."""

import functools
from typing import Any

from ..backends.registry import BACKENDS
from ..errors import UnsupportedError
from ..parallel.config import ContextParallelConfig, ParallelConfig
from . import internals, models  # `internals` first: it checks that diffusers is there.


def install() -> None:
    mixin = internals.diffusers.ModelMixin
    stock_enable, stock_set = mixin.enable_parallelism, mixin.set_attention_backend
    stock_reset = mixin.reset_attention_backend

    @functools.wraps(stock_enable)
    def enable_parallelism(self: Any, *, config: Any, **options: Any) -> None:
        inner = getattr(config, "context_parallel_config", config)
        if not isinstance(config, ParallelConfig) and not isinstance(inner, ContextParallelConfig):
            if models.parallelism_of(self):
                raise ValueError(
                    "config is diffusers' own, but the model already has Ringlet's parallelism. "
                    "Call ringlet.disable_parallelism(model) first."
                )
            return stock_enable(self, config=config, **options)
        options["tensor_parallel_config"] = getattr(config, "tensor_parallel_config", None)
        for name, value in options.items():
            if value is not None:
                raise UnsupportedError(f"Ringlet doesn't take {name} yet. Leave it out.")
        return models.enable_parallelism(self, inner or config)

    @functools.wraps(stock_set)
    def set_attention_backend(self: Any, backend: str) -> None:
        only_ours = backend in ("auto", *BACKENDS) and not internals.knows(backend)
        if models.parallelism_of(self) or only_ours:
            return models.set_attention_backend(
                self, backend if backend in BACKENDS else backend.lower()
            )
        return stock_set(self, backend)

    @functools.wraps(stock_reset)
    def reset_attention_backend(self: Any) -> None:
        if parallelism := models.parallelism_of(self):
            models.set_attention_backend(self, "auto")
            parallelism.own_backends = dict.fromkeys(models.attention_layers(self))
        else:
            stock_reset(self)

    mixin.enable_parallelism = enable_parallelism
    mixin.set_attention_backend = set_attention_backend
    mixin.reset_attention_backend = reset_attention_backend
