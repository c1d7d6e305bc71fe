"""A compiled step while diffusers' hooks are on its blocks: a cache's, or a guider's.

Note [Beneath the hooks]
A cache decides on the host which blocks run, so its step can't be one CUDA graph. The hooks run as
Python, and each block is replayed from a graph of its own beneath them. Hooks keep the blocks'
results for later steps, so a replay returns copies. That lets all blocks share their graphs' input
and output buffers, and one pool of memory. A hook inside a block, as on its attention, is kept out
of the trace. Dynamo would compile again for each new hook, and for each value of its counters.

All this is put in place for one call at a time, because guiders change the hooks in every step.
"""

import contextlib
import types
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only, tree_unflatten

from .cuda_graphs import (
    Around,
    Graph,
    Replayer,
    Variant,
    why_not_collectives,
    why_not_modules,
    why_not_these_weights,
)
from .forwards import blocks_of, model_hooks_on, place_of_own_forward

Forward = Callable[..., Any]
# The dicts that a model's blocks read beside their arguments, in the forward that is running
Tables = Callable[[nn.Module], list[dict[Any, Any]]]


class StepReplayer(Replayer):
    """A call without such hooks is replayed whole, and its graph outlasts those with them."""

    def __init__(
        self,
        model: nn.Module,
        around: Around,
        compiled: Callable[[Forward], Forward],
        dynamic: bool | None,
        tables: Tables | None,
        variant: Variant | None,
    ) -> None:
        self._compiled, self.tables, self._variant_of = compiled, tables, variant
        self.dynamic = dynamic
        self._untraced: dict[nn.Module, _Untraced] = {}
        # Every call looks for hooks, so only where caches and guiders put them.
        self._parts = {
            block: [x for x in block.modules() if x is not block and x._modules]
            for block in blocks_of(model)
        }
        # A block without attention may be tried by its forward, which must then be its own.
        self._attending = {
            block for block in self._parts if any(hasattr(x, "processor") for x in block.modules())
        }
        super().__init__(model, around)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_blocks": {}}

    def forget(self) -> None:
        super().forget()
        self._blocks: dict[nn.Module, _BlockReplayer] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        parts = (x for block, inside in self._parts.items() for x in (block, *inside))
        if not (hooked := {x for x in parts if "forward" in vars(x) and model_hooks_on(x)}):
            return super().__call__(*args, **kwargs)
        with _replaced(list(self._replacements(hooked))):
            return self._run(*args, **kwargs)

    def _variant(self) -> Hashable:
        return self._variant_of and self._variant_of(self._model)

    def _replacements(self, hooked: set[nn.Module]) -> Iterator[tuple[dict[str, Any], str, Any]]:
        if reason := self._why_not_by_blocks():
            self._say(f"runs without a CUDA graph: {reason}")
        for block, inside in self._parts.items():
            if inside := [x for x in inside if x in hooked]:
                self._say("runs some blocks without a CUDA graph: there are hooks inside them")
                for module in inside:
                    yield from self._untraced_hooks(module)
            elif not reason and block in self._attending:
                place = place_of_own_forward(block)
                if place and place[1] in place[0]:  # Otherwise it isn't compiled.
                    yield *place, self._replayer_of(block)

    def _why_not_by_blocks(self) -> str | None:
        homes = [type(hook).__module__ for hook in model_hooks_on(self._model)]
        if "_hf_hook" in vars(self._model) or any("offloading" in home for home in homes):
            return "its weights are offloaded"
        return why_not_these_weights(self._model) if self.tables else "its blocks have hooks"

    def _untraced_hooks(self, module: nn.Module) -> Iterator[tuple[dict[str, Any], str, Any]]:
        hooks = [x for x in model_hooks_on(module) if type(x).__module__.startswith("diffusers.")]
        is_cached = any(hook._is_stateful for hook in hooks)
        is_skipped = any(type(hook).__module__.endswith(".layer_skip") for hook in hooks)
        # Ringlet's guards would take a user's own layer for one of Ringlet's, and not try it.
        if (is_cached or is_skipped) and type(module).__module__.startswith("diffusers."):
            untraced = self._untraced.setdefault(module, _Untraced())
            untraced.forward = module.forward
            yield vars(module), "forward", untraced.call
            if is_cached and (place := place_of_own_forward(module)):
                yield *place, self._compiled_forward(module)

    def _compiled_forward(self, module: nn.Module) -> Forward:
        return types.MethodType(self._compiled(type(module).forward), module)

    def _replayer_of(self, block: nn.Module) -> "_BlockReplayer":
        if block not in self._blocks:
            some = next(iter(self._blocks.values()), None)
            memory = some.memory if some else _SharedMemory()
            self._blocks[block] = _BlockReplayer(block, self, memory)
        return self._blocks[block]


