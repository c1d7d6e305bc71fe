"""Finding a model's attention layers and feed-forward modules, and leading their calls to us."""

import functools
import logging
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.modules.dropout import _DropoutNd

from ...attachments.tracing import while_tracing
from ...attachments.watch import Watch
from ...common.named import Named
from ...dispatch.arguments import Settings
from ...parallel.mesh import SINGLE_DEVICE, Mesh
from .. import internals
from ..dispatch import as_ours, settings_of
from ..streams import Streams
from .attention import sharing_attention
from .callers import calls_attention, calls_flex_attention
from .feed_forward import FeedForwardShare, is_feed_forward, why_whole

Share = Callable[..., Any]  # of `FallbackLayers.mesh`, a module's call, its args and its kwargs


class FallbackLayers(Named):
    """In place of `Layers`: see Note [Fallback]. Building it changes nothing."""

    def __init__(self, model: nn.Module, streams: Streams) -> None:
        super().__init__()
        self._model, self._streams = model, streams
        self.in_forward = False
        self.whole: list[str] = []  # the feed-forward modules that aren't shared, by path
        self.dropouts: list[nn.Module] = []
        self._member: Any = None
        self._watch: Watch | None = None
        self.attention: list[nn.Module] = []
        self._processors: list[tuple[Any, Any]] = []  # of those layers, each with its backend
        self._own_backends: dict[Any, Any] = {}  # by processor
        self._said: set[str] = set()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_watch": None}

    def __len__(self) -> int:
        return sum(map(_attends, self._model.modules()))

    def mesh(self) -> Mesh:
        """Only a whole forward has had its input compared, and is surely made by every rank."""
        if torch.compiler.is_compiling() or self.in_forward:
            return self._streams.mesh
        is_recomputed = torch._C._current_graph_task_id() != -1
        return self._streams.mesh if is_recomputed else SINGLE_DEVICE

    def serve(self, member: Any) -> None:
        self._member = member
        self._update()

    def refresh(self) -> bool:
        """At the top of each forward."""
        if torch.compiler.is_compiling():
            while_tracing(self.name, "_update")
        else:
            self._update()
        return True

    def release(self) -> None:
        for module in self._model.modules():
            _put(module, None, None)
        self._restore_backends()
        self._watch = None

    def _update(self) -> None:
        processors = list(map(_processor_and_backend, self.attention))
        if self._watch and processors == self._processors and not self._watch.has_changed():
            return
        self._restore_backends()
        modules = dict(self._model.named_modules())
        self.attention = [x for x in modules.values() if _attends(x)]
        self.dropouts = [x for x in modules.values() if isinstance(x, _DropoutNd) and x.p]
        shares: dict[nn.Module, Share] = {}
        whole: Counter[str] = Counter()  # by what to say of them
        for layer in self.attention:
            processor = _processor_and_backend(layer)[0]
            settings = self._settings_for(processor)
            if settings:
                shares[layer] = functools.partial(_share_attention, settings)
            if reason := _why_whole(layer, processor, settings):
                whole[f"attention layers {reason}"] += 1
        attending, self.whole = len(self.attention) - whole.total(), []
        feed_forwards = {path: x for path, x in modules.items() if is_feed_forward(type(x))}
        for path, module in feed_forwards.items():
            if reason := why_whole(module):
                whole[f"feed-forward modules that have {reason}"] += 1
                self.whole.append(path)
            else:
                shares[module] = FeedForwardShare(module)
        for module in modules.values():
            _put(module, self, shares.get(module))
        self._say(attending, len(feed_forwards) - len(self.whole), whole)
        self._processors = list(map(_processor_and_backend, self.attention))
        self._watch = Watch(list(modules.values()))

    def _settings_for(self, processor: Any) -> Settings | None:
        """diffusers' native backend calls torch, and so reaches us. We stand in for its others."""
        own = self._own_backends.get(processor, internals.backend_of(processor))
        if self._member is None and type(own) is str:  # The processor insists on it.
            return None
        try:
            member = self._member or as_ours(own)
        except ValueError:
            return None
        if internals.uses_dispatcher(processor):
            self._own_backends[processor] = own
            internals.set_backend(processor, internals.NATIVE)
        return settings_of(member)

    def _restore_backends(self) -> None:
        for processor, own in self._own_backends.items():
            if internals.backend_of(processor) is internals.NATIVE:
                internals.set_backend(processor, own)
        self._own_backends = {}

    def _say(self, attending: int, feed_forwards: int, whole: Counter[str]) -> None:
        parts = "".join(f" So do {what} ({count})." for what, count in whole.items())
        message = (
            f"{type(self._model).__name__} has no plan, so the ranks share only its attention "
            f"layers ({attending}) and feed-forward modules ({feed_forwards}), in calls that are "
            f"large enough to gain. Its other layers stay whole, and run on every rank.{parts}"
        )
        if self._streams.mesh.size > 1 and message not in self._said:
            self._said.add(message)
            logging.getLogger("ringlet").warning(message)


def _why_whole(layer: nn.Module, processor: Any, settings: Settings | None) -> str | None:
    caller = type(processor), "forward" if processor is layer else "__call__"
    if settings is None:
        return f"on diffusers' backend {internals.name_of(internals.backend_of(processor))!r}"
    if calls_flex_attention(*caller):
        return f"while {type(processor).__name__} calls FlexAttention"
    if not calls_attention(*caller):
        return f"whose {type(processor).__name__} doesn't call torch's attention"
    return None


def _attends(module: nn.Module) -> bool:
    return hasattr(module, "processor") or calls_attention(type(module), "forward")


def _processor_and_backend(layer: nn.Module) -> tuple[Any, Any]:
    attributes = vars(layer)
    processor = attributes.get("processor") or attributes["_modules"].get("processor", layer)
    return processor, internals.backend_of(processor)


def _share_attention(
    settings: Settings, mesh: Callable[[], Mesh], call: Any, args: Any, kwargs: Any
) -> Any:
    with sharing_attention(mesh, settings):
        return call(*args, **kwargs)


def _put(module: Any, layers: FallbackLayers | None, share: Share | None) -> None:
    """A subclass leads the calls, because torch's hooks can't undo a mode after a Ctrl-C."""
    kind: Any = type(module)
    if share is not None:
        vars(module)["_ringlet_share"] = layers, share
        if not hasattr(kind, "_ringlet_base"):
            module.__class__ = _sharing(kind)
    elif vars(module).pop("_ringlet_share", None) and "_ringlet_base" in vars(kind):
        module.__class__ = kind._ringlet_base


@functools.cache
def _sharing(kind: Any) -> type:
    call = kind.__call__  # Dynamo can't look it up on a class that is allowed in its graph.

    def __call__(self: Any, *args: Any, **kwargs: Any) -> Any:
        if (served := getattr(self, "_ringlet_share", None)) is None:  # FSDP has subclassed ours.
            return call(self, *args, **kwargs)
        layers, share = served
        return share(layers.mesh, functools.partial(call, self), args, kwargs)

    def __reduce_ex__(self: Any, protocol: Any) -> Any:
        return _blank, (kind,), *kind.__reduce_ex__(self, 2)[2:]  # No module holds the subclass.

    members = {"__call__": __call__, "__reduce_ex__": __reduce_ex__, "_ringlet_base": kind}
    return type(kind.__name__, (kind,), members | {"__module__": kind.__module__})


def _blank(kind: Any) -> Any:
    return object.__new__(_sharing(kind))
