"""Parallelism and backends for a transformers model. Each call checks, then changes."""

import contextlib
from collections.abc import Iterator
from typing import Any

from ..attachments import check_adapters
from ..common.errors import UnsupportedError
from ..common.sparsity import Sparsity
from ..compiler import compile_model
from ..parallel.config import ParallelConfig, unwrap
from ..parallel.mesh import Mesh, mesh_for
from .attention import NAME
from .parallelism import Parallelism
from .sparsity import routings
from .stack import Traits, cannot_shard, check_structure, is_known, stack_of
from .stack_trial import try_stack


def enable_parallelism(model: Any, config: ParallelConfig, plan: Any = None) -> None:
    traits = check_model(model, config, plan)
    share(model, mesh_for(config), traits, config.shard_kv_cache)


def check_model(model: Any, config: ParallelConfig, plan: Any) -> Traits:
    inner = _inner(model)
    if plan is not None:
        raise UnsupportedError("plan is for diffusers models. Leave it out for transformers.")
    for name in ("cfg_degree", "parallel_vae", "shard_weights"):
        if (value := getattr(config, name)) != getattr(ParallelConfig, name):
            raise UnsupportedError(
                f"{name} is {value}, which is for diffusers' pipelines and models. Leave it out."
            )
    check_structure(inner)
    with unsharded(model) or contextlib.nullcontext():
        traits = Traits() if is_known(inner) else try_stack(inner)
    if config.shard_kv_cache and (reason := traits.why_no_sharded_cache):
        raise UnsupportedError(
            f"shard_kv_cache is True, but Ringlet can't shard the cache of a {type(inner).__name__}"
            f": {reason}. Leave it out."
        )
    context = unwrap(config)
    if context.ring_degree * context.ulysses_degree > 1:
        check_adapters(stack_of(inner))
    return traits


def share(model: Any, mesh: Mesh, traits: Traits, shards_cache: bool) -> Parallelism:
    inner = _inner(model)
    disable_parallelism(model)
    own_attention = inner.config._attn_implementation
    _switch(inner)
    if stack_of(inner).config._attn_implementation != NAME:  # A warning has said why.
        inner.set_attn_implementation(own_attention)
        raise cannot_shard(inner, "its language model computes another attention than Ringlet does")
    inner._ringlet_parallelism = Parallelism(model, inner, mesh, traits, shards_cache)
    inner._ringlet_parallelism.own_attention = own_attention
    return inner._ringlet_parallelism


def disable_parallelism(model: Any) -> None:
    inner = _inner(model)
    if parallelism := vars(inner).pop("_ringlet_parallelism", None):
        parallelism.remove()
        if not hasattr(inner, "_ringlet_backend"):
            inner.set_attn_implementation(parallelism.own_attention)


def set_attention_backend(
    model: Any, name: str, quantize: bool | str = False, sparsity: Sparsity | None = None
) -> None:
    inner = _inner(model)
    sparse = routings(inner, sparsity) if sparsity else {}
    _switch(inner)
    for module in inner.modules():
        module._ringlet_backend = name, quantize, sparse.get(module)
    inner._ringlet_sparsity = sparsity if sparsity and sparsity.share else None


def compile(model: Any, dynamic: bool | None = None) -> None:
    compile_model(model, dynamic)


def verifying(model: Any) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext()


def unsharded(model: Any) -> contextlib.AbstractContextManager[None] | None:
    parallelism = getattr(_inner(model), "_ringlet_parallelism", None)
    return parallelism and _suspended(parallelism)


@contextlib.contextmanager
def _suspended(parallelism: Parallelism) -> Iterator[None]:
    parallelism.suspended = True
    try:
        yield
    finally:
        parallelism.suspended = False


def _inner(model: Any) -> Any:
    return model.get_base_model() if hasattr(model, "get_base_model") else model  # PEFT


def _switch(model: Any) -> None:
    model.set_attn_implementation(NAME)
    if model.config._attn_implementation != NAME:  # transformers only logs that it couldn't.
        raise UnsupportedError(
            f"model is a {type(model).__name__}, which doesn't use transformers' attention "
            "interface, so Ringlet can't reach it. Leave this model on its own attention."
        )


def is_quantized(model: Any) -> bool:
    return bool(getattr(_inner(model), "_ringlet_backend", ("auto", False))[1])
