"""Ringlet's backends, as functions for diffusers' attention dispatcher."""

import functools
from typing import Any

from torch import Tensor

from ..arguments import normalize, quantize_mode
from ..backends.registry import canonical
from ..functional import run
from ..sdpa import as_key_mask
from . import internals


def member_for(name: str, quantize: bool | str = False) -> Any:
    """What a processor must hold to run on this backend."""
    name, mode = canonical(name), quantize_mode(quantize)
    attend = functools.partial(_attend, backend=name, quantize=quantize)
    return internals.add_backend(f"{name}, quantized {mode}" if mode else name, attend)


def as_ours(member: Any) -> Any:
    """Ringlet's counterpart of the backend that a processor holds."""
    return member if internals.is_ours(member) else member_for(internals.name_of(member))


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    return_lse: bool = False,
    _parallel_config: Any = None,
    *,
    backend: str,
    quantize: bool | str,
) -> Any:
    sharding = None if _parallel_config is None else _parallel_config.current_sharding()
    keys = key.shape[1] if sharding is None else sharding.length
    if attn_mask is not None and attn_mask.shape == (len(key), keys):
        attn_mask = attn_mask[:, None, None]  # diffusers reads such a mask as [batch, keys].
    mask, key_mask = as_key_mask(attn_mask, keys)
    inputs, options = normalize(
        query,
        key,
        value,
        layout="bshd",
        scale=scale,
        causal=is_causal,
        top_left=True,
        dropout_p=dropout_p,
        mask=mask,
        key_mask=key_mask,
        return_lse=return_lse,
        quantize=quantize,
        backend=backend,
        sharding=sharding,
    )
    out, lse = run(inputs, options)
    return (out, lse.transpose(1, 2)) if return_lse else out
