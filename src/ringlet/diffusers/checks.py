"""Refusing a plan that doesn't fit, or a model in which something would see only one shard."""

from typing import Any

from torch import nn

from ..common.errors import UnsupportedError
from . import internals
from .image_prompts import is_ip_adapter, projections, replaced_by
from .plans.model_plan import INFERRED, ModelPlan, exists, modules_at, queries_and_keys

_MIXING_LAYERS = ("Conv", "Pool", "GroupNorm", "BatchNorm", "InstanceNorm", "RNN", "Multihead")


def check_plan(model: nn.Module, plan: ModelPlan) -> None:
    tables = [*plan.split.values(), *plan.gather.values(), plan.padding, plan.refuse]
    missing = [text for table in tables for text in table if not exists(model, text)]
    missing += [path for path in (*plan.attention, *plan.whole) if not modules_at(model, path)]
    if missing:
        raise ValueError(
            f"plan names {', '.join(map(repr, missing))}, which {type(model).__name__} lacks. "
            "Write 'module:argument' or 'module:return', with paths from `named_modules`."
        )
    if inner := [text for text in (*plan.padding, *plan.refuse) if ":" in text]:
        raise ValueError(f"plan has {inner} in padding or refuse. Name the model's own arguments.")
    if both := set(plan.may_be_padded) & set(plan.gather):
        raise ValueError(f"plan gathers {sorted(both)}, so leave that out of may_be_padded.")
    if not any(plan.gather.values()):
        raise ValueError("plan gathers nothing, so the output would be a shard. Fill in `gather`.")
    unsplit = set(plan.gather)
    for text in plan.attention.values():
        queries, keys = queries_and_keys(text)
        unsplit |= {*queries, *(keys if set(keys) & set(plan.split) else ())}
    if unsplit := unsplit - {*plan.split, INFERRED}:
        raise ValueError(
            f"plan uses the streams {sorted(unsplit)}, but splits only {list(plan.split)}. Add "
            "them to `split`. Only the keys of cross-attention may stay whole."
        )


def check_blocks(model: nn.Module, plan: ModelPlan, blocks: dict[str, nn.Module]) -> None:
    """`blocks` are the modules that run on shards, by path."""
    covered = [f"{path}." for pattern in plan.attention for path in modules_at(model, pattern)]
    covered += [f"{path}." for path in projections(model)]
    for path, module in model.named_modules():
        kind, inside = type(module).__name__, f"{path}."
        in_a_block = inside.startswith(tuple(f"{block}." for block in blocks))
        if in_a_block and _mixes_tokens(module):
            raise UnsupportedError(
                f"{path} is a {kind}, which would mix only one rank's tokens. "
                "Run this model on one device."
            )
        attends = hasattr(module, "processor") or kind.endswith("Attention")
        if attends and not any(inside.startswith(x) or x.startswith(inside) for x in covered):
            raise UnsupportedError(
                f"{path} is a {kind} that the plan doesn't mention, so it might see only one "
                "rank's tokens. Add it to the plan's `attention`, with None if it sees no shards."
            )


def _mixes_tokens(module: nn.Module) -> bool:
    pointwise = getattr(module, "kernel_size", None) in ((1,), (1, 1), (1, 1, 1))
    return not pointwise and is_spatial(module)


def is_spatial(module: nn.Module) -> bool:
    """Whether it is one of torch's layers that work across positions, as a convolution does."""
    kinds = [x.__name__ for x in type(module).__mro__ if x.__module__.startswith("torch.nn.")]
    return any(word in kind for kind in kinds for word in _MIXING_LAYERS)


def check_processor(path: str, processor: Any, plan: ModelPlan, has_sharded_keys: bool) -> None:
    kind = type(processor).__name__
    if INFERRED in plan.gather and not internals.takes_config(processor):
        raise UnsupportedError(
            f"{path} has a {kind}, which doesn't tell diffusers' dispatcher that it holds shards. "
            "A plan in diffusers' format can't serve it. Write a ringlet.diffusers.ModelPlan."
        )
    if (
        has_sharded_keys
        and is_ip_adapter(_own_class(processor))
        and not replaced_by(_own_class(processor))
    ):
        raise UnsupportedError(
            f"{path} has a {kind}, which also attends to an image prompt. Ringlet shards only the "
            "classes that diffusers loads for FLUX and SD3. Use those, call the pipeline's "
            "`unload_ip_adapter`, or run this model on one device."
        )
    if plan.processors and not is_listed(processor, plan):
        names = [getattr(x, "__name__", str(x)) for x in plan.processors]
        raise UnsupportedError(
            f"{path} has a {kind}, which the plan doesn't list. Use {' or '.join(names)}. If it "
            "attends once and otherwise treats each token alone, pass plan=dataclasses.replace("
            "ringlet.diffusers.plan_for(model), processors=(...)) with it among them."
        )


def _own_class(processor: Any) -> type:
    service = getattr(processor, "_ringlet", None)
    return type(processor) if service is None else service.own_class


def is_listed(processor: Any, plan: ModelPlan) -> bool:
    kind = _own_class(processor)
    return any([x in plan.processors for x in (kind, kind.__name__, replaced_by(kind))])
