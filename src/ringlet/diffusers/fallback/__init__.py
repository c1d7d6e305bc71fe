"""Sharing a model that has no plan.

Note [Fallback]
Every rank runs the whole forward, on whole tensors, but for two kinds of work that can be divided
whatever surrounds them: a call of attention, and a feed-forward module that is known to treat each
token alone. A rank computes its share of those, and the results are gathered at once. So nothing
that a user attaches sees a shard, and nothing has to be refused.
"""

from torch import nn

from ..plans.model_plan import ModelPlan
from .forward import Fallback
from .layers import FallbackLayers

__all__ = ["FALLBACK", "Fallback", "FallbackLayers", "fallback_plan"]

FALLBACK = ModelPlan(split={}, gather={}, attention={})


def fallback_plan(model: nn.Module) -> ModelPlan:
    """It splits no stream, so one serves all models. `ModelHooks` knows it by its identity."""
    return FALLBACK
