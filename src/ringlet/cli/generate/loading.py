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
from torch import nn

from ...shapes.model import ShapesPipeline
from ..failure import one_line


def quieten_libraries() -> None:
    warnings.simplefilter("ignore", FutureWarning)  # They are for programmers, not for this user.
    warnings.filterwarnings("ignore", "The `local_dir_use_symlinks`")  # diffusers passes that.
    for library in (diffusers, transformers):
        library.utils.logging.set_verbosity_error()
        if not sys.stderr.isatty():  # In a log, their bars would bury an error.
            library.utils.logging.disable_progress_bar()


def pipeline_class(model: str | None) -> type | None:
    """None if the folder brings its own code."""
    if model is None:
        return ShapesPipeline
    with _blaming(model):
        if os.path.isfile(model):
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


def load(model: str | None, device: torch.device) -> Any:
    dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
    if model is None:
        return ShapesPipeline.trained(dtype).to(device)
    with _blaming(model):
        pipeline = diffusers.DiffusionPipeline.from_pretrained(model, torch_dtype=dtype)
        for name, component in pipeline.components.items():
            weights = component.named_parameters() if isinstance(component, nn.Module) else ()
            if lacking := [key for key, weight in weights if weight.is_meta]:
                raise ValueError(f"The weights of its {name} lack {lacking[0]}.")
    return pipeline.to(device)


@contextlib.contextmanager
def _blaming(model: str) -> Iterator[None]:
    """A damaged folder can make the libraries raise almost anything."""
    try:
        yield
    except Exception as error:
        advice = "Name a diffusers pipeline's folder or Hub id."
        raise ValueError(f"MODEL {model!r} didn't load. {advice} {one_line(error)}") from error
