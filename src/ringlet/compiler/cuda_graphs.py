"""Replaying a model's forward from CUDA graphs, where that gives what running it would."""

import contextlib
import functools
import logging
import os
import warnings
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

from ..dispatch.default_backend import default_backend
from ..dispatch.sdpa_watchers import watchers
from ..parallel.groups import before_groups_end
from ..parallel.lockstep import is_parallel
from ..parallel.replays import recording_host_steps
from ..parallel.same_weights import has_sharded_weights
from .forwards import has_own_forward
from .snapshot import Snapshot

Around = Callable[[nn.Module], AbstractContextManager[Any]]
# What a model has decided on the host for this call, and a graph would bake in
Variant = Callable[[nn.Module], Hashable]
_log = logging.getLogger("ringlet")
_MOST_SIGNATURES = 8
_MOST_COMPILATIONS = 64  # of one class of block: each signature takes two or three
_CONSTANTS = (type(None), bool, int, float, str, torch.dtype, torch.device)
_replayers: "weakref.WeakSet[Replayer]" = weakref.WeakSet()


class Replayer:
    """A signature's first call runs, its second is captured, and later ones are replayed."""

    def __init__(self, model: nn.Module, around: Around) -> None:
        self._model, self._around = model, around
        self._said: set[str] = set()
        self.forget()
        _replayers.add(self)

    def __getstate__(self) -> dict[str, Any]:
        """A copy of the model has other weights, and captures graphs of its own."""
        return vars(self) | {"_graphs": {}, "_snapshot": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        _replayers.add(self)

    def forget(self) -> None:
        self._graphs: dict[Any, Graph | str | None] = {}  # or why there is none; None: not yet
        self._snapshot: Snapshot | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        leaves, structure = tree_flatten((args, kwargs))
        if reason := why_not_these_weights(self._model) or _why_not_this_call(leaves):
            self._say(f"runs without a CUDA graph: {reason}")
            return self._run(*args, **kwargs)
        key = _signature(leaves, structure), self._variant()
        if self._snapshot is not None and not self._snapshot.is_current():
            if any(isinstance(graph, Graph) for graph in self._graphs.values()):
                self._say("captures again: its weights have moved, or its modules have changed")
            self.forget()
        if key not in self._graphs:
            if len(self._graphs) == _MOST_SIGNATURES:  # The graphs share one pool, so all go.
                self._say(f"captures again: it has met over {_MOST_SIGNATURES} kinds of input")
                self.forget()
            output = self._warm_up(*args, **kwargs)
            if self._snapshot is None or not self._snapshot.is_current():  # It has filled a cache.
                self.forget()
                self._snapshot = Snapshot(self._model)
            self._graphs[key] = None
            return output
        if self._graphs[key] is None:
            self._graphs[key] = self._why_not() or self._capture(leaves, structure)
        graph = self._graphs[key]
        if isinstance(graph, Graph):
            return graph.replay(leaves)
        self._say(f"runs without a CUDA graph: {graph}")
        return self._run(*args, **kwargs)

    def _run(self, *args: Any, **kwargs: Any) -> Any:
        limit = torch._dynamo.config.patch(recompile_limit=_MOST_COMPILATIONS)
        with limit, self._around(self._model):
            return self._model._call_impl(*args, **kwargs)

    def _variant(self) -> Hashable:
        return None

    def _warm_up(self, *args: Any, **kwargs: Any) -> Any:
        return self._run(*args, **kwargs)

    def _why_not(self) -> str | None:
        return _why_not_this_model(self._model)

    def _new_graph(self, leaves: list[Any], structure: Any) -> "Graph":
        static = [x.clone() if isinstance(x, Tensor) else x for x in leaves]
        args, kwargs = tree_unflatten(static, structure)
        pool = next((x.pool() for x in self._graphs.values() if isinstance(x, Graph)), None)
        return Graph(lambda: self._run(*args, **kwargs), static, pool)

    def _capture(self, leaves: list[Any], structure: Any) -> "Graph | str":
        before_groups_end(_forget_all_graphs)
        try:
            graph = self._new_graph(leaves, structure)
        except RuntimeError as error:
            return f"it can't be captured ({str(error).splitlines()[0]})"
        if kind := _first_unknown(tree_flatten(graph.output)[0]):
            return f"it returns a {kind}, which a graph would reuse"
        return graph if self._snapshot and self._snapshot.is_current() else "it changes itself"

    def _say(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            _log.warning(f"{type(self._model).__name__} {message}.")


class Graph:
    def __init__(self, run: Callable[[], Any], static: list[Any], pool: Any) -> None:
        """`run` reads its input from the tensors in `static`."""
        self._inputs = [x for x in static if isinstance(x, Tensor)]
        with (
            recording_host_steps() as self._host_steps,
            _capturing(self._inputs[0].device, pool) as self._graph,
        ):
            self.output = run()

    def pool(self) -> Any:
        return self._graph.pool()

    def replay(self, leaves: list[Any]) -> Any:
        for step in self._host_steps.before:
            step()
        torch._foreach_copy_(self._inputs, [x for x in leaves if isinstance(x, Tensor)])
        self._graph.replay()
        for step in self._host_steps.after:
            step()
        return tree_map_only(Tensor, Tensor.clone, self.output)


@contextlib.contextmanager
def _capturing(device: torch.device, pool: Any) -> Iterator[torch.cuda.CUDAGraph]:
    graph, mode = torch.cuda.CUDAGraph(), torch.cuda.get_sync_debug_mode()
    with (
        torch.cuda.device(device),
        # NCCL's watchdog calls CUDA from a thread of its own.
        torch.cuda.graph(graph, pool, _stream_on(device), capture_error_mode="thread_local"),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        # Reading the device then raises in torch, before CUDA sees it and spoils the stream.
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield graph
        finally:
            torch.cuda.set_sync_debug_mode(mode)


@functools.cache
def _stream_on(device: torch.device) -> torch.cuda.Stream:
    """torch's own stream for captures stays on the first GPU, and records nothing on another."""
    return torch.cuda.Stream(device)


def why_not_these_weights(model: nn.Module) -> str | None:
    """They are gathered into new memory in each forward."""
    return "its weights are sharded" if has_sharded_weights(model) else None


def _why_not_this_call(leaves: list[Any]) -> str | None:
    if torch.is_grad_enabled():
        return "gradients are on"
    if watchers():
        return "a TorchFunctionMode or a patch watches torch's attention, which a graph would skip"
    if nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks:
        return "there is a hook for all modules, which a graph would skip"
    if reason := _why_not_this_device([x for x in leaves if isinstance(x, Tensor)]):
        return reason
    if kind := _first_unknown(leaves):
        return f"it is given a {kind}, whose changes a graph would miss"
    return None


def _why_not_this_device(tensors: list[Tensor]) -> str | None:
    if not tensors or not all(x.is_cuda for x in tensors):
        return "not all of its input is on a GPU"
    return "another graph is being captured" if torch.cuda.is_current_stream_capturing() else None


def _first_unknown(leaves: list[Any]) -> str | None:
    return next(
        (type(x).__name__ for x in leaves if not isinstance(x, (Tensor, *_CONSTANTS))), None
    )


def _why_not_this_model(model: nn.Module) -> str | None:
    return why_not_modules(model) or why_not_collectives(model)


def why_not_modules(model: nn.Module, beneath_hooks: bool = False) -> str | None:
    for path, module in model.named_modules():
        hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
        homes = [getattr(getattr(hook, "func", hook), "__module__", "") for hook in hooks]
        if not all(home.startswith("ringlet.") for home in homes):
            return f"{path or 'it'} has a hook, which a graph would skip"
        if not (has_own_forward(module) or (beneath_hooks and module is model)):
            return f"the forward of {path or 'the model'} is wrapped, as for offloading or caching"
    return None


def why_not_collectives(model: nn.Module) -> str | None:
    if is_parallel(model) and os.environ.get("NCCL_GRAPH_REGISTER") != "0":
        segments = torch.cuda.memory_snapshot()
        if any(segment["is_expandable"] for segment in segments):
            return (
                "NCCL can hang in a graph when torch's allocator has expandable_segments on. Start "
                "the program with NCCL_GRAPH_REGISTER=0"
            )
    return None


def _signature(leaves: list[Any], structure: Any) -> Any:
    autocast = torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda")
    modes = torch.is_inference_mode_enabled(), torch.are_deterministic_algorithms_enabled()
    kinds = [
        (x.shape, x.dtype, x.device) if isinstance(x, Tensor) else (x, type(x)) for x in leaves
    ]
    return repr(structure), *kinds, autocast, *modes, default_backend()


def _forget_all_graphs() -> None:
    """NCCL doesn't let a group end while a graph holds its collectives, and waits for ever."""
    for replayer in _replayers:
        replayer.forget()
