"""diffusers' own hooks on a parallel model, with a plan or without, whenever they are added."""

import weakref
from typing import Any, NamedTuple

import torch
from torch import nn

from ..common.errors import UnsupportedError
from ..parallel.mesh import SINGLE_DEVICE
from . import internals
from .caches import reset_caches
from .hook_adapter import HookAdapter, Host
from .known_hooks import adapter_for, skips_layers
from .plans.model_plan import ModelPlan
from .streams import Streams

_installed: "weakref.WeakSet[AdaptedHooks]" = weakref.WeakSet()


class _Entry(NamedTuple):
    module: nn.Module
    adapter: HookAdapter
    refusal: str | None


class AdaptedHooks:
    """Building it checks the model, and changes nothing."""

    def __init__(self, model: nn.Module, plan: ModelPlan, streams: Streams) -> None:
        self._host, self._mesh = Host(model, plan, streams), SINGLE_DEVICE
        self._entries: list[_Entry] = []
        self._is_installed = False
        _raise_refusals(self._find())

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if self._is_installed:
            _installed.add(self)

    def install(self) -> None:
        """On all ranks, if the mesh is new."""
        if (mesh := self._host.streams.mesh) is not self._mesh:
            self._mesh = mesh
            reset_caches(self._host.model)
            if mesh.agreement:
                orders = mesh.agreement.share(internals.search_order())
                internals.set_search_order(orders[min(orders)])
        self._is_installed = True
        _installed.add(self)
        for entry in self._find():
            self._add(entry)

    def remove(self) -> None:
        _installed.discard(self)
        for entry in self._entries:
            entry.adapter.remove()
        self._entries, self._is_installed = [], False

    def begin(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """At the top of each forward, with its whole arguments."""
        if not self._entries:
            return
        if not torch.compiler.is_compiling():
            self._forget_removed()
        present = [entry for entry in self._entries if _is_present(entry)]
        _raise_refusals(present)
        for entry in present:
            entry.adapter.begin(args, kwargs)

    def settings(self) -> dict[str, Any]:
        """For the ranks to compare, after `begin`."""
        settings: dict[str, Any] = {}
        if not self._entries or torch.compiler.is_compiling():
            return settings
        adapters = [entry.adapter for entry in self._entries]
        if skips := sorted((x.path, x.hook.dropout) for x in adapters if skips_layers(x.hook)):
            settings["the layers that are skipped (set `fqn` in a LayerSkipConfig)"] = skips
        for adapter in adapters:
            settings |= adapter.settings()
        return settings

    def notice(self, module: nn.Module, hook: Any) -> None:
        self._forget_removed()
        if kind := adapter_for(hook):
            for path in (path for path, x in self._host.model.named_modules() if x is module):
                self._add(self._entry(module, kind(self._host, path, hook)))

    def _find(self) -> list[_Entry]:
        return [
            self._entry(module, kind(self._host, path, hook))
            for path, module in self._host.model.named_modules()
            for hook in internals.hooks_on(module).values()
            if (kind := adapter_for(hook))
        ]

    def _entry(self, module: nn.Module, adapter: HookAdapter) -> _Entry:
        return _Entry(module, adapter, adapter.why_not())

    def _add(self, entry: _Entry) -> None:
        if not entry.refusal and (self._mesh.size > 1 or entry.adapter.serves_one_rank):
            entry.adapter.install()
        self._entries.append(entry)

    def _forget_removed(self) -> None:
        """Guiders add and remove hooks in every step."""
        for entry in [entry for entry in self._entries if not _is_present(entry)]:
            entry.adapter.remove()
            self._entries.remove(entry)


def _is_present(entry: _Entry) -> bool:
    return any([x is entry.adapter.hook for x in internals.hooks_on(entry.module).values()])


def _raise_refusals(entries: list[_Entry]) -> None:
    for entry in entries:
        if entry.refusal:
            raise UnsupportedError(
                f"The model has diffusers' hook {type(entry.adapter.hook).__name__}, which "
                f"{entry.refusal}, or run this model on one device."
            )


def _notice_everywhere(module: nn.Module, hook: Any) -> None:
    for hooks in list(_installed):
        hooks.notice(module, hook)


internals.after_each_new_hook(_notice_everywhere)
