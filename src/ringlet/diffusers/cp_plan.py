"""Plans in diffusers' own format, which name tensors but not streams."""

from itertools import combinations
from typing import Any

import torch
from torch import Tensor, nn

from ..parallel.mesh import Mesh
from ..parallel.placement import count, runs_by_rank
from .plans import author_of_forward
from .plans.model_plan import INFERRED, RESULT, ModelPlan


def own_cp_plan(model: nn.Module) -> dict[str, Any] | None:
    """The model's `_cp_plan`, unless it was written for another class's forward."""
    kinds = type(model).__mro__
    owners = [model, *kinds[: kinds.index(author_of_forward(model)) + 1]]
    return next((vars(owner)["_cp_plan"] for owner in owners if "_cp_plan" in vars(owner)), None)


def from_cp_plan(model: nn.Module, cp_plan: dict[str, Any]) -> ModelPlan:
    """Each tensor that it splits becomes a stream of its own."""
    split: dict[str, Any] = {}
    gather: dict[str, int] = {}
    try:
        for module, entry in cp_plan.items():
            if not isinstance(entry, dict):
                gather |= {f"{module}:{RESULT}{item}": x.gather_dim for item, x in _items(entry)}
                continue
            for name, rules in entry.items():
                for item, rule in _items(rules):
                    target = f"{RESULT}.{name}" if rule.split_output else f"{name}{item}"
                    dim, ndim = rule.split_dim, rule.expected_dims
                    text = f"{module}:{target}"
                    split[text] = {text: dim if ndim is None else (dim, ndim)}
    except AttributeError as error:
        raise TypeError(
            f"plan is {cp_plan!r}. Pass a ringlet.diffusers.ModelPlan, or a dict of diffusers' "
            "ContextParallelInput and ContextParallelOutput."
        ) from error
    layers = [path for path, layer in model.named_modules() if hasattr(layer, "processor")]
    attention = dict.fromkeys(layers, INFERRED)
    return ModelPlan(split=split, gather={INFERRED: gather}, attention=attention)


def _items(rules: Any) -> list[tuple[str, Any]]:
    if not isinstance(rules, (list, tuple)):
        return [("", rules)]
    return [(f".{item}", rule) for item, rule in enumerate(rules) if rule is not None]


def infer_lengths(mesh: Mesh, split: list[int], shard: Tensor, dim: int) -> tuple[int, ...]:
    """Lengths that give every rank a shard of the size that it has.

    Their order is unknown, and attention without positions doesn't depend on it. Keys that every
    rank holds whole are taken for shards too, which repeats each key and changes no average.
    """
    if all(length % mesh.size == 0 for length in split):
        return (shard.shape[dim] * mesh.size,)
    return _ask_ranks(mesh, split, shard.shape[dim], shard.device)


@torch.compiler.disable
def _ask_ranks(mesh: Mesh, split: list[int], size: int, device: torch.device) -> tuple[int, ...]:
    sizes = mesh.gather_all(torch.tensor([size], device=device)).flatten().tolist()
    options = [(sum(sizes),), *combinations(split, 2), *combinations(split, 3)]
    for lengths in options:
        if list(map(count, runs_by_rank(lengths, "contiguous", mesh.size))) == sizes:
            return lengths
    raise ValueError(
        f"The ranks hold {sizes} tokens, which aren't shards of the lengths {split} that the plan "
        "has split. Write a ringlet.diffusers.ModelPlan, which names its streams."
    )
