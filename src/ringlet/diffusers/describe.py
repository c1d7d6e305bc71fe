"""Reading from a pipeline, and the arguments of its call, what its generation will be like."""

import inspect
import math
from typing import Any

import torch
from torch import nn

from ..common.errors import UnsupportedError
from ..parallel.cost import Work
from ..parallel.generation import Generation
from . import sharded_weights
from .components import FRAME_ARGUMENTS, denoisers, is_pipeline, text_encoders, vaes
from .guidance import known_models
from .guidance.survey import Survey
from .plans import built_in_plan

_TEXT_TOKENS, _SIDE = 512, 1024  # where a pipeline doesn't say
_MEMORY_FOR_WEIGHTS = 0.7  # of a GPU's. The rest is for activations.


def describe(pipeline: Any, arguments: dict[str, Any]) -> Generation:
    """Only the choice of degrees rests on this, so rough figures are enough."""
    model = denoisers(pipeline)[0]
    call = _defaults(pipeline)
    if unknown := [name for name in arguments if name not in call]:
        raise TypeError(
            f"{unknown[0]} is no argument of a {type(pipeline).__name__}. Pass auto() only "
            "arguments that you will call the pipeline with."
        )
    call = {name: x for name, x in (call | arguments).items() if x is not None}
    return Generation(
        branch=_work(pipeline, model, call),
        branches=_branches(pipeline, model, call),
        has_plan=built_in_plan(model) is not None,
        has_vae=bool(vaes(pipeline)),
        needs_sharded_weights=_needs_sharded_weights(pipeline),
    )


def _defaults(pipeline: Any) -> dict[str, Any]:
    if not is_pipeline(pipeline):
        return dict.fromkeys(("height", "width", *FRAME_ARGUMENTS))
    if hasattr(pipeline, "default_call_parameters"):  # A modular one has no signature.
        return pipeline.default_call_parameters
    parameters = inspect.signature(pipeline.__call__).parameters.values()
    return {x.name: None if x.default is x.empty else x.default for x in parameters}


def _branches(pipeline: Any, model: Any, call: dict[str, Any]) -> int:
    """Those that can run side by side. In doubt one, since a rank with no branch is idle."""
    survey, name = Survey(model), known_models.name_of(model)
    if survey.obstacle or hasattr(pipeline, "set_pag_applied_layers"):
        return 1
    if (guider := getattr(pipeline, "guider", None)) is not None:
        return guider.num_conditions
    if "true_cfg_scale" in call:  # Then `guidance_scale` is only an input of a distilled model.
        has_negative = "negative_prompt" in call or "negative_prompt_embeds" in call
        return 1 + (call["true_cfg_scale"] > 1 and has_negative)
    scale = call.get("guidance_scale")
    is_guided = isinstance(scale, (int, float)) and scale > 1
    is_guided &= "negative_prompt_embeds" in _defaults(pipeline)
    is_distilled = pipeline.config.get("is_distilled") or model.config.get("time_cond_proj_dim")
    divides = name in known_models.SAMPLEWISE and not survey.mixes_samples
    return 1 + bool(
        is_guided and not is_distilled and (divides or name in known_models.CALLED_FOR_EACH_BRANCH)
    )


def _work(pipeline: Any, model: Any, call: dict[str, Any]) -> Work:
    layers = [x for x in model.modules() if isinstance(vars(x).get("heads"), int)]
    own = [x for x in layers if not getattr(x, "is_cross_attention", False)]
    heads = own[-1].heads if own else model.config.get("num_attention_heads")
    heads = heads if isinstance(heads, int) else 1
    size = model.config.get("attention_head_dim")
    frames = next((call[name] for name in FRAME_ARGUMENTS if name in call), 1)
    # Nearly every model has a token for 16 x 16 pixels and 4 frames, unless its VAE is coarser.
    names = "vae_scale_factor", "vae_scale_factor_spatial", "vae_spatial_compression_ratio"
    side = max([16, *(getattr(pipeline, name, 0) for name in names)])
    tokens = call.get("height", _SIDE) * call.get("width", _SIDE) // side**2 * math.ceil(frames / 4)
    return Work(
        heads=heads,
        kv_heads=heads,
        head_size=size if isinstance(size, int) else 128,
        tokens=tokens + _TEXT_TOKENS,
        layers=max(len(own), 1),
        parameters=sum(x.numel() for x in model.parameters()),
    )


def _needs_sharded_weights(pipeline: Any) -> bool:
    """Only if the weights wouldn't fit otherwise, because gathering them takes time."""
    parts = pipeline.components.values() if is_pipeline(pipeline) else [pipeline]
    weights = {x for part in parts if isinstance(part, nn.Module) for x in part.parameters()}
    if sum(x.numel() * x.element_size() for x in weights) <= _MEMORY_FOR_WEIGHTS * _device_memory():
        return False
    try:
        for model in (*denoisers(pipeline), *text_encoders(pipeline)):
            sharded_weights.check(model)
    except UnsupportedError:  # The user has made room in another way, as by offloading.
        return False
    return True


def _device_memory() -> float:
    device = torch.accelerator.current_accelerator(check_available=True)
    if device is None or device.type == "mps":
        return math.inf
    return torch.get_device_module(device).get_device_properties().total_memory
