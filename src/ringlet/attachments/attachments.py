"""Finding what is attached to the modules that run on shards, and noticing when that changes."""

import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..common.errors import UnsupportedError
from ..parallel.mesh import Mesh
from . import known
from .dropout import dropout_on_shard
from .guards import HookGuard, Layout, ModuleGuard, Named, while_tracing


class Attachments(Named):
    """Building it changes nothing in the model."""

    def __init__(self, model: nn.Module, mesh: Mesh) -> None:
        super().__init__()
        self._model, self._mesh = model, mesh
        self.layout = Layout(mesh.size)
        self._roots: tuple[list[nn.Module], list[nn.Module]] = [], []
        self._watch: _Watch | None = None
        self._adapters: dict[str, nn.Module] = {}  # those that are refused when they are in use
        self._dropouts: list[nn.Module] = []
        self._hooks: dict[int, tuple[nn.Module, str, HookGuard]] = {}  # by torch's id of the hook
        self._modules: dict[nn.Module, tuple[Any, Any]] = {}  # the forward, and its guard's handle

    def refresh(self, on_shards: Iterable[nn.Module], whole: Iterable[nn.Module] = ()) -> None:
        """Call it when parallelism is enabled, and at the top of each sharded forward.

        `whole` are subtrees of `on_shards` that get whole sequences all the same, such as the K and
        V projections of cross-attention. A module that gets [batch, features] needn't be listed.
        A hook or a module that we don't know is refused later, when it runs: see Note [Guards].
        """
        if self._mesh.size == 1:
            return
        if torch.compiler.is_compiling():
            reason = while_tracing(self.name, "_update")
        else:
            roots = list(on_shards), list(whole)
            if roots != self._roots:
                self._roots, self._watch = roots, None
            reason = self._update()
        if reason:
            raise UnsupportedError(reason)

    def remove(self) -> None:
        self._install({})
        self._watch = None

    @property
    def is_idle(self) -> bool:
        return not (self._dropouts or self._hooks or self._modules)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_watch": None}

    def _update(self) -> str | None:
        if self._watch is not None and not self._watch.has_changed():
            return self._why_not_adapters()
        self._watch = None
        modules = dict(self._on_shards())
        self._adapters = {path: x for path, x in modules.items() if known.may_be_refused(x)}
        if reason := self._why_not_adapters():
            return reason
        self.layout.head_counts = {n for x in modules.values() for n in _head_counts(x)}
        self._install(modules)
        self._watch = _Watch(list(modules.values()))
        return None

    def _why_not_adapters(self) -> str | None:
        for path, layer in self._adapters.items():
            if method := known.refused_adapter(layer):
                return (
                    f"{path} has {method}, and it would see only one rank's tokens. Use another "
                    "method, such as plain LoRA, or run this model on one device."
                )
        return None

    def _on_shards(self) -> Iterator[tuple[str, nn.Module]]:
        paths = {module: path for path, module in self._model.named_modules()}
        waiting, seen = self._roots[0][::-1], set(self._roots[1])
        while waiting:
            if (module := waiting.pop()) not in seen:
                seen.add(module)
                yield paths.get(module) or f"{type(module).__name__} {len(seen)}", module
                # A parametrization computes a weight.
                children = [x for name, x in module.named_children() if name != "parametrizations"]
                waiting += children[::-1]

    def _install(self, modules: dict[str, nn.Module]) -> None:
        """A guard that is still needed stays, and with it its verdict."""
        for dropout in self._dropouts:
            _restore_forward(dropout)
        self._dropouts = [x for x in modules.values() if _is_dropout(x) and x.p]
        hooks, tried = {}, {}
        own_code = known.home_of(type(self._model).forward)
        for path, module in modules.items():
            for table in ("_forward_pre_hooks", "_forward_hooks"):
                for key, hook in getattr(module, table).items():
                    if not (isinstance(hook, HookGuard) or known.is_known_hook(hook)):
                        hook = HookGuard(self.layout, module, path, hook, "pre" in table)
                    if isinstance(hook, HookGuard):
                        hooks[key] = module, table, hook
            if not (known.is_known_module(module, own_code) or _attends(module)):
                forward = known.forward_of(module)
                if self._modules.get(module, (None,))[0] == forward:
                    tried[module] = self._modules.pop(module)
                else:
                    guard = ModuleGuard(self.layout, module, path)
                    tried[module] = (
                        forward,
                        module.register_forward_pre_hook(guard, with_kwargs=True),
                    )
        for _, handle in self._modules.values():
            handle.remove()
        for key, (module, table, old) in self._hooks.items():
            if key in getattr(module, table):
                getattr(module, table)[key] = old.hook
        for key, (module, table, new) in hooks.items():
            getattr(module, table)[key] = new
        self._hooks, self._modules = hooks, tried
        for dropout in self._dropouts:
            name = "_old_forward" if "_hf_hook" in vars(dropout) else "forward"  # accelerate's
            setattr(dropout, name, functools.partial(_drop, dropout, self.layout, self._mesh.rank))


def _drop(module: Any, layout: Layout, rank: int, input: Tensor) -> Tensor:
    """In place of `nn.Dropout.forward`."""
    if layout.in_trial:
        return input
    has_tokens = input.dim() > 2 or layout.rows_are_tokens
    if not (module.training and layout.is_sharded and has_tokens and 0 < module.p < 1):
        return nn.Dropout.forward(module, input)
    output = dropout_on_shard(input, module.p, rank, layout.ranks)
    return input.copy_(output) if module.inplace else output


def _is_dropout(module: Any) -> bool:
    return getattr(known.forward_of(module), "__func__", None) is nn.Dropout.forward


def _restore_forward(dropout: nn.Module) -> None:
    if getattr(vars(dropout).get("_old_forward"), "func", None) is _drop:
        vars(dropout)["_old_forward"] = nn.Dropout.forward.__get__(dropout)
    if getattr(vars(dropout).get("forward"), "func", None) is _drop:
        del dropout.forward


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


class _Watch:
    """Each forward asks it, so it is a few flat lists, which Python compares without a loop."""

    def __init__(self, modules: list[nn.Module]) -> None:
        self._attributes = [vars(module) for module in modules]
        names = ("_modules", "_forward_pre_hooks", "_forward_hooks", "lora_variant")
        tables = [x[name] for x in self._attributes for name in names if name in x]
        tables += [vars(module) for module in modules if isinstance(module, nn.Dropout)]
        self._empty = [table for table in tables if not table]
        self._tables = [table for table in tables if table]
        self._copies = [dict(table) for table in self._tables]
        self._forwards = self._read_forwards()

    def _read_forwards(self) -> list[Any]:
        return list(map(dict.get, self._attributes, itertools.repeat("forward")))

    def has_changed(self) -> bool:
        same = self._tables == self._copies and self._forwards == self._read_forwards()
        return any(self._empty) or not same
