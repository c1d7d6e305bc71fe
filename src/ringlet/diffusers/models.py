"""Parallelism and backends for a diffusers model or pipeline. Each call checks, then changes."""

from typing import Any

from diffusers import DiffusionPipeline
from torch import nn

from ..backends.registry import BACKENDS, canonical, require
from ..backends.vendors import Vendor
from ..errors import UnsupportedError
from ..parallel.config import ContextParallelConfig, ParallelConfig, unwrap
from ..parallel.team import team_for
from . import internals
from .dispatch import as_ours, member_for
from .hooks import Parallelism, attention_layers, check_shardable
from .plans import plan_for


def parallelism_of(model: nn.Module) -> Parallelism | None:
    return getattr(model, "_ringlet_parallelism", None)


def enable_parallelism(target: Any, config: ContextParallelConfig | ParallelConfig) -> None:
    config = unwrap(config)
    prepared = []
    for model in _denoisers(target):
        plan = plan_for(model)
        if internals.config_of(model) is not None:
            raise ValueError("model already has diffusers' own parallelism. Load it again without.")
        check_shardable(model, plan)
        members = {
            name: as_ours(internals.backend_of(layer.processor))
            for name, layer in attention_layers(model).items()
        }
        prepared.append((model, plan, members))
    team = team_for(config)

    for model, plan, members in prepared:
        disable_parallelism(model)
        parallelism = Parallelism(model, plan, team, next(iter(members.values()), None))
        layers = attention_layers(model)
        parallelism.own_backends = {
            name: internals.backend_of(layer.processor) for name, layer in layers.items()
        }
        for name, layer in layers.items():
            internals.set_backend(layer.processor, members[name])
            internals.set_config(layer.processor, parallelism)
        model._ringlet_parallelism = parallelism


def disable_parallelism(target: Any) -> None:
    for model in _denoisers(target):
        if parallelism := parallelism_of(model):
            parallelism.remove()
            del model._ringlet_parallelism


def set_attention_backend(target: Any, name: str, quantize: bool | str = False) -> None:
    if isinstance(BACKENDS.get(canonical(name)), Vendor):  # As in diffusers, it loads now.
        require(name)
    member, models = member_for(name, quantize), _denoisers(target)
    for model in models:
        processors = [layer.processor for layer in attention_layers(model).values()]
        bypassing = {type(p).__name__ for p in processors if not internals.uses_dispatcher(p)}
        if bypassing or not processors:
            raise UnsupportedError(
                f"model is a {type(model).__name__}, whose attention doesn't all go through "
                f"diffusers' dispatcher ({', '.join(sorted(bypassing)) or 'no processors'}), "
                f"so backend {name!r} can't reach it. Leave this model on its own attention."
            )
        if internals.config_of(model) is not None:
            raise ValueError(
                "model has diffusers' own parallelism, which can't use Ringlet's backends. "
                "Import ContextParallelConfig from ringlet.diffusers instead."
            )
    for model in models:
        for layer in attention_layers(model).values():
            internals.set_backend(layer.processor, member)
        if parallelism := parallelism_of(model):
            parallelism.member = member
            parallelism.own_backends = {}


def _denoisers(target: Any) -> list[Any]:
    models = [target]
    if isinstance(target, DiffusionPipeline):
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
