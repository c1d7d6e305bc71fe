"""Parallelism and backends for a diffusers model or pipeline. Each call checks, then changes."""

import contextlib
from typing import Any

from torch import nn

from ..common.errors import UnsupportedError
from ..compiler import compile_model
from ..parallel.config import ContextParallelConfig
from ..parallel.mesh import SINGLE_DEVICE, Mesh, mesh_for
from . import internals
from .cp_plan import from_cp_plan, own_cp_plan
from .dispatch import QUANTIZED, member_for
from .flux.modulation import shared_modulation
from .model_hooks import ModelHooks, hooks_of
from .plans import built_in_plan, plan_for
from .plans.model_plan import ModelPlan

_REWRITES = f"{__package__}.flux.rewrites"
_NO_PLAN = ModelPlan(split={}, gather={}, attention={})


def enable_parallelism(target: Any, config: ContextParallelConfig, plan: Any = None) -> None:
    all_hooks = []
    for model in denoisers(target):
        if internals.config_of(model) is not None:
            raise ValueError("model already has diffusers' own parallelism. Load it again without.")
        chosen = plan
        if chosen is None:
            chosen = built_in_plan(model) or own_cp_plan(model) or plan_for(model)
        if not isinstance(chosen, ModelPlan):
            chosen = from_cp_plan(model, chosen)
        all_hooks.append(ModelHooks(model, chosen, parallel=True))
    mesh = mesh_for(config)
    for hooks in all_hooks:
        if hooks.attached and mesh.size > 1:
            hooks.attached.check_adapters()
    for hooks in all_hooks:
        previous = hooks_of(hooks.model)
        _put_on(hooks, mesh, previous and previous.member)


def disable_parallelism(target: Any) -> None:
    for model in denoisers(target):
        hooks = hooks_of(model)
        if hooks and hooks.parallel:
            hooks.remove()
            if hooks.member:
                _on_one_device(model).install(SINGLE_DEVICE, hooks.member)


def set_attention_backend(target: Any, name: str, quantize: bool | str = False) -> None:
    member = member_for(name, quantize)
    all_hooks = [hooks_of(model) or _on_one_device(model) for model in denoisers(target)]
    for hooks in all_hooks:
        if not hooks.layers:
            raise UnsupportedError(
                f"model is a {type(hooks.model).__name__}, which has no attention processors, "
                f"so backend {name!r} can't reach it. Leave this model on its own attention."
            )
        if internals.config_of(hooks.model) is not None:
            raise ValueError(
                "model has diffusers' own parallelism, which can't use Ringlet's backends. "
                "Import ContextParallelConfig from ringlet.diffusers instead."
            )
    for hooks in all_hooks:
        _put_on(hooks, hooks.streams.mesh, member)


def compile(target: Any) -> None:
    for model in denoisers(target):
        compile_model(model, any_length=False, around=shared_modulation, rewrites=_REWRITES)


def unsharded(model: nn.Module) -> contextlib.AbstractContextManager[None] | None:
    hooks = hooks_of(model)
    return hooks.removed() if hooks and hooks.parallel else None


def is_quantized(model: nn.Module) -> bool:
    hooks = hooks_of(model)
    return hooks is not None and QUANTIZED in internals.name_of(hooks.member)


def _on_one_device(model: nn.Module) -> ModelHooks:
    return ModelHooks(model, built_in_plan(model) or _NO_PLAN, parallel=False)


def _put_on(hooks: ModelHooks, mesh: Mesh, member: Any) -> None:
    if previous := hooks_of(hooks.model):
        previous.remove()
    hooks.install(mesh, member)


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
