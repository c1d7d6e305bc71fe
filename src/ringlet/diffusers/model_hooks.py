"""The model hooks: all that Ringlet puts on one model, for a backend and perhaps parallelism."""

import contextlib
import functools
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ..common.errors import UnsupportedError
from ..common.hook_tables import move_hooks
from ..common.memory import is_capturing
from ..dispatch.arguments import is_causal_bias
from ..dispatch.sdpa_watchers import watchers
from ..parallel.lockstep import Lockstep
from ..parallel.mesh import SINGLE_DEVICE, Mesh
from .adapted_hooks import AdaptedHooks
from .attached import Attached
from .caches import halves_the_batch
from .checks import check_blocks, check_plan
from .fallback import FALLBACK, Fallback, FallbackLayers
from .fallback.forward import has_floats, with_first_floats
from .image_prompts import scales
from .layers import Layers
from .plans.model_plan import ModelPlan
from .sparsity import SparseAttention
from .streams import Step, Streams, take_padding
from .watchers import name_of


class ModelHooks:
    """Building one checks the model, and changes nothing."""

    def __init__(self, model: nn.Module, plan: ModelPlan, parallel: bool) -> None:
        self.model, self.plan, self.parallel = model, plan, parallel
        self.member: Any = None  # the backend, if one was set
        self.sparse: SparseAttention | None = None
        self._parameters = _positional_parameters(model)
        self.streams = Streams(model, plan, SINGLE_DEVICE)
        self.adapted = AdaptedHooks(model, plan, self.streams) if parallel else None
        self._handles: list[Any] = []
        self._pre_hooks: list[int] = []  # ours on the model itself, by torch's keys
        self._lockstep: Lockstep | None = None
        self.attached: Attached | None = None  # only where something sees shards
        self.fallback = Fallback(model, self.streams) if plan is FALLBACK else None
        self.layers: Layers | FallbackLayers
        if self.fallback:
            self.layers = self.fallback.layers
            return
        self.layers = Layers(model, plan, self.streams, parallel)
        if parallel:
            parents = [path.rpartition(".")[0] or path for path in self.layers.on_shards]
            check_plan(model, plan)
            check_blocks(model, plan, {path: model.get_submodule(path) for path in parents})
            self.layers.check()
            self.attached = Attached(model, plan, self.streams)

    def install(self, mesh: Mesh, member: Any, sparse: SparseAttention | None = None) -> None:
        model: Any = self.model
        if mesh is not self.streams.mesh:  # Setting a backend needs no word with the peers.
            self._lockstep = Lockstep(model, mesh)
        self.streams.mesh, self.member, self.sparse = mesh, member, sparse
        if self.adapted:
            self.adapted.install()
        if self.attached:
            self.attached.install()
        if isinstance(self.layers, Layers):
            self.layers.set_sparse(sparse.layers if sparse else [])
            if sparse:
                sparse.install(self.streams, self.layers.sparse_sites)
        self.layers.serve(member)
        earlier = set(model._forward_pre_hooks)
        self._handles = [
            model.register_forward_pre_hook(self._begin, with_kwargs=True),
            model.register_forward_hook(self._end),
        ]
        if self.fallback:
            self._handles += self.fallback.attach(model)
        if self._lockstep:
            self._handles.append(self._lockstep.attach(model))
        if self.parallel or sparse:
            self.streams.attach(model)
        self._pre_hooks = [key for key in model._forward_pre_hooks if key not in earlier]
        model.register_forward_pre_hook = self._register_before_ours
        model._ringlet_hooks = self

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()
        if self.attached:
            self.attached.remove()
        if self.adapted:
            self.adapted.remove()
        if self.sparse:
            self.sparse.remove()
        self.streams.detach()
        self.layers.release()
        del self.model._ringlet_hooks, self.model.register_forward_pre_hook

    @contextlib.contextmanager
    def removed(self) -> Iterator[None]:
        self.remove()
        try:
            yield
        finally:
            self.install(self.streams.mesh, self.member, self.sparse)

    def _register_before_ours(self, *args: Any, **kwargs: Any) -> Any:
        """A hook that ran after ours would get shards, and no padding."""
        handle = type(self.model).register_forward_pre_hook(self.model, *args, **kwargs)
        move_hooks(self.model._forward_pre_hooks, *self._pre_hooks)
        return handle

    def _begin(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Adapters and caches can be added at any time, so each forward checks the model again."""
        others = [f"argument {index}" for index in range(len(self._parameters), len(args))]
        named = [*self._parameters[: len(args)], *others]
        given = {**dict(zip(named, args, strict=True)), **kwargs}
        knows_all_layers = self.layers.refresh()
        takes_padding = self.parallel or (knows_all_layers and not halves_the_batch(model))
        if self.attached:
            for name in self.plan.refuse:
                if given.get(name) is not None:
                    raise UnsupportedError(
                        f"{name} is {given[name]!r}, with which {type(model).__name__} can't be "
                        "sharded. Leave it out, or run this model on one device."
                    )
            self.streams.attach(model)
            self.attached.refresh()
        if self.sparse:
            self.sparse.check_gradients(given)
            self.streams.attach(model)
        if self.adapted:
            self.adapted.begin(args, kwargs)
        if self._lockstep and self.streams.mesh.size > 1:
            self._compare_with_peers(self._lockstep, given)
        self.streams.step = Step({}, take_padding(self.plan, given) if takes_padding else {})
        return tuple([given.pop(name) for name in named]), given

    def _compare_with_peers(self, lockstep: Lockstep, given: dict[str, Any]) -> None:
        tensors: dict[str, Tensor] = {}
        settings: dict[str, Any] = {}
        names = [name for name in self._parameters if name in given]
        names += sorted([name for name in given if name not in names])
        for name in names:
            leaves = tree_leaves(given[name])
            constants = [x for x in leaves if type(x) in (bool, int, float)]
            if constants and name != "return_dict":
                settings[f"the numbers in {name}"] = constants
            values = [x for x in leaves if isinstance(x, Tensor) and not is_causal_bias(x)]
            for index, x in enumerate(values):
                tensors[f"{name}[{index}]" if index else name] = x
        if watching := watchers():  # They add collectives.
            settings["what watches torch's attention"] = [name_of(x) for x in watching]
        if self.adapted:
            settings |= self.adapted.settings()
        if self.sparse and not torch.compiler.is_compiling():
            settings |= self.sparse.settings()
        if of_adapters := scales(self.layers.attention):
            settings["the IP-Adapter's scales"] = of_adapters
        if self.fallback:
            self.fallback.add_to_comparison(given, tensors, settings)
        if not tensors:
            return
        verdict = lockstep.compare(tensors, settings)
        carrier = next(iter([name for name in names if has_floats(given[name])]), None)
        # Elsewhere the comparison has raised, and a model may write to a list that it is given.
        device = next(iter(tensors.values())).device
        is_recorded = torch.compiler.is_compiling() or is_capturing(device)
        if carrier and is_recorded:
            given[carrier] = with_first_floats(given[carrier], lambda x: x * verdict)
        if self.fallback:
            self.fallback.begin(device, verdict if is_recorded and not carrier else None)

    def _end(self, model: nn.Module, args: Any, output: Any) -> None:
        step = self.streams.step
        if not torch.is_grad_enabled():
            self.streams.step = Step({}, {})
        elif not torch.compiler.is_compiling():
            # Checkpointing runs blocks again in backward, perhaps after other forwards.
            for x in tree_leaves(output):
                if isinstance(x, Tensor) and x.requires_grad:
                    x.register_hook(functools.partial(self._return_to, step))

    def _return_to(self, step: Step, gradient: Tensor) -> None:
        self.streams.step = step


def _positional_parameters(model: nn.Module) -> list[str]:
    parameters = list(inspect.signature(type(model).forward).parameters.values())[1:]
    return [x.name for x in parameters if x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD)]


def hooks_of(model: nn.Module) -> ModelHooks | None:
    return getattr(model, "_ringlet_hooks", None)
