"""Ringlet's attention, as a function for diffusers' dispatcher."""

import functools
from typing import Any

from torch import Tensor

from ..backends.registry import canonical
from ..common.errors import UnsupportedError
from ..dispatch.arguments import Settings, quantize_mode
from ..dispatch.calls import run
from ..dispatch.sdpa import as_key_mask
from ..execution.inputs import Inputs
from ..parallel.sharding import Sharding
from . import internals
from .plans.model_plan import INFERRED
from .streams import Streams, key_mask_of

QUANTIZED = ", quantized "  # in the name of a member


class Site:
    """What some attention layers attend to. Their processors pass it on as `_parallel_config`."""

    def __init__(
        self, streams: Streams, queries: tuple[str, ...], keys: tuple[str, ...], sharded: bool
    ) -> None:
        self.streams, self.queries, self.keys, self.sharded = streams, queries, keys, sharded

    def key_sharding(self, key: Tensor) -> Sharding | None:
        return self.streams.sharding(self.keys, key, 1) if self.sharded else None


def member_for(name: str, quantize: bool | str = False) -> Any:
    """What a processor must hold to run on this backend."""
    name, mode = canonical(name), quantize_mode(quantize)
    attend = functools.partial(_attend, backend=name, quantize=quantize)
    return internals.add_backend(f"{name}{QUANTIZED}{mode}" if mode else name, attend)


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
    _parallel_config: Site | None = None,
    *,
    backend: str,
    quantize: bool | str,
) -> Any:
    site = _parallel_config
    sharding = None if site is None else site.key_sharding(key)
    keys = key.shape[1] if sharding is None else sharding.length
    shardings = None
    if site is not None and sharding is not None:
        if site.keys == (INFERRED,):
            attn_mask = _mask_without_positions(site, sharding, attn_mask, is_causal)
        elif attn_mask is not None and attn_mask.shape[-1] == keys + key.shape[1]:
            attn_mask = attn_mask[..., :keys]  # `prepare_attention_mask` adds the shard's length.
        same = site.queries == site.keys != (INFERRED,)
        shardings = sharding if same else (site.streams.sharding(site.queries, query, 1), sharding)
    if attn_mask is not None and attn_mask.shape == (len(key), keys):
        attn_mask = attn_mask[:, None, None]  # diffusers reads such a mask as [batch, keys].
    mask, key_mask = as_key_mask(attn_mask, keys)
    padding = None if site is None else key_mask_of(site.streams.step, site.keys, keys)
    if padding is not None:
        padding = padding.to(key.device)  # Offloading moves the arguments only after the hooks.
        key_mask = padding if key_mask is None else key_mask & padding
    settings = Settings(
        scale=scale,
        causal=bool(is_causal),
        top_left=True,
        dropout_p=dropout_p,
        return_lse=bool(return_lse),
        quantize=quantize,
        backend=backend,
    )
    out, lse = run(Inputs(query, key, value, mask, key_mask=key_mask), settings, shardings)
    return (out, lse.transpose(1, 2)) if return_lse else out


def _mask_without_positions(site: Site, keys: Sharding, mask: Any, is_causal: bool) -> Any:
    """diffusers' plans don't say in which order streams join, so a mask must not depend on it."""
    one_stream = keys.length in site.streams.step.lengths.values() and len(keys._lengths) == 1
    of_keys = mask is not None and (mask.dim() == 2 or mask.shape[-2] == 1)
    is_shard = of_keys and mask.shape[-1] == keys.local_length
    if one_stream or ((mask is None or is_shard) and not is_causal):
        return keys.gather(mask, -1) if is_shard else mask
    raise UnsupportedError(
        "Attention has a mask over several streams, and a plan in diffusers' format doesn't give "
        "their order. Write a ringlet.diffusers.ModelPlan."
    )
