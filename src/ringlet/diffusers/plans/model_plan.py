"""The form of a model's plan, and what its addresses point at."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import nn

RESULT = "return"  # in an address, in place of an argument's name
INFERRED = "?"  # for diffusers' own plans, which don't say what a tensor's tokens are
REST = "..."  # among joined streams, tokens that are left as they are


@dataclass(frozen=True, kw_only=True)
class ModelPlan:
    """Where a model's sequences, or streams, are split and gathered, and which attend to which.

    An address is "module:argument" or "module:return", and ".0" after it picks from a tuple. The
    model's own arguments need no module. In a module's path, "*" is every child and "-1" the last.

    Attributes:
        split: For each stream, addresses and their token dimensions. `(dim, ndim)` applies only to
            tensors of `ndim` dimensions. "first" and "last" mark an int that counts tokens from
            that end. A stream's first address is its tokens; elsewhere, size 1 is a broadcast.
            A key such as "text + image" or "image + ..." is for tensors that join streams.
        gather: The same, for where a stream becomes whole again.
        attention: Each attention layer's streams, in the order in which it joins them:
            "text + image", or "queries <- keys". None is a layer that sees no shards.
        padding: The model's arguments that are [batch, keys] masks, and their streams.
            `(streams, dtype)` applies only to masks of that dtype.
        processors: The attention processors to allow, by name. By default, any. One that Ringlet
            doesn't know is tried on its first call, unless the class itself is listed.
        may_be_empty: The streams of which a rank may hold no token.
        may_be_padded: The streams that are instead given hidden tokens, until each rank has one.
        may_be_absent: The streams that a call may lack, such as a reference image.
        may_change_length: The streams whose length is read anew each time that their first
            address is reached, because their blocks run on several sequences.
        refuse: The model's arguments that must be None.
        whole: Modules outside the blocks that see no shards, such as an embedder of the text.
        borrowed: Modules that belong to another model, whose plan serves them.
        sparse: The streams whose self- and joint attention `sparsity` may approximate. Those that
            a layer joins to them count as text.
        timestep: The model's argument that tells `sparsity` the first steps. One that rises is
            subtracted from its end, as in "1 - t".
    """

    split: Mapping[str, Mapping[str, int | tuple[int, int] | str]]
    gather: Mapping[str, Mapping[str, int]]
    attention: Mapping[str, str | None]
    padding: Mapping[str, str | tuple[str, torch.dtype]] = field(default_factory=dict)
    processors: tuple[str | type, ...] = ()
    may_be_empty: tuple[str, ...] = ()
    may_be_padded: tuple[str, ...] = ()
    refuse: tuple[str, ...] = ()
    whole: tuple[str, ...] = ()
    may_be_absent: tuple[str, ...] = ()
    may_change_length: tuple[str, ...] = ()
    borrowed: tuple[str, ...] = ()
    sparse: tuple[str, ...] = ()
    timestep: str = "timestep"


class Address(NamedTuple):
    module: str
    name: str
    item: int | None

    @classmethod
    def parse(cls, text: str) -> "Address":
        module, _, target = text.rpartition(":")
        name, _, item = target.partition(".")
        return cls(module, name, int(item) if item else None)


def streams_in(text: str) -> tuple[str, ...]:
    return tuple(name.strip() for name in text.split("+"))


def queries_and_keys(text: str | None) -> tuple[tuple[str, ...], tuple[str, ...]]:
    if text is None:
        return (), ()
    queries, _, keys = text.partition("<-")
    return streams_in(queries), streams_in(keys or queries)


def modules_at(model: nn.Module, pattern: str) -> dict[str, nn.Module]:
    found = {"": model}
    for part in filter(None, pattern.split(".")):
        parents, found = found, {}
        for path, parent in parents.items():
            children = list(parent.named_children())
            for name, child in children[-1:] if part == "-1" else children:
                if part in (name, "*", "-1"):
                    found[f"{path}.{name}".lstrip(".")] = child
    return found


def parameters_of(module: nn.Module) -> list[str]:
    return list(inspect.signature(type(module).forward).parameters)[1:]


def exists(model: nn.Module, text: str) -> bool:
    address = Address.parse(text)
    modules = modules_at(model, address.module).values()
    return any(address.name in (RESULT, *parameters_of(module)) for module in modules)


def fitted(plan: ModelPlan, model: nn.Module) -> ModelPlan:
    """The plan without the parts that this variant, in this version of diffusers, lacks."""

    def present(table: Mapping[str, Any]) -> dict[str, Any]:
        return {text: value for text, value in table.items() if exists(model, text)}

    return replace(
        plan,
        split={stream: present(table) for stream, table in plan.split.items()},
        gather={stream: present(table) for stream, table in plan.gather.items()},
        attention={path: x for path, x in plan.attention.items() if modules_at(model, path)},
        padding=present(plan.padding),
        refuse=tuple(name for name in plan.refuse if exists(model, name)),
        whole=tuple(path for path in plan.whole if modules_at(model, path)),
    )
