"""Parallelism and backends for a diffusers model or pipeline. Each call checks, then changes."""

import contextlib
from typing import Any

from torch import nn

from ..compiling import compile_model
from ..errors import UnsupportedError
from ..parallel.config import ContextParallelConfig
from ..parallel.team import ALONE, Team, team_for
from . import internals
from .cp_plan import from_cp_plan, own_cp_plan
from .dispatch import QUANTIZED, member_for
from .harness import Harness, harness_of
from .modulation import shared_modulation
from .plans import built_in_plan, plan_for
from .plans.model_plan import ModelPlan

_NO_PLAN = ModelPlan(split={}, gather={}, attention={})


def enable_parallelism(target: Any, config: ContextParallelConfig, plan: Any = None) -> None:
    harnesses = []
    for model in denoisers(target):
        if internals.config_of(model) is not None:
            raise ValueError("model already has diffusers' own parallelism. Load it again without.")
        chosen = plan
        if chosen is None:
            chosen = built_in_plan(model) or own_cp_plan(model) or plan_for(model)
        if not isinstance(chosen, ModelPlan):
            chosen = from_cp_plan(model, chosen)
        harnesses.append(Harness(model, chosen, parallel=True))
    team = team_for(config)
    for harness in harnesses:
        previous = harness_of(harness.model)
        _put_on(harness, team, previous and previous.member)


def disable_parallelism(target: Any) -> None:
    for model in denoisers(target):
        harness = harness_of(model)
        if harness and harness.parallel:
            harness.remove()
            if harness.member:
                _on_one_device(model).install(ALONE, harness.member)


def set_attention_backend(target: Any, name: str, quantize: bool | str = False) -> None:
    member = member_for(name, quantize)
    harnesses = [harness_of(model) or _on_one_device(model) for model in denoisers(target)]
    for harness in harnesses:
        if not harness.layers:
            raise UnsupportedError(
                f"model is a {type(harness.model).__name__}, which has no attention processors, "
                f"so backend {name!r} can't reach it. Leave this model on its own attention."
            )
        if internals.config_of(harness.model) is not None:
            raise ValueError(
                "model has diffusers' own parallelism, which can't use Ringlet's backends. "
                "Import ContextParallelConfig from ringlet.diffusers instead."
            )
    for harness in harnesses:
        _put_on(harness, harness.streams.team, member)


def compile(target: Any) -> None:
    for model in denoisers(target):
        compile_model(model, any_length=False, around=shared_modulation)


def unsharded(model: nn.Module) -> contextlib.AbstractContextManager[None] | None:
    harness = harness_of(model)
    return harness.removed() if harness and harness.parallel else None


def is_quantized(model: nn.Module) -> bool:
    harness = harness_of(model)
    return harness is not None and QUANTIZED in internals.name_of(harness.member)


def _on_one_device(model: nn.Module) -> Harness:
    return Harness(model, built_in_plan(model) or _NO_PLAN, parallel=False)


def _put_on(harness: Harness, team: Team, member: Any) -> None:
    if previous := harness_of(harness.model):
        previous.remove()
    harness.install(team, member)


def denoisers(target: Any) -> list[Any]:
    models = [target]
    if isinstance(target, internals.diffusers.DiffusionPipeline):
        models = [
            component
            for name, component in target.components.items()
            if name.startswith(("transformer", "unet")) and component is not None
        ]
    if not models or not all(isinstance(model, nn.Module) for model in models):
        raise TypeError(
            f"model is a {type(target).__name__}, which has no transformer. Pass the model itself."
        )
    return [getattr(model, "_orig_mod", model) for model in models]
