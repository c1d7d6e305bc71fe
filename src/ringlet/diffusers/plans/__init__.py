"""How each family of models is sharded."""

import diffusers
from torch import nn

from ...errors import UnsupportedError
from .flux import FLUX
from .model_plan import ModelPlan

_PLANS = {"FluxTransformer2DModel": FLUX}


def plan_for(model: nn.Module) -> ModelPlan:
    for name, plan in _PLANS.items():
        # A subclass with a forward of its own may mix tokens in ways that the plan doesn't know.
        if type(model).forward is getattr(diffusers, name).forward:
            return plan
    raise UnsupportedError(
        f"model is a {type(model).__name__}, which Ringlet has no plan to shard. It has plans for "
        f"{', '.join(_PLANS)}. Run this model on one device."
    )
