"""Leading each attention layer's processor to Ringlet, and back."""

import contextlib
import copy
from typing import Any, NamedTuple

import torch
from torch import nn

from ..attachments.tracing import while_tracing
from ..common.errors import UnsupportedError
from ..common.named import Named
from . import internals
from .checks import check_processor, is_listed
from .dispatch import Site, as_ours
from .image_prompts import projections, replaced_by
from .plans import PLANS
from .plans.model_plan import INFERRED, ModelPlan, modules_at, queries_and_keys
from .processor_guard import ProcessorGuard
from .redirect import redirecting
from .replacements import REPLACEMENTS
from .streams import Streams

# Known to hand their backend and their site to the dispatcher, if they use it.
_TESTED = {name for plan in PLANS.values() for name in plan.processors}


class _Service(NamedTuple):
    """A served processor keeps this as `_ringlet`."""

    site: Site
    member: Any
    redirected: bool
    own_class: type
    own_member: Any
    is_the_plans: bool  # a class of diffusers that the plan was tested with
    guard: ProcessorGuard | None
    has_prompt: bool  # Its later calls attend to an IP-Adapter's image prompt.


def processor_of(layer: nn.Module) -> Any:
    """A plan may name a layer that has no processor, and attends by itself."""
    return getattr(layer, "processor", layer)


class Layers(Named):
    def __init__(self, model: nn.Module, plan: ModelPlan, streams: Streams, parallel: bool) -> None:
        super().__init__()
        self._plan, self._parallel = plan, parallel
        unsharded = Site(streams, (), (), False)
        borrowed = tuple(f"{path}." for path in (*plan.borrowed, *projections(model)))
        self._layers = {
            path: (layer, unsharded)
            for path, layer in model.named_modules()
            if hasattr(layer, "processor") and not path.startswith(borrowed)
        }
        for pattern, text in plan.attention.items():
            queries, keys = queries_and_keys(text)
            if keys:
                site = Site(streams, queries, keys, parallel and keys[0] in (*plan.split, INFERRED))
                self._layers |= {path: (x, site) for path, x in modules_at(model, pattern).items()}
        self._exact = dict(self._layers)
        self.sparse_sites: list[Site] = []
        self.on_shards = [path for path, (_, site) in self._layers.items() if site.queries]
        self.attention = [layer for layer, _ in self._layers.values()]
        self._served: list[Any] = []
        self._default: Any = None

    def __len__(self) -> int:
        return len(self._layers)

    def check(self) -> None:
        """Raise whatever `serve` would, while nothing has changed."""
        for path in self.on_shards:
            layer, site = self._layers[path]
            check_processor(path, processor_of(layer), self._plan, site.sharded)
        for layer, _ in self._layers.values():
            as_ours(internals.backend_of(processor_of(layer)))

    def set_sparse(self, paths: list[str]) -> None:
        """Before `serve`. Those layers get sites of their own, which are in `sparse_sites`."""
        twins = {site: copy.copy(site) for site in {self._exact[x][1] for x in paths}}
        own = {path: (self._exact[path][0], twins[self._exact[path][1]]) for path in paths}
        self._layers, self.sparse_sites = self._exact | own, list(twins.values())

    def serve(self, member: Any) -> None:
        """With no `member`, each layer runs on Ringlet's counterpart of its own backend."""
        own = [internals.backend_of(processor_of(layer)) for layer, _ in self._layers.values()]
        self._default = member or as_ours(next(filter(None, own), None))
        for (layer, site), its_own in zip(self._layers.values(), own, strict=True):
            self._adopt(layer, site, member or as_ours(its_own))

    def refresh(self) -> bool:
        """Serve processors that were put in since. Says whether all are the plan's, and served."""
        if torch.compiler.is_compiling():  # Dynamo can't change a processor's class.
            while_tracing(self.name, "_serve_new")
        return self._refresh()

    def _serve_new(self) -> None:
        with contextlib.suppress(UnsupportedError):  # The traced call raises it.
            self._refresh()

    def _refresh(self) -> bool:
        complete, adopted = True, False
        for path, (layer, site) in self._layers.items():
            processor = processor_of(layer)
            service, member = getattr(processor, "_ringlet", None), internals.backend_of(processor)
            if service is not None and service.redirected:  # perhaps for a layer that shares it
                member = service.member
            served = service is not None and service.site is site
            if not (served and (service.redirected or internals.is_ours(member))):  # type: ignore[union-attr]
                if self._parallel and site.queries:
                    check_processor(path, processor, self._plan, site.sharded)
                if member is None or internals.is_ours(member):
                    self._adopt(layer, site, member or self._default)
                    adopted = True
                elif self._parallel:
                    raise UnsupportedError(
                        f"{path} was set to diffusers' own backend {member!r}, which would see only"
                        " one rank's tokens. Call `set_attention_backend` on the whole model."
                    )
                else:
                    _release(processor)
                    internals.set_backend(processor, member)
                    complete = False
            if complete and site.queries:
                complete = processor_of(layer)._ringlet.is_the_plans
        if adopted:
            self._release_replaced()
        return complete

    def _release_replaced(self) -> None:
        """An unloaded IP-Adapter's weights mustn't stay alive."""
        in_use = {id(x): x for x in map(processor_of, self.attention)}
        for processor in self._served:
            if id(processor) not in in_use:
                _release(processor)
        self._served = list(in_use.values())

    def release(self) -> None:
        for processor in self._served:
            _release(processor)
        self._served = []

    def _adopt(self, layer: Any, site: Site, member: Any) -> None:
        processor = processor_of(layer)
        if hasattr(processor, "_ringlet") and processor._ringlet.site is not site:
            layer.processor = processor = copy.copy(processor)  # Unlike layers share it.
        _release(processor)
        kind, own_member = type(processor), internals.backend_of(processor)
        stock = kind.__module__.startswith("diffusers.")
        if stock and site.keys and kind.__name__ in REPLACEMENTS:
            processor.__class__ = REPLACEMENTS[kind.__name__]
        tested = stock and kind.__name__ in _TESTED
        needs_site = site.sharded or site in self.sparse_sites
        trusted = tested or not needs_site or site.keys == (INFERRED,)
        has_prompt = site.sharded and replaced_by(kind) is not None
        redirected = has_prompt or not (trusted and internals.uses_dispatcher(processor))
        guard = None if tested or has_prompt else self._guard_for(layer, site, kind)
        is_the_plans = tested and is_listed(processor, self._plan)
        processor._ringlet = _Service(
            site, member, redirected, kind, own_member, is_the_plans, guard, has_prompt
        )
        crosses = self._parallel and site.queries and not site.sharded
        if redirected or guard or crosses:
            processor.__class__ = redirecting(processor.__class__)
            internals.skip_alike(kind, processor.__class__)
        if internals.uses_dispatcher(processor):
            internals.set_backend(processor, internals.NATIVE if redirected else member)
            internals.set_config(processor, None if redirected else site)
        self._served.append(processor)

    def _guard_for(self, layer: nn.Module, site: Site, kind: type) -> ProcessorGuard | None:
        """A plan that lists the class itself vouches for it."""
        if site.streams.mesh.size == 1 or not site.queries or kind in self._plan.processors:
            return None
        subject, joins = f"The processor {kind.__name__}", site.sharded and len(site.keys) > 1
        return ProcessorGuard(site.streams.layout, layer, subject, joins, kind.__name__ in _TESTED)


def _release(processor: Any) -> None:
    service = vars(processor).pop("_ringlet", None)
    if service is not None:
        internals.reset(processor, service.own_member)
        processor.__class__ = service.own_class
