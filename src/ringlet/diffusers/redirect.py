"""Serving a processor that calls torch's attention, and not diffusers' dispatcher."""

import functools
from typing import Any

import torch.nn.functional as F
from diffusers.models.attention_dispatch import dispatch_attention_fn
from torch import Tensor

from ..common.errors import UnsupportedError
from ..dispatch.sdpa import TORCH_SDPA
from ..dispatch.sdpa_watchers import OwnMode, watchers
from . import internals
from .image_prompts import to_prompt
from .watchers import PARAMETERS, pass_on


@functools.cache
def redirecting(kind: Any) -> type:
    """A subclass whose calls of `scaled_dot_product_attention` go to Ringlet, where they must."""

    @functools.wraps(kind.__call__)  # diffusers passes only the arguments in the signature.
    def __call__(self: Any, *args: Any, **kwargs: Any) -> Any:
        service = self._ringlet
        if service.guard is not None:
            service.guard.before(self, args, kwargs)
        if service.redirected:
            return redirected(self, args, kwargs)
        if service.site.sharded or not (watchers() or service.site.streams.layout.in_trial):
            return kind.__call__(self, *args, **kwargs)
        # In cross-attention a processor may keep its site from the dispatcher. These two need it.
        internals.reset(self, internals.NATIVE)
        try:
            return redirected(self, args, kwargs)
        finally:
            internals.set_backend(self, service.member)
            internals.set_config(self, service.site)

    def redirected(self: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        mode = _Redirect(self._ringlet)
        mode.lift_patch()
        try:
            with mode:
                out = kind.__call__(self, *args, **kwargs)
        finally:
            mode.restore_patch()
        if not mode.has_attended:
            raise UnsupportedError(
                f"{kind.__name__} didn't call torch's scaled_dot_product_attention, so Ringlet "
                "can't reach its attention. Use a processor that does, and leave diffusers' "
                "global backend at 'native'."
            )
        return out

    def __new__(cls: type, *args: Any, **kwargs: Any) -> Any:
        """Loading an IP-Adapter makes new processors of the classes that it finds."""
        return kind(*args, **kwargs)

    def __reduce_ex__(self: Any, protocol: Any) -> Any:
        return _blank, (kind,), *kind.__reduce_ex__(self, 2)[2:]  # No module holds the subclass.

    methods = {"__call__": __call__, "__new__": __new__, "__reduce_ex__": __reduce_ex__}
    return type(kind.__name__, (kind,), methods)


def _blank(kind: Any) -> Any:
    internals.skip_alike(kind, redirecting(kind))
    return object.__new__(redirecting(kind))


class _Redirect(OwnMode):
    """A patch of torch's function would be called before any mode, and so on shards. It is lifted
    while the processor runs, and gets the call with the other watchers: see Note [Watchers].
    """

    def __init__(self, service: Any) -> None:
        super().__init__()
        self.service, self.has_attended = service, False
        function = F.scaled_dot_product_attention
        self._patch = None if function is TORCH_SDPA else function

    def lift_patch(self) -> None:
        if self._patch is not None:
            F.scaled_dot_product_attention = TORCH_SDPA

    def restore_patch(self) -> None:
        if self._patch is not None:
            F.scaled_dot_product_attention = self._patch

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not TORCH_SDPA:
            return pass_on(func, args, kwargs)
        self.restore_patch()
        out = self._attend(args, kwargs or {})
        self.has_attended = True
        self.lift_patch()
        return out

    def _attend(self, args: Any, kwargs: dict[str, Any]) -> Tensor:
        named = {**dict(zip(PARAMETERS, args, strict=False)), **kwargs}
        q, k, v = (named.pop(name).transpose(1, 2) for name in PARAMETERS[:3])
        mask = named.pop("attn_mask", None)
        if mask is not None and mask.dim() == 2:  # To torch, that is [queries, keys].
            mask = mask[None, None]
        named["attention_kwargs"] = {"style": (len(args), tuple(kwargs))}
        site, is_to_prompt = self.service.site, self.has_attended and self.service.has_prompt
        if is_to_prompt:
            site, k, v = to_prompt(self.service.own_class, site, q, k, v)
        route = {"backend": self.service.member, "parallel_config": site}
        out = dispatch_attention_fn(q, k, v, mask, **named, **route)
        return (out.contiguous() if is_to_prompt else out).transpose(1, 2)  # SD3 takes a view.
