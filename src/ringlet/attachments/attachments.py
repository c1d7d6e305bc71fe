"""Finding what is attached to the modules that run on shards, and noticing when that changes."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from ..common.errors import UnsupportedError
from ..common.named import Named
from ..parallel.mesh import Mesh
from . import known
from .dropout import is_dropout, shard_dropout, unshard_dropout
from .guards import GlobalGuard, HookGuard, ModuleGuard
from .layout import Layout
from .tracing import while_tracing
from .watch import TABLES, Watch, global_tables

_AFTER = "_forward_hooks"


class Attachments(Named):
    """Building it changes nothing in the model."""

    def __init__(self, model: nn.Module, mesh: Mesh) -> None:
        super().__init__()
        self._model, self._mesh = model, mesh
        self.layout = Layout(mesh.rank, mesh.size)
        self._roots: list[list[nn.Module]] = [[], [], []]  # the arguments of `refresh`
        self._watch: Watch | None = None
        self._adapters: dict[str, nn.Module] = {}  # those that are refused when they are in use
        self._dropouts: list[nn.Module] = []
        self._hooks: dict[int, tuple[nn.Module, str, HookGuard]] = {}  # by torch's id of the hook
        self._modules: dict[nn.Module, tuple[Any, Any]] = {}  # the forward, and its guard's handle

    def refresh(
        self,
        on_shards: Iterable[nn.Module],
        whole: Iterable[nn.Module] = (),
        outputs: Iterable[nn.Module] = (),
    ) -> None:
        """Call it when parallelism is enabled, and at the top of each sharded forward.

        `whole` are subtrees of `on_shards` that get whole sequences all the same, such as the K and
        V projections of cross-attention. A module that gets [batch, features] needn't be listed.
        Of `outputs`, only the forward hooks see shards.

        A hook or a module that we don't know is refused later, when it runs: see Note [Guards].
        """
        if self._mesh.size == 1:
            return
        roots = [list(on_shards), list(whole), list(outputs)]
        if torch.compiler.is_compiling():
            ids = [tuple([id(module) for module in modules]) for modules in roots]
            reason = while_tracing(self.name, "_update_by_ids", *ids)
        else:
            reason = self._update(roots)
        if reason:
            raise UnsupportedError(reason)

    def remove(self) -> None:
        self._install({}, {})
        self._watch = None

    @property
    def is_idle(self) -> bool:
        has_global_hooks = any(global_tables().values())
        return not (self._dropouts or self._hooks or self._modules or has_global_hooks)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_watch": None}

    def _update_by_ids(self, *ids: tuple[int, ...]) -> str | None:
        modules = {id(module): module for module in self._model.modules()}
        return self._update([[modules[key] for key in keys] for keys in ids])

    def _update(self, roots: list[list[nn.Module]]) -> str | None:
        if self._watch is not None and roots == self._roots and not self._watch.has_changed():
            return _why_not_adapters(self._adapters)
        self._roots, self._watch = roots, None
        paths = {module: path or "the model" for path, module in self._model.named_modules()}
        modules = {x: paths.get(x, type(x).__name__) for x in _subtrees(*roots[:2])}
        self._adapters = {path: x for x, path in modules.items() if known.may_be_refused(x)}
        if reason := _why_not_adapters(self._adapters):
            return reason
        self.layout.head_counts = {n for x in paths for n in _head_counts(x)}
        self._install(modules, {x: paths[x] for x in roots[2]})
        self._watch = Watch([*modules, *roots[2]])
        return None

    def _install(self, modules: dict[nn.Module, str], outputs: dict[nn.Module, str]) -> None:
        """A guard that is still needed stays, and with it its verdict."""
        tables = [(x, path, table) for x, path in modules.items() for table in TABLES]
        self._guard_hooks(tables + [(x, path, _AFTER) for x, path in outputs.items()])
        self._guard_global_hooks(modules)
        self._guard_modules(modules)
        for dropout in self._dropouts:
            unshard_dropout(dropout)
        self._dropouts = [x for x in modules if is_dropout(x) and x.p]
        for dropout in self._dropouts:
            shard_dropout(dropout, self.layout)

    def _guard_hooks(self, tables: list[tuple[nn.Module, str, str]]) -> None:
        """A guard takes the hook's key in torch's table, so the user's handle still removes it."""
        guards = {}
        for module, path, table in tables:
            for key, hook in getattr(module, table).items():
                if isinstance(hook, HookGuard):
                    guards[key] = module, table, hook
                elif not known.is_known_hook(hook):
                    guard = HookGuard(self.layout, module, path, hook, table == _AFTER)
                    guards[key] = module, table, guard
        for key, (module, table, guard) in self._hooks.items():
            if key in getattr(module, table):
                getattr(module, table)[key] = guard.func
        for key, (module, table, guard) in guards.items():
            getattr(module, table)[key] = guard
        self._hooks = guards

    def _guard_global_hooks(self, modules: dict[nn.Module, str]) -> None:
        for name, table in global_tables().items():
            for key, hook in list(table.items()):
                if not isinstance(hook, GlobalGuard) and known.is_known_hook(hook):
                    continue
                shared = hook if isinstance(hook, GlobalGuard) else GlobalGuard(hook)
                guards = {x: g for x, g in shared.guards.items() if g.layout is not self.layout}
                for module, path in modules.items():
                    guards[module] = HookGuard(
                        self.layout, module, path, shared.func, name == _AFTER
                    )
                shared.guards, table[key] = guards, shared if guards else shared.func

    def _guard_modules(self, modules: dict[nn.Module, str]) -> None:
        guarded, own_code = {}, known.home_of(type(self._model).forward)
        for module, path in modules.items():
            if known.is_known_module(module, own_code) or _attends(module):
                continue
            forward = known.forward_of(module)
            if module in self._modules and self._modules[module][0] == forward:
                guarded[module] = self._modules.pop(module)
            else:
                guard = ModuleGuard(self.layout, module, path)
                guarded[module] = forward, module.register_forward_pre_hook(guard, with_kwargs=True)
        for _, handle in self._modules.values():
            handle.remove()
        self._modules = guarded


def check_adapters(module: nn.Module) -> None:
    """Raise what `refresh` would for this subtree, and change nothing."""
    adapters = {path: x for path, x in module.named_modules() if known.may_be_refused(x)}
    if reason := _why_not_adapters(adapters):
        raise UnsupportedError(reason)


def _why_not_adapters(adapters: dict[str, nn.Module]) -> str | None:
    for path, layer in adapters.items():
        if method := known.refused_adapter(layer):
            return (
                f"{path} has {method}, and it would see only one rank's tokens. Use another "
                "method, such as plain LoRA, or run this model on one device."
            )
    return None


def _subtrees(roots: list[nn.Module], left_out: list[nn.Module]) -> Iterator[nn.Module]:
    waiting, seen = roots[::-1], set(left_out)
    while waiting:
        if (module := waiting.pop()) not in seen:
            seen.add(module)
            yield module
            # A parametrization computes a weight.
            waiting += [x for name, x in module.named_children() if name != "parametrizations"][
                ::-1
            ]


def _attends(module: nn.Module) -> bool:
    """Attention mixes tokens, through Ringlet, so what holds it can't be tried."""
    return any(
        hasattr(x, "processor") or hasattr(x, "is_causal") or type(x).__name__.endswith("Attention")
        for x in module.modules()
    )


def _head_counts(module: nn.Module) -> list[int]:
    config = vars(module).get("config")
    counts = [getattr(config, x, None) for x in ("num_attention_heads", "num_key_value_heads")]
    return [n for n in (*counts, vars(module).get("heads")) if isinstance(n, int)]
