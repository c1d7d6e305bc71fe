"""The hooks that gather a sharded model's weights as its forward needs them."""

import contextlib
import functools
import gc
import weakref
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

from ...common.errors import UnsupportedError
from ...parallel.same_weights import is_gathered
from ..model_hooks import hooks_of
from .refusals import is_offloaded_whole, unfit_hook
from .schedule import Lap
from .shards import Group, is_shard, outside_autograd
from .units import ROOT, Unit, units_of

GATHERINGS: "weakref.WeakSet[Gathering]" = weakref.WeakSet()


class Gathering:
    """Building it shards the model. A forward is any outermost call of the model or of a part."""

    def __init__(self, model: nn.Module, group: Group) -> None:
        self.model, self.group = model, group
        self.units = units_of(model)
        self._modules = list(model.modules())
        self._orders: dict[str, list[str]] = {}  # the lap, by the path of the module that is called
        self._lap: Lap | None = None
        self._entry: nn.Module | None = None
        self._in_autograd: list[nn.Module] = []  # the doors whose calls FSDP has seen begin
        self._top: Any = None  # FSDP's root module, which has the holders
        self._marks: list[Any] = []  # of the shards that the holders have
        self._device = torch.device("cpu")
        self._averaged: dict[Any, Any] = {}  # whole parameters, and the handles of their hooks
        for name, unit in self.units.items():
            group.scatter(unit.places)
            for door in unit.doors:
                before, after = (functools.partial(x, name) for x in (self._before, self._after))
                unit.add_hooks(door, before, after)
        GATHERINGS.add(self)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_top": None, "_marks": [], "_averaged": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        GATHERINGS.add(self)

    def remove(self) -> None:
        GATHERINGS.discard(self)
        for unit in self.units.values():
            unit.remove_hooks()
        for handle in self._averaged.values():
            handle.remove()
        self._drop_holders()

    def stand_by(self) -> None:
        try:
            self._begin(self.model, ROOT)
        finally:
            if self._entry is not None:
                self._end()

    def notice_a_move(self) -> None:
        """FSDP would keep the shards' old memory until the next forward."""
        if self._lap is None and self._marks != _marks_of(self.shards()):
            self._drop_holders()

    @torch.compiler.disable
    def _before(self, name: str, door: nn.Module, args: Any, kwargs: Any) -> Any:
        unit = self.units[name]
        if self._lap is None and _is_in_backward():  # Checkpointing runs a block again.
            unit.hook_only(door)
            return self._enter_autograd(unit, door, args, kwargs)
        if self._entry is None or door is self._entry:
            self._begin(door, unit.doors[door])
            if torch.is_grad_enabled():
                self._average_whole_gradients()
                self._top._get_fsdp_state()._pre_forward(self._top, (None,), {})
                args, kwargs = self._enter_autograd(self.units[ROOT], self._top, args, kwargs)
        if name != ROOT:
            assert self._lap
            with self._on_device():
                self._lap.gather(name)
            unit.hook_only(door)
            if torch.is_grad_enabled() and self._in_autograd:
                return self._enter_autograd(unit, door, args, kwargs)
        return args, kwargs

    @torch.compiler.disable
    def _after(self, name: str, door: nn.Module, args: Any, output: Any) -> Any:
        if self._in_autograd and self._in_autograd[-1] is door:
            self._in_autograd.pop()
            output = self.units[name].leave_autograd(output)
            self.units[name].hook_all()
            if self._lap:
                self._lap.release()
        if door is not self._entry:
            return output
        if has_gradients := bool(self._in_autograd):
            self._in_autograd.clear()
            output = self.units[ROOT].leave_autograd(output)
            output = self._top._get_fsdp_state()._post_forward(self._top, None, output)
        if not self._end() and has_gradients and output is not None:
            raise UnsupportedError(
                f"Ranks called different blocks of {type(self.model).__name__} with gradients on, "
                "so with shard_weights its backward would mix up their weights. Call it inside "
                "torch.no_grad(), or skip the same blocks on every rank."
            )
        return output

    def _enter_autograd(self, unit: Unit, door: nn.Module, args: Any, kwargs: Any) -> Any:
        self._in_autograd.append(door)
        return unit.enter_autograd(args, kwargs)

    def _begin(self, door: nn.Module, path: str) -> None:
        if is_offloaded_whole(self.model) and self._lap is None:
            self.model._hf_hook.pre_forward(self.model)  # type: ignore[union-attr, operator]
        shards = self.shards()
        device = (shards[0] if shards else next(self.model.parameters())).device
        self._agree(path, shards, device)
        if self._top is None or self._marks != _marks_of(shards):
            self._build_holders(device)
        self._entry = door
        self._lap = Lap(self.units, self._orders.setdefault(path, []), self.group)
        self.units[ROOT].hook_only(door)
        with self._on_device():
            self._lap.gather(ROOT)

    def _end(self) -> bool:
        assert self._lap
        self._entry = None
        self.units[ROOT].hook_all()
        with self._on_device():
            called_alike = self._lap.finish()
        self._lap = None  # One that is left unfinished stops the next forward.
        return called_alike

    def _agree(self, path: str, shards: list[Any], device: torch.device) -> None:
        name = type(self.model).__name__
        reason = unfit_hook(self.model, self._modules)
        fields = {
            "the model whose sharded weights are needed": f"{name}.{path}".rstrip("."),
            "its dtypes": dict(Counter(x.dtype for x in shards)),
            "its device": device.type,
            "its offloading or casting": reason,
            "whether its last call was interrupted": self._lap is not None,
        }
        try:
            self.group.agree(fields)
            if reason:
                raise UnsupportedError(f"shard_weights is True, but {name} now has {reason}")
            if self._lap is not None:
                raise RuntimeError(
                    f"A call of {name} was interrupted between two gathers of its weights, so "
                    "the ranks may be out of step. Start the program again."
                )
            if not self.group.serves(device):
                wanted = self.group.device_for(device).type
                raise ValueError(
                    f"The shards of {name} are on {device}, where the process group can't gather "
                    f'them. Call pipe.to("{wanted}"), which moves only this rank\'s shards.'
                )
        except Exception:
            self._entry = None
            # Every rank raises, so the model hooks mustn't count their refusal as one more call.
            hooks, agreement = hooks_of(self.model), self.group.mesh.agreement
            if agreement and path == ROOT and hooks and hooks.streams.mesh.agreement is agreement:
                agreement.in_forward = True
            raise

    def shards(self) -> list[Any]:
        places = (place for unit in self.units.values() for place in unit.places)
        return [x for module, name in places if is_shard(x := module._parameters.get(name))]

    def _build_holders(self, device: torch.device) -> None:
        self._drop_holders()
        self._device, device_mesh = device, self.group.device_mesh(device)
        with self._on_device(), outside_autograd():
            self._top = nn.Module()
            for unit in self.units.values():
                unit.hold(device_mesh)
            self._top.holders = nn.ModuleList(x for y in self.units.values() for x in y.holders)
            fully_shard(self._top, mesh=device_mesh)._get_fsdp_state()._lazy_init()
        self._marks = _marks_of(self.shards())  # FSDP has padded the short shards.

    def _drop_holders(self) -> None:
        if self._top is not None:
            self._top, self._marks = None, []
            for unit in self.units.values():
                unit.holders = []
            gc.collect()  # FSDP's state has cycles.

    @contextlib.contextmanager
    def _on_device(self) -> Iterator[None]:
        """FSDP works on the current device."""
        select = getattr(torch.get_device_module(self._device), "device", None)
        with select(self._device) if select else contextlib.nullcontext():
            yield

    def _average_whole_gradients(self) -> None:
        """As FSDP does for the shards. Adapters and scalars are whole, and come and go."""
        whole = [x for x in self.model.parameters() if not is_shard(x) and not is_gathered(x)]
        self._averaged = {
            x: self._averaged.get(x) or x.register_hook(self.group.average)
            for x in whole
            if x.requires_grad or x in self._averaged
        }


def _marks_of(shards: list[Any]) -> list[Any]:
    return [(id(x), x._local_tensor.data_ptr(), x.dtype, x.requires_grad) for x in shards]


def _is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1
