"""Parallelism and backends for a diffusers model or pipeline. Each call checks, then changes."""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

from torch import nn

from ..common.errors import UnsupportedError
from ..common.sparsity import Sparsity
from ..compiler import compile_model
from ..parallel.config import ParallelConfig
from ..parallel.mesh import SINGLE_DEVICE, flat_mesh_for, mesh_for
from . import guidance, internals, sharded_weights, vae
from .caches import reset_caches, step_tables
from .components import controlnets, denoisers, is_vae, text_encoders, vaes
from .cp_plan import from_cp_plan, own_cp_plan
from .dispatch import QUANTIZED, member_for
from .fallback import fallback_plan
from .flux.modulation import shared_modulation
from .host_work import convert_output_on_device, replay_text_encoder
from .model_hooks import ModelHooks, hooks_of
from .plans import built_in_plan
from .plans.model_plan import ModelPlan
from .sparsity import SparseAttention, pinned, sparse_of
from .sparsity.steps import StepCounter

_log = logging.getLogger("ringlet")
_REWRITES = f"{__package__}.flux.rewrites"
_NO_PLAN = ModelPlan(split={}, gather={}, attention={})


def enable_parallelism(target: Any, config: ParallelConfig, plan: Any = None) -> None:
    if config.shard_kv_cache:
        raise UnsupportedError(
            "shard_kv_cache is True, which is for transformers' language models. Leave it out."
        )
    if is_vae(target) and plan is None:
        return vae.share(target, flat_mesh_for(config))
    models = denoisers(target)
    all_hooks = [_parallel_hooks(model, plan) for model in models]
    all_hooks += filter(None, map(_hooks_for_controlnet, controlnets(target)))
    for hooks in all_hooks:
        hooks.sparse = _sparse_under(hooks)
    stored = [*models, *text_encoders(target)]
    if config.shard_weights:
        for model in stored:
            sharded_weights.check(model)
    mesh = mesh_for(config)
    for hooks in all_hooks:
        if hooks.attached and mesh.size > 1:
            hooks.attached.check_adapters()
    everyone = flat_mesh_for(config) if config.shard_weights or config.parallel_vae else mesh
    if config.shard_weights:
        sharded_weights.compare(stored, everyone)

    for hooks in all_hooks:
        guidance.remove(hooks.model)
        if previous := hooks_of(hooks.model):
            hooks.member = previous.member
            previous.remove()
    for model in stored:
        sharded_weights.shard(model, everyone if config.shard_weights else SINGLE_DEVICE)
    for hooks in all_hooks:
        hooks.install(mesh, hooks.member, hooks.sparse)
    if config.cfg_degree > 1:
        guidance.install(models, config)
    for model in vaes(target):
        vae.share(model, everyone if config.parallel_vae else SINGLE_DEVICE)
    if config.parallel_vae and not vaes(target):
        _log.warning(
            f"parallel_vae is True, but a {type(target).__name__} has no VAE. Pass the whole "
            "pipeline, or also call ringlet.enable_parallelism(pipe.vae, config)."
        )


def _parallel_hooks(model: nn.Module, plan: Any) -> ModelHooks:
    if internals.config_of(model) is not None:
        raise ValueError("model already has diffusers' own parallelism. Load it again without.")
    plan = built_in_plan(model) if plan is None else plan
    if plan is None and (its_own := own_cp_plan(model)):
        with contextlib.suppress(UnsupportedError, ValueError):  # The fallback serves any model.
            return ModelHooks(model, from_cp_plan(model, its_own), parallel=True)
    plan = fallback_plan(model) if plan is None else plan
    if not isinstance(plan, ModelPlan):
        plan = from_cp_plan(model, plan)
    return ModelHooks(model, plan, parallel=True)


def _sparse_under(hooks: ModelHooks) -> SparseAttention | None:
    """The sparsity that the model has now, for these new hooks."""
    now = sparse_of(hooks.model)
    return now and SparseAttention(hooks.model, hooks.plan, now.options, now.counter)


def _hooks_for_controlnet(model: nn.Module) -> ModelHooks | None:
    """A pipeline is right with its ControlNet whole, so that is no reason to refuse it."""
    try:
        hooks = _parallel_hooks(model, None)
        if hooks.attached:
            hooks.attached.check_adapters()
    except (UnsupportedError, ValueError) as error:
        _log.warning(f"{type(model).__name__} runs whole. {error}")
        return None
    return hooks


def disable_parallelism(target: Any) -> None:
    for model in (*denoisers(target), *controlnets(target)):
        guidance.remove(model)
        hooks = hooks_of(model)
        if hooks and hooks.parallel:
            hooks.remove()
            reset_caches(model)  # Their state is made of shards.
            if hooks.member:
                _put_on_one_device(hooks)
    for model in (*denoisers(target), *text_encoders(target)):
        sharded_weights.unshard(model)
    for model in vaes(target):
        vae.unshare(model)


def set_attention_backend(
    target: Any, name: str, quantize: bool | str = False, sparsity: Sparsity | None = None
) -> None:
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
    sparse = {}
    if sparsity and sparsity.share:
        counter = StepCounter(sparsity.exact_steps)
        sparse = {x: SparseAttention(x.model, x.plan, sparsity, counter) for x in all_hooks}
    for hooks in all_hooks:
        if previous := hooks_of(hooks.model):
            previous.remove()
        hooks.install(hooks.streams.mesh, member, sparse.get(hooks))


def compile(target: Any, dynamic: bool | None = None) -> None:
    for model in () if vae.is_shared(target) else denoisers(target):
        compile_model(
            model,
            dynamic,
            around=shared_modulation,
            rewrites=_REWRITES,
            tables=step_tables,
            variant=_kind_of_step,
        )
    for model in vaes(target):
        vae.replay(model)
    for model in text_encoders(target):
        replay_text_encoder(model)
    convert_output_on_device(target)


def _kind_of_step(model: nn.Module) -> Any:
    sparse = sparse_of(model)
    return sparse and tuple(sparse.settings().values())


def verifying(model: nn.Module) -> contextlib.AbstractContextManager[None]:
    """An exact step would say nothing of a model's sparsity."""
    return pinned(model, is_sparse=True)


def unsharded(model: nn.Module) -> contextlib.AbstractContextManager[None] | None:
    if vae.is_shared(model):
        return vae.unshared(model)
    hooks = hooks_of(model)
    return _without_parallelism(hooks) if hooks and hooks.parallel else None


@contextlib.contextmanager
def _without_parallelism(hooks: ModelHooks) -> Iterator[None]:
    reset_caches(hooks.model)
    try:
        with guidance.removed(hooks.model), hooks.removed(), contextlib.ExitStack() as undo:
            if hooks.sparse:  # diffusers' own attention would differ by more than rounding.
                undo.callback(_put_on_one_device(hooks).remove)
            yield
    finally:
        reset_caches(hooks.model)


def is_quantized(model: nn.Module) -> bool:
    hooks = hooks_of(model)
    return hooks is not None and QUANTIZED in internals.name_of(hooks.member)


def _on_one_device(model: nn.Module) -> ModelHooks:
    return ModelHooks(model, built_in_plan(model) or _NO_PLAN, parallel=False)


def _put_on_one_device(removed: ModelHooks) -> ModelHooks:
    """With the backend of those hooks, and their sparsity, which needs their plan."""
    model, sparse = removed.model, removed.sparse
    hooks = ModelHooks(model, removed.plan, parallel=False) if sparse else _on_one_device(model)
    hooks.install(SINGLE_DEVICE, removed.member, sparse)
    return hooks
