"""Loading a job's pipeline, and first learning its class, which takes no weights."""

import contextlib
import os
import sys
import warnings
from collections.abc import Iterator
from typing import Any

import diffusers
import torch
import transformers

from ...common.errors import one_line
from ...diffusers.components import denoisers
from ...launcher import loading
from ...shapes.model import BUILT_IN, ShapesPipeline


def quieten_libraries() -> None:
    warnings.simplefilter("ignore", FutureWarning)  # They are for programmers, not for this user.
    warnings.filterwarnings("ignore", "The `local_dir_use_symlinks`")  # diffusers passes that.
    for library in (diffusers, transformers):
        library.utils.logging.set_verbosity_error()
        if not sys.stderr.isatty():  # In a log, their bars would bury an error.
            library.utils.logging.disable_progress_bar()


def pipeline_class(model: str | None) -> type | None:
    """None if the folder brings its own code."""
    if model in (None, BUILT_IN):
        return ShapesPipeline
    with _blaming_model(model):
        if os.path.isfile(str(model)):
            raise ValueError("It is a single file.")
        index = diffusers.DiffusionPipeline.load_config(model)
        if not isinstance(index, dict) or not (name := index.get("_class_name")):
            raise ValueError('Its model_index.json has no "_class_name".')
        if not isinstance(name, str):
            return None
        found = getattr(diffusers, name, None)
        if not (isinstance(found, type) and issubclass(found, diffusers.DiffusionPipeline)):
            raise ValueError(f"diffusers {diffusers.__version__} has no pipeline {name!r}.")
        return found


def load(model: str | None, dtype: torch.dtype) -> Any:
    with _blaming_model(model):
        return loading.load(model or BUILT_IN, {"torch_dtype": dtype})


def add_loras(pipeline: Any, loras: list[tuple[str, float]]) -> None:
    names = [f"lora{n}" for n in range(len(loras))]
    for name, (source, _) in zip(names, loras, strict=True):
        with _blaming(f"--lora {source} didn't load. Name a LoRA that was made for this model."):
            folder, file = os.path.split(os.path.abspath(source))
            place, which = (folder, file) if os.path.isfile(source) else (source, None)
            pipeline.load_lora_weights(place, weight_name=which, adapter_name=name)
            # diffusers only warns of a file in which it finds nothing to load.
            if not any(name in found for found in pipeline.get_list_adapters().values()):
                raise ValueError("None of its weights fits.")
    if loras:
        pipeline.set_adapters(names, [scale for _, scale in loras])


def add_cache(pipeline: Any, kind: str, fields: dict[str, float]) -> None:
    with _blaming("--cache doesn't serve this model. Leave it out."):
        for model in denoisers(pipeline):
            model.enable_cache(getattr(diffusers, kind)(**fields))


def _blaming_model(model: str | None) -> Any:
    return _blaming(f"MODEL {model!r} didn't load. Name a diffusers pipeline's folder or Hub id.")


@contextlib.contextmanager
def _blaming(message: str) -> Iterator[None]:
    """A damaged file can make the libraries raise almost anything."""
    try:
        yield
    except Exception as error:
        raise ValueError(f"{message} {one_line(error)}") from error
