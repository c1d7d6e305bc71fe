"""The calls that take a whole model. A model library is imported only when one is passed."""

import importlib
import sys
from types import ModuleType
from typing import Any

import torch

from ..backends.registry import BACKENDS, canonical, loaded
from ..common.errors import UnsupportedError
from ..common.launched import also_when_launched
from ..common.sparsity import Sparsity
from ..dispatch.arguments import quantize_mode, sparsity_share
from ..parallel.config import ContextParallelConfig, ParallelConfig, wrap
from ..parallel.generation import Generation, describers
from .difference import Difference, compare, tolerance_of
from .registration import OLDEST_TRANSFORMERS, transformers_is_served


@also_when_launched
def enable_parallelism(
    model: Any, config: ContextParallelConfig | ParallelConfig, *, plan: Any = None
) -> None:
    """Share each forward of a model, or of a pipeline's denoisers, among the config's ranks.

    Every rank passes the same whole input and gets the same whole output. A `ParallelConfig` can
    also share a pipeline's guidance branches, VAE and weights, and a VAE may be passed on its own.
    For a diffusers model, `plan` is a `ringlet.diffusers.ModelPlan`, or a dict in the format of
    diffusers' `_cp_plan`.

    `model` may be a trainer of transformers or TRL. Each group of the config's ranks then takes one
    device's place, and the groups are data parallel.
    """
    library, model = _trainer(model) or _integration(model)
    library.enable_parallelism(model, wrap(config), plan)


@also_when_launched
def disable_parallelism(model: Any) -> None:
    """Undo `enable_parallelism`. It does nothing to a model that isn't parallel."""
    library, model = _trainer(model) or _integration(model)
    library.disable_parallelism(model)


@also_when_launched
def set_attention_backend(
    model: Any,
    name: str,
    *,
    quantize: bool | str = False,
    sparsity: float = 0.0,
    exact_text: bool | None = None,
    exact_steps: int | None = None,
    exact_layers: int = 1,
) -> None:
    """Run this model's attention, and no other's, on a backend. It needs no parallelism.

    Args:
        quantize: As in `attention`.
        sparsity: As in `attention`, for a denoiser's attention over its image or video, and for a
            transformers model's prefill. The other options say what stays exact with it.
        exact_text: The text in a denoiser's joint attention. It does by default.
        exact_steps: So many first steps of each generation. By default, those in which the noise
            has fallen by 5% or less, up to 10.
        exact_layers: So many first blocks.
    """
    library, model = _integration(model)
    quantize_mode(quantize)
    options = Sparsity(sparsity_share(sparsity), exact_text, exact_steps, exact_layers)
    check_sparsity(options, loaded(name))
    library.set_attention_backend(model, loaded(name), quantize, options)


def check_sparsity(options: Sparsity, backend: str) -> None:
    """A backend would otherwise refuse only when the exact first steps are over."""
    if options.exact_text is not None and type(options.exact_text) is not bool:
        raise TypeError(f"exact_text is {options.exact_text!r}. Pass True or False.")
    steps = 0 if options.exact_steps is None else options.exact_steps
    for name, count in {"exact_steps": steps, "exact_layers": options.exact_layers}.items():
        if type(count) is not int or count < 0:
            error = ValueError if type(count) is int else TypeError
            raise error(f"{name} is {count!r}. Pass a whole number, 0 or more.")
    kernel = BACKENDS.get(canonical(backend))
    if options.share and kernel and "block_mask" not in kernel.features:
        raise UnsupportedError(
            f"sparsity is {options.share}, but backend {backend!r} can't skip blocks. Use 'auto'."
        )


@also_when_launched
def compile(model: Any, *, dynamic: bool | None = None) -> None:
    """In place: compile the blocks of a model, or of a pipeline's denoisers, and on a GPU replay
    each whole forward from a CUDA graph. Where a graph can't serve, it logs why and runs without.

    Args:
        dynamic: By default the first size gets kernels of its own, and the second gets kernels
            that serve all other sizes. False compiles for each size, and True only for any size.
    """
    if dynamic is not None and type(dynamic) is not bool:
        raise TypeError(f"dynamic is {dynamic!r}. Pass None, True or False.")
    library, model = _integration(model)
    library.compile(model, dynamic)


def verify(model: Any, /, *args: Any, **kwargs: Any) -> Difference:
    """Compare a parallel forward on these arguments with an unsharded one. Call it on every rank.

    Both run in eval mode and without gradients. The result is true if rounding explains it.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model is a {type(model).__name__}. Pass a pipeline's transformer itself.")
    library, model = _integration(model)
    if (unsharded := library.unsharded(model)) is None:
        raise ValueError("model isn't parallel. Call ringlet.enable_parallelism on it first.")
    tolerance = tolerance_of(model, library.is_quantized(model))
    modes = {module: module.training for module in model.modules()}
    try:
        with torch.no_grad(), library.verifying(model):
            output = model.eval()(*args, **kwargs)
            with unsharded:
                return compare(output, model(*args, **kwargs), tolerance)
    finally:
        for module, training in modes.items():
            module.training = training


def _describe(pipe: Any, arguments: dict[str, Any]) -> Generation:
    if "diffusers" not in _libraries_of(getattr(pipe, "_orig_mod", pipe)):
        raise TypeError(
            f"pipe is a {type(pipe).__name__}. Pass a diffusers pipeline or model, or for anything "
            "else, use ringlet.ContextParallelConfig.auto()."
        )
    return importlib.import_module("..diffusers.describe", __package__).describe(pipe, arguments)


describers.append(_describe)


def _libraries_of(model: Any) -> set[str]:
    return {base.__module__.partition(".")[0] for base in type(model).__mro__}


def _trainer(model: Any) -> tuple[ModuleType, Any] | None:
    trainers = sys.modules.get("transformers.trainer")
    if trainers is None or not isinstance(model, trainers.Trainer):
        return None
    _integration(model.model)  # It checks the model's kind, and the library's version.
    return importlib.import_module("..transformers.trainer", __package__), model


def _integration(model: Any) -> tuple[ModuleType, Any]:
    model = getattr(model, "_orig_mod", model)
    inner = model.get_base_model() if hasattr(model, "get_base_model") else model  # PEFT
    libraries = _libraries_of(inner)
    if "diffusers" in libraries:
        return importlib.import_module("..diffusers.models", __package__), inner
    if "transformers" not in libraries or not hasattr(inner, "base_model"):
        raise TypeError(
            f"model is a {type(model).__name__}. Pass a diffusers model or pipeline, or a "
            "transformers model, or call ringlet.attention in the model's code."
        )
    if not transformers_is_served():
        oldest = ".".join(map(str, OLDEST_TRANSFORMERS))
        raise UnsupportedError(
            f"transformers is {sys.modules['transformers'].__version__}, and Ringlet needs "
            f"{oldest} or newer. Run `pip install --upgrade transformers`."
        )
    return importlib.import_module("..transformers.models", __package__), model
