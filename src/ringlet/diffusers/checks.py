"""Refusing a plan that doesn't fit, or a model in which something would see only one shard."""

from typing import Any

from torch import nn

from ..common.errors import UnsupportedError
from . import internals
from .plans.model_plan import INFERRED, ModelPlan, exists, modules_at, queries_and_keys

# diffusers' hooks that treat each token on its own. The others, such as the first-block cache,
# decide from the tokens at hand, so that ranks would decide differently.
_HARMLESS_HOOKS = ("offload", "prefetch", "tracker", "cast", "taylorseer", "pyramid")
_MIXING_LAYERS = ("Conv", "Pool", "GroupNorm", "BatchNorm", "InstanceNorm", "RNN", "Multihead")


def check_plan(model: nn.Module, plan: ModelPlan) -> None:
    tables = [*plan.split.values(), *plan.gather.values(), plan.padding, plan.refuse]
    missing = [text for table in tables for text in table if not exists(model, text)]
    missing += [path for path in plan.attention if not modules_at(model, path)]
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
    for path, module in model.named_modules():
        check_hooks(module)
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
    kinds = [x.__name__ for x in type(module).__mro__ if x.__module__.startswith("torch.nn.")]
    pointwise = getattr(module, "kernel_size", None) in ((1,), (1, 1), (1, 1, 1))
    return not pointwise and any(word in kind for kind in kinds for word in _MIXING_LAYERS)


def check_processor(path: str, processor: Any, plan: ModelPlan) -> None:
    kind = type(processor).__name__
    if INFERRED in plan.gather and not internals.takes_config(processor):
        raise UnsupportedError(
            f"{path} has a {kind}, which doesn't tell diffusers' dispatcher that it holds shards. "
            "A plan in diffusers' format can't serve it. Write a ringlet.diffusers.ModelPlan."
        )
    if plan.processors and kind not in plan.processors:
        raise UnsupportedError(
            f"{path} has a {kind}, which Ringlet can't shard. Use {' or '.join(plan.processors)}, "
            "or pass a plan that lists it in `processors`."
        )


def check_hooks(module: nn.Module) -> None:
    for hook in internals.hook_names(module):
        if not any(word in hook for word in _HARMLESS_HOOKS):
            raise UnsupportedError(
                f"The model has diffusers' hook {hook!r}, which would see only one rank's tokens. "
                "Remove it (for a cache, call `disable_cache`), or run this model on one device."
            )
