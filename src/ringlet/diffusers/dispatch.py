"""Ringlet's attention, as a function for diffusers' dispatcher."""

import functools
from typing import Any

import torch
from torch import Tensor

from ..backends.registry import canonical
from ..common.errors import UnsupportedError
from ..dispatch.arguments import Settings, quantize_mode
from ..dispatch.calls import run
from ..dispatch.sdpa import as_key_mask
from ..dispatch.sdpa_watchers import watchers
from ..execution.inputs import Inputs
from ..parallel.sharding import Sharding
from . import internals
from .plans.model_plan import INFERRED
from .streams import Streams, key_mask_of
from .watchers import PARAMETERS, Arguments, Style, as_held, show, show_shards, show_whole

QUANTIZED = ", quantized "  # in the name of a member
_SETTINGS: dict[Any, Settings] = {}  # by member


class Site:
    """What some attention layers attend to. Their processors pass it on as `_parallel_config`."""

    def __init__(
        self, streams: Streams, queries: tuple[str, ...], keys: tuple[str, ...], sharded: bool
    ) -> None:
        self.streams, self.queries, self.keys, self.sharded = streams, queries, keys, sharded
        self.routing: Any = None  # while its layers are sparse: see Note [Sparse steps]

    def key_sharding(self, key: Tensor) -> Sharding | None:
        return self.streams.sharding(self.keys, key, 1) if self.sharded else None


def member_for(name: str, quantize: bool | str = False) -> Any:
    """What a processor must hold to run on this backend."""
    name, mode = canonical(name), quantize_mode(quantize)
    attend = functools.partial(_attend, backend=name, quantize=quantize)
    label = f"{name}{QUANTIZED}{mode}" if mode else name
    member = internals.add_backend(label, attend, rebuild=(member_for, (name, quantize)))
    _SETTINGS[member] = Settings(top_left=True, quantize=quantize, backend=name)
    return member


def settings_of(member: Any) -> Settings:
    """Those of torch's attention, on the backend that one of our members picks."""
    return _SETTINGS[member]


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
    style: Style = (0, PARAMETERS),  # that of diffusers' native backend
    *,
    backend: str,
    quantize: bool | str,
) -> Any:
    site = _parallel_config
    if site is not None and site.streams.layout.in_trial:  # Attention then mixes nothing.
        return query + key + value if _are_alike(site, query, key, value) else query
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
        if key.shape[1] != sharding.local_length and site.keys != (INFERRED,):
            raise _other_keys(site, key.shape[1], sharding.local_length)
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
    given = Inputs(query, key, value, mask, key_mask=key_mask)
    if site is not None and site.routing is not None:
        settings = site.routing.settings(site, given, settings)
    if watchers() and not return_lse:
        return _attend_watched(given, settings, site, shardings, style).transpose(1, 2)
    out, lse = run(given, settings, shardings)
    return (out, lse.transpose(1, 2)) if return_lse else out


def _attend_watched(
    given: Inputs, settings: Settings, site: Site | None, shardings: Any, style: Style
) -> Tensor:
    """See Note [Watchers]. The result has its heads first, as torch's has."""
    q, k, v = (x.transpose(1, 2) for x in given[:3])
    options = settings.dropout_p, settings.causal, settings.scale, q.shape[1] != k.shape[1]
    named = dict(zip(PARAMETERS, (q, k, v, _one_mask(given), *options), strict=True))
    attend = functools.partial(_attend_as_torch, settings)
    on_shards = functools.partial(attend, shardings=shardings)
    if site is None or not site.queries or site.streams.mesh.size == 1:
        return show(on_shards, named, style)
    if site.queries == site.keys and internals.only_returns_values(watchers()[0]):
        return show(on_shards, named, style)
    if site.keys == (INFERRED,) or site.streams.is_padded((*site.queries, *site.keys)):
        return show_shards(on_shards, named, style)
    queries = site.streams.sharding(site.queries, q, 2)
    if site.sharded:
        return show_whole(attend, named, style, queries, site.key_sharding(given.k))
    return show_whole(attend, named, style, as_held(site.streams.mesh, queries, q), None)


def _one_mask(given: Inputs) -> Tensor | None:
    if given.key_mask is None:
        return given.mask
    visible = given.key_mask[:, None, None]
    if given.mask is None:
        return visible
    hidden = False if given.mask.dtype == torch.bool else -torch.inf
    return torch.where(visible, given.mask, hidden)


def _attend_as_torch(settings: Settings, passed: Arguments, shardings: Any) -> Tensor:
    q, k, v = (passed[name].transpose(1, 2) for name in PARAMETERS[:3])
    keys = shardings[1] if isinstance(shardings, tuple) else shardings
    mask, key_mask = as_key_mask(passed.get("attn_mask"), keys.length if keys else k.shape[1])
    settings = settings._replace(
        scale=passed.get("scale"),
        causal=bool(passed.get("is_causal")),
        dropout_p=passed.get("dropout_p", 0.0),
    )
    return run(Inputs(q, k, v, mask, key_mask=key_mask), settings, shardings)[0].transpose(1, 2)


def _are_alike(site: Site, query: Tensor, key: Tensor, value: Tensor) -> bool:
    return site.queries == site.keys and query.shape == key.shape == value.shape


def _other_keys(site: Site, count: int, expected: int) -> UnsupportedError:
    return UnsupportedError(
        f"A processor attends to {count} keys, where this rank's shard of "
        f"{' + '.join(site.keys)!r} has {expected}. Ringlet can't shard one that attends to "
        "anything but its layer's streams. Correct the plan's `attention`, or run this model on "
        "one device."
    )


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
