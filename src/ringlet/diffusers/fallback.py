"""Sharing a model that has no plan."""

from typing import Any

from .plans import plan_for
from .plans.model_plan import ModelPlan


def fallback_plan(model: Any) -> ModelPlan:
    return plan_for(model)
