"""On a rank: loading the pipeline, and putting it on this rank's device."""

import os
from collections.abc import Callable
from typing import Any

import diffusers
import torch
from torch import nn

from ..diffusers import internals
from ..diffusers.components import is_pipeline
from ..models.calls import enable_parallelism
from ..parallel.config import ParallelConfig
from ..shapes.model import BUILT_IN, ShapesPipeline
from .devices import current_device


def load(model: Any, options: dict[str, Any]) -> Any:
    if callable(model):
        if not is_pipeline(pipeline := model(**options)):
            raise TypeError(f"model returned a {type(pipeline).__name__}. Return a pipeline.")
        return pipeline
    if model == BUILT_IN:
        return ShapesPipeline.trained(**options)
    pipeline = diffusers.DiffusionPipeline.from_pretrained(os.fspath(model), **options)
    for name, part in _models(pipeline).items():
        if lacking := [key for key, weight in part.named_parameters() if weight.is_meta]:
            raise ValueError(f"The weights of its {name} lack {lacking[0]}.")
    return pipeline


def share(
    pipeline: Any, config: ParallelConfig, prepare: Callable[[Any], None] = lambda pipeline: None
) -> None:
    """`prepare` may change the weights. It runs on the device if they fit there."""
    if not config.shard_weights:
        _place(pipeline)
    prepare(pipeline)
    enable_parallelism(pipeline, config)
    if config.shard_weights:
        _place(pipeline)


def _place(pipeline: Any) -> None:
    device = current_device()
    pipeline._offload_gpu_id = device.index or 0  # diffusers would offload every rank to GPU 0.
    if not any(map(_is_offloaded, _models(pipeline).values())):
        pipeline.to(device)
    elif (found := pipeline._execution_device) not in (device, torch.device(device.type)):
        raise ValueError(
            f"model returned a pipeline that is offloaded for {found}, but this rank has {device}. "
            "Offload it with gpu_id=torch.cuda.current_device(), or after ringlet.launch."
        )


def _models(pipeline: Any) -> dict[str, nn.Module]:
    return {name: x for name, x in pipeline.components.items() if isinstance(x, nn.Module)}


def _is_offloaded(model: nn.Module) -> bool:
    return any(
        hasattr(x, "_hf_hook") or "group_offloading" in internals.hooks_on(x)
        for x in model.modules()
    )
