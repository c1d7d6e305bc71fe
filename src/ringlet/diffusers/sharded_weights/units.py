"""The parts of a model whose weights are gathered together, and FSDP's hold on each.

Note [Holders]
`fully_shard` changes a module's class and gives it hooks that gather whenever it is called. Here it
gets holders instead: modules outside the model, each with one unit's parameters of one dtype. When
FSDP swaps a holder's shards for whole weights, the holder puts them into the model. So the model
keeps its classes, Ringlet decides the order of the gathers, and the holders can be built anew after
the shards have been moved, cast or copied.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

from ...parallel.same_weights import mark_as_gathered
from .shards import Place, by_parameter, is_shard, outside_autograd, places_in, put

ROOT = ""  # the unit of all that is in no block, and the path of the model
_LARGE, _MOSTLY = 0.1, 0.75  # shares of the model's weights, and of a block's


class Holder(nn.Module):
    """See Note [Holders]."""

    def __init__(self, shards: dict[Any, list[Place]], device_mesh: Any) -> None:
        super().__init__()
        self._places: dict[str, list[Place]] = {}
        # FSDP adopts the shards that replace parameters on the meta device, with no copy.
        for index, x in enumerate(shards):
            empty = torch.empty(x.shape, dtype=x.dtype, device="meta")
            self._parameters[str(index)] = nn.Parameter(empty, x.requires_grad)
        fully_shard(self, mesh=device_mesh, reshard_after_forward=True)
        self._parameters.update({str(index): x for index, x in enumerate(shards)})
        self._places = {str(index): places for index, places in enumerate(shards.values())}

    def __setattr__(self, name: str, value: Any) -> None:
        if places := vars(self).get("_places", {}).get(name):
            if not is_shard(value):
                mark_as_gathered(value)
            put(value, [(self, name), *places])
        else:
            super().__setattr__(name, value)


class Unit:
    """Its doors are the modules whose call needs its weights. They have hooks while it is sharded.

    The hooks come off while it is gathered, so a compiled block never sees those of its layers.
    """

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.places: list[Place] = []
        self.doors: dict[nn.Module, str] = {}  # with their paths
        self.holders: list[Any] = []
        self.is_gathered = False
        self._pending: list[Any] = []
        self._hooks: list[tuple[nn.Module, Any, Any, Any, Any]] = []

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"holders": []}

    def hold(self, device_mesh: Any) -> None:
        """FSDP wants one dtype among the parameters that it gathers together."""
        by_dtype: dict[torch.dtype, dict[Any, list[Place]]] = {}
        for x, places in by_parameter(self.places).items():
            if is_shard(x):
                by_dtype.setdefault(x.dtype, {})[x] = places
        self.holders = [Holder(shards, device_mesh) for shards in by_dtype.values()]

    def start(self) -> None:
        """The gather runs beside later work, and waits only for earlier work."""
        if not self._pending:
            with outside_autograd():
                self._pending = [holder.unshard(async_op=True) for holder in self.holders]

    def wait(self) -> None:
        with outside_autograd():
            for handle in self._pending:
                handle.wait()
        self._pending, self.is_gathered = [], True

    def release(self) -> None:
        if not self.is_gathered:
            return
        for holder in self.holders:
            holder.reshard()
        self.is_gathered = False
        torch.clear_autocast_cache()  # It would keep a cast copy of every whole weight.
        self.hook_all()

    def enter_autograd(self, args: Any, kwargs: Any) -> tuple[Any, Any]:
        """With `leave_autograd`, this has FSDP gather again in backward and reduce gradients."""
        for holder in self.holders:
            args, kwargs = holder._get_fsdp_state()._pre_forward(holder, args, kwargs)
        return args, kwargs

    def leave_autograd(self, output: Any) -> Any:
        for holder in reversed(self.holders):
            output = holder._get_fsdp_state()._post_forward(holder, None, output)
        return output

    def add_hooks(self, door: nn.Module, before: Any, after: Any) -> None:
        first = door.register_forward_pre_hook(before, prepend=True, with_kwargs=True)
        last = door.register_forward_hook(after, always_call=True)
        self._hooks.append((door, first, before, last, after))

    def hook_all(self) -> None:
        """The keys stay the same, so that nothing that watches torch's tables sees a change."""
        for door, first, before, last, after in self._hooks:
            if first.id not in door._forward_pre_hooks:
                door._forward_pre_hooks[first.id], door._forward_hooks[last.id] = before, after
                door._forward_pre_hooks.move_to_end(first.id, False)  # type: ignore[attr-defined]

    def hook_only(self, entered: nn.Module | None) -> None:
        for door, first, _, last, _ in self._hooks:
            if door is entered:  # Last, because it may wait for peers that others tell of errors.
                door._forward_hooks.move_to_end(last.id)  # type: ignore[attr-defined]
            elif door is not self.module and first.id in door._forward_pre_hooks:
                del door._forward_pre_hooks[first.id], door._forward_hooks[last.id]

    def remove_hooks(self) -> None:
        for _, first, _, last, _ in self._hooks:
            first.remove()
            last.remove()