class _Untraced:
    """One trace serves this method of every instance. A hook's wrapper would need its own."""

    forward: Forward

    @torch.compiler.disable
    def call(self, *args: Any, **kwargs: Any) -> Any:
        return self.forward(*args, **kwargs)


class _SharedMemory:
    """It lasts as long as the graphs that use it."""

    def __init__(self) -> None:
        self.graphs: weakref.WeakSet[Graph] = weakref.WeakSet()
        self._buffers: weakref.WeakValueDictionary[Any, Tensor] = weakref.WeakValueDictionary()

    def copies(self, role: str, tree: Any) -> Any:
        """Of its tensors, in the buffers that every block uses for such a tree."""
        taken: list[Tensor] = []

        def copy(x: Tensor) -> Tensor:
            key = role, len(taken), x.shape, x.dtype, x.device, torch.is_inference_mode_enabled()
            taken.append(self._buffers.setdefault(key, x.new_empty(x.shape)))
            return taken[-1].copy_(x)

        return tree_map_only(Tensor, copy, tree)


class _BlockReplayer(Replayer):
    """It takes the place of a block's own forward."""

    def __init__(self, block: nn.Module, step: StepReplayer, memory: _SharedMemory) -> None:
        super().__init__(block, contextlib.nullcontext)
        self._step, self.memory = step, memory
        self._forward, self._writes_tables = step._compiled_forward(block), False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return super().__call__(args, kwargs, [dict(table) for table in self._tables()])

    def _variant(self) -> Hashable:
        return self._step._variant()

    def _tables(self) -> list[dict[Any, Any]]:
        assert self._step.tables
        return self._step.tables(self._step._model)

    def _run(self, args: Any, kwargs: Any, tables: list[dict[Any, Any]]) -> Any:
        """The block finds a graph's buffers in the tables, as it does in its arguments."""
        pairs = list(zip(self._tables(), tables, strict=True))
        with _replaced([(live, key, x) for live, given in pairs for key, x in given.items()]):
            output = self._forward(*args, **kwargs)
            self._writes_tables |= any(
                x is not given.get(key) for live, given in pairs for key, x in live.items()
            )
        return output

    def _warm_up(self, *args: Any, **kwargs: Any) -> Any:
        """With the strides of the buffers, lest it be compiled again during the capture."""
        return self._run(*tree_map_only(Tensor, lambda x: x.new_empty(x.shape).copy_(x), args))

    def _why_not(self) -> str | None:
        if self._writes_tables:
            return "its blocks change what later blocks read"
        reason = why_not_modules(self._model, beneath_hooks=True)
        return f"in a block, {reason}" if reason else why_not_collectives(self._step._model)

    def _new_graph(self, leaves: list[Any], structure: Any) -> Graph:
        static = self.memory.copies("input", leaves)
        args, _ = tree_unflatten(static, structure)
        pool = next((graph.pool() for graph in self.memory.graphs), None)
        graph = Graph(lambda: self.memory.copies("output", self._run(*args)), static, pool)
        self.memory.graphs.add(graph)
        return graph

    def _say(self, message: str) -> None:
        self._step._say(message)


@contextlib.contextmanager
def _replaced(changes: list[tuple[dict[Any, Any], Any, Any]]) -> Iterator[None]:
    """Each is a table, a key and a value. What has been changed again meanwhile is left so."""
    before = [table.get(key) for table, key, _ in changes]
    for table, key, value in changes:
        table[key] = value
    try:
        yield
    finally:
        for (table, key, value), old in zip(changes, before, strict=True):
            if table.get(key) is value:
                table[key] = old
