"""Keeping what users attach to a parallel model right on shards, whenever they attach it."""

import weakref
from typing import Any

from torch import nn

from ..attachments import Attachments, check_adapters
from . import internals
from .checks import is_spatial
from .hook_guard import ModelHookGuard
from .image_prompts import prompt_modules
from .known_hooks import is_known_hook
from .plans.model_plan import RESULT, Address, ModelPlan, modules_at, queries_and_keys
from .streams import Streams

# Those parts of a cross-attention layer that see only its keys and values.
_OF_KEYS = (
    "to_k",
    "to_v",
    "to_kv",
    "norm_k",
    "norm_cross",
    "add_k_proj",
    "add_v_proj",
    "to_added_kv",
    "norm_added_k",
)
_Place = tuple[nn.Module, str]  # a module's parent, and its name there
_installed: "weakref.WeakSet[Attached]" = weakref.WeakSet()


class Attached:
    """Users' `ModelHook`s are guarded here. `Attachments` has adapters, dropout and torch hooks."""

    def __init__(self, model: nn.Module, plan: ModelPlan, streams: Streams) -> None:
        self._model, self._streams = model, streams
        self._attachments: Attachments | None = None
        self._split_after = _places(model, _whose_result_is_split(plan))
        self._whole = _places(model, _whole_modules(model, plan)) + self._split_after
        self._attention = [x for x in model.modules() if hasattr(x, "processor")]
        self._unknown: list[tuple[nn.Module, Any, ModelHookGuard]] = []

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if self._attachments is not None:
            _installed.add(self)

    def check_adapters(self) -> None:
        """Raise what `install` would on several ranks, while nothing has changed."""
        whole, on_shards = self._whole_now(), nn.Module()
        on_shards._modules = {k: x for k, x in self._model._modules.items() if x not in whole}
        check_adapters(on_shards)

    def install(self) -> None:
        mesh, layout = self._streams.mesh, self._streams.layout
        layout.rank, layout.ranks = mesh.rank, mesh.size
        self._attachments = Attachments(self._model, mesh)
        self._attachments.layout = layout
        self.refresh()
        _installed.add(self)
        for module in self._model.modules():
            for hook in internals.hooks_on(module).values():
                self.notice(module, hook)

    def remove(self) -> None:
        _installed.discard(self)
        if self._attachments is not None:
            self._attachments.remove()
        for _, _, guard in self._unknown:
            guard.remove()
        self._attachments, self._unknown = None, []

    def refresh(self) -> None:
        """At the top of each forward."""
        if self._attachments is not None:
            whole, outputs = self._whole_now(), _found(self._split_after)
            self._attachments.refresh(self._model.children(), whole, outputs)

    def notice(self, module: nn.Module, hook: Any) -> None:
        if self._streams.mesh.size == 1 or is_known_hook(hook) or not self._is_on_shards(module):
            return
        path = next(path for path, x in self._model.named_modules() if x is module)
        subject = f"The hook {type(hook).__name__} on {path or 'the model'}"
        guard = ModelHookGuard(self._streams, module, subject, hook)
        self._unknown = [*_still_there(self._unknown), (module, hook, guard)]

    def _whole_now(self) -> list[Any]:
        """An IP-Adapter may be loaded at any time."""
        return _found(self._whole) + prompt_modules(self._model, self._attention)

    def _is_on_shards(self, module: nn.Module) -> bool:
        whole = (x for root in self._whole_now() for x in root.modules())
        return module in self._model.modules() and module not in whole


def _still_there(entries: list[Any]) -> list[Any]:
    """Each begins with a module and its hook. Guiders add and remove hooks in every step."""
    return [x for x in entries if any(y is x[1] for y in internals.hooks_on(x[0]).values())]


def _whole_modules(model: nn.Module, plan: ModelPlan) -> list[str]:
    # A plan must keep shards from a patch embedder's convolution, whether it lists it or not.
    patterns = [*plan.whole, *(path for path, x in model.named_modules() if is_spatial(x))]
    for pattern, text in plan.attention.items():
        keys = queries_and_keys(text)[1]
        if not keys:
            patterns.append(pattern)
        elif "<-" in str(text) and keys[0] not in plan.split:
            patterns += [f"{pattern}.{name}" for name in _OF_KEYS]
    return patterns


def _whose_result_is_split(plan: ModelPlan) -> list[str]:
    addresses = [Address.parse(text) for table in plan.split.values() for text in table]
    return [address.module for address in addresses if address.name == RESULT]


def _places(model: nn.Module, patterns: list[str]) -> list[_Place]:
    paths = {path: None for pattern in patterns for path in modules_at(model, pattern) if path}
    parts = [path.rpartition(".") for path in paths]
    return [(model.get_submodule(parent), name) for parent, _, name in parts]


def _found(places: list[_Place]) -> list[Any]:
    """Modules are looked up anew, because an adapter wraps a layer in a new one."""
    return [parent._modules[name] for parent, name in places if name in parent._modules]


def _notice_everywhere(module: nn.Module, hook: Any) -> None:
    for attached in list(_installed):
        attached.notice(module, hook)


internals.after_each_new_hook(_notice_everywhere)