def units_of(model: nn.Module) -> dict[str, Unit]:
    """By path. A weight that several units would need belongs to the root."""
    paths = {module: path for path, module in model.named_modules()}
    homes: dict[nn.Module, set[str]] = {}
    units = {ROOT: Unit(model)} | {paths[x]: Unit(x) for x in _blocks(model, _size(model))}
    for name, unit in list(units.items())[1:]:
        for module in unit.module.modules():
            homes.setdefault(module, set()).add(name)
    for module in _vocabulary(model):
        tied = [x for x in _vocabulary(model) if x.weight is module.weight]
        units.setdefault(paths[tied[0]], Unit(tied[0]))
        homes[module] = {paths[tied[0]]}

    adapters = set(_adapters(model))
    for x, places in by_parameter(places_in(model)).items():
        is_adapter = any(module in adapters for module, _ in places)
        if x.dim() and x.numel() and x.is_floating_point() and not is_adapter:
            names = {name for module, _ in places for name in homes.get(module, [ROOT])}
            units[names.pop() if len(names) == 1 else ROOT].places += places
    units = {name: unit for name, unit in units.items() if unit.places or name == ROOT}

    # A pipeline may call any part of the model, such as a language model without its head.
    outer = [x for x in paths if x not in homes and _size(x)]
    doors = {x: ROOT for x in (*outer, *(module for module, _ in units[ROOT].places))}
    for name, unit in list(units.items())[1:]:  # A call of these gathers the root as well.
        doors |= {x: name for x in (unit.module, *(module for module, _ in unit.places))}
    for door, name in doors.items():
        units[name].doors[door] = paths[door]
    return units


def _blocks(module: nn.Module, total: int) -> Iterator[nn.Module]:
    for child in module.children():
        inner = list(_blocks(child, total))
        is_block = isinstance(module, nn.ModuleList) and next(child.children(), None) is not None
        if not is_block or type(child).forward is nn.Module.forward:
            yield from inner
        elif _LARGE * total < _MOSTLY * _size(child) < sum(map(_size, inner)):
            yield from inner  # One of a UNet's few stages can have half of its weights.
        else:
            yield child


def _vocabulary(model: Any) -> list[Any]:
    """A text encoder's embedding and head are as large as several blocks."""
    found = []
    for getter in ("get_input_embeddings", "get_output_embeddings"):
        with contextlib.suppress(AttributeError, NotImplementedError):
            found.append(getattr(model, getter)())
    kinds = nn.Embedding, nn.Linear
    layers = [x for x in model.modules() if isinstance(x, kinds)]
    weights = {x.weight for x in found if isinstance(x, kinds)}
    return [x for x in layers if x.weight in weights]


def _adapters(model: nn.Module) -> Iterator[nn.Module]:
    """PEFT's are small, and it reads, swaps and deletes them between calls."""
    for layer in model.modules():
        for name in getattr(type(layer), "adapter_layer_names", ()):
            if isinstance(adapters := getattr(layer, name, None), nn.Module):
                yield from adapters.modules()


def _size(module: nn.Module) -> int:
    return sum(x.numel() for x in module.parameters())
