"""The calls that take a whole model. A model library is imported only when one is passed."""

import importlib
from types import ModuleType
from typing import Any

from .errors import UnsupportedError
from .parallel.config import ContextParallelConfig, ParallelConfig


def enable_parallelism(model: Any, config: ContextParallelConfig | ParallelConfig) -> None:
    """Share each forward of a diffusers model, or a pipeline's denoiser, among the config's ranks.

    Every rank passes the same whole input and gets the same whole output.
    """
    _integration(model).enable_parallelism(model, config)


def disable_parallelism(model: Any) -> None:
    """Undo `enable_parallelism`. It does nothing to a model that isn't parallel."""
    _integration(model).disable_parallelism(model)


def set_attention_backend(model: Any, name: str, *, quantize: bool | str = False) -> None:
    """Run this model's attention, and no other's, on a backend. It needs no parallelism.

    `quantize` is as in `attention`.
    """
    _integration(model).set_attention_backend(model, name, quantize)


def _integration(model: Any) -> ModuleType:
    kind = type(getattr(model, "_orig_mod", model))
    libraries = {base.__module__.partition(".")[0] for base in kind.__mro__}
    if "diffusers" in libraries:
        return importlib.import_module(".diffusers.models", __package__)
    advice = "Pass a diffusers model or pipeline, or call ringlet.attention in the model's code."
    if "transformers" in libraries:
        raise UnsupportedError(
            f"model is a {kind.__name__}; transformers isn't served yet. {advice}"
        )
    raise TypeError(f"model is a {kind.__name__}. {advice}")
