"""diffusers' step caches on shards: every rank takes the decisions that one process would.

Note [One decision]
A rank that skips blocks which its peers compute leaves them waiting in a collective. So whatever
a cache measures is gathered, and every rank does the same arithmetic on the same gathered numbers.
An all-reduce wouldn't do, as it needn't round alike on all ranks. That holds too where ranks have
whole sequences, because their GPUs may round those differently.
"""

from typing import Any

from torch import nn

from .. import internals


def halves_the_batch(model: nn.Module) -> bool:
    """Whether it has FasterCache, which cuts the masks among its arguments in two."""
    return internals.FASTER_CACHE in internals.hooks_on(model)


def step_tables(model: nn.Module) -> list[dict[Any, Any]]:
    """The lengths and padding masks that attention reads, for a graph of one block to take in."""
    hooks = getattr(model, "_ringlet_hooks", None)
    return [hooks.streams.step.lengths, hooks.streams.step.padding] if hooks else []


def reset_caches(model: nn.Module) -> None:
    """What a cache has kept fits only the shards that it was made on."""
    for module in model.modules():
        for hook in internals.hooks_on(module).values():
            if internals.is_cache(hook):
                hook.reset_state(module)
