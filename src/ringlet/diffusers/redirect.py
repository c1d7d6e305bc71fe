"""Serving a processor that calls torch's attention, and not diffusers' dispatcher."""

import functools
from typing import Any

import torch.nn.functional as F
from diffusers.models.attention_dispatch import dispatch_attention_fn
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..common.errors import UnsupportedError


@functools.cache
def redirecting(kind: Any) -> type:
    """A subclass whose calls of `scaled_dot_product_attention` go to Ringlet."""

    @functools.wraps(kind.__call__)  # diffusers passes only the arguments in the signature.
    def __call__(self: Any, *args: Any, **kwargs: Any) -> Any:
        mode = _Redirect(self._ringlet)
        with mode:
            out = kind.__call__(self, *args, **kwargs)
        if not mode.has_attended:
            raise UnsupportedError(
                f"{kind.__name__} didn't call torch's scaled_dot_product_attention, so Ringlet "
                "can't reach its attention. Use a processor that does, and leave diffusers' "
                "global backend at 'native'."
            )
        return out

    return type(kind.__name__, (kind,), {"__call__": __call__})


class _Redirect(TorchFunctionMode):
    def __init__(self, service: Any) -> None:
        super().__init__()
        self.service, self.has_attended = service, False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not F.scaled_dot_product_attention:
            return func(*args, **(kwargs or {}))
        self.has_attended = True
        return self._attend(*args, **(kwargs or {}))

    def _attend(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Any = None, *rest: Any, **named: Any
    ) -> Tensor:
        mask = named.pop("attn_mask", mask)
        if mask is not None and mask.dim() == 2:  # To torch, that is [queries, keys].
            mask = mask[None, None]
        q, k, v = (x.transpose(1, 2) for x in (query, key, value))
        route = {"backend": self.service.member, "parallel_config": self.service.site}
        return dispatch_attention_fn(q, k, v, mask, *rest, **named, **route).transpose(1, 2)
