"""Sharing a call of torch's attention whose q, k and v are whole on every rank."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import _get_current_function_mode_stack

from ...dispatch.arguments import Settings
from ...dispatch.calls import run
from ...dispatch.default_backend import use_backend
from ...dispatch.sdpa import TORCH_SDPA, as_key_mask, scaled_dot_product_attention
from ...dispatch.sdpa_watchers import OwnMode
from ...execution.inputs import Inputs
from ...parallel.mesh import Mesh
from ...parallel.placement import balanced_order
from ...parallel.sharding import Sharding
from ..watchers import PARAMETERS, modes_set_to, pass_on
from .shares import gains, replicate, split

_BATCH, _TOKENS, _HEADS = range(3)  # the dimensions of q, k and v
_IN_MASK = {_BATCH: 0, _HEADS: 1, _TOKENS: 2}


@contextlib.contextmanager
def sharing_attention(mesh: Callable[[], Mesh], settings: Settings) -> Iterator[None]:
    """Our mode lies beneath all others, so they see whole tensors, as does a patch of torch's.

    `mesh` is asked at each call, since a model that attends by itself hasn't yet begun its forward.
    """
    others = [x for x in _get_current_function_mode_stack() if not isinstance(x, _Share)]
    function: Any = F.scaled_dot_product_attention
    is_replaced = function is scaled_dot_product_attention
    if is_replaced:  # Ours would reach no mode.
        F.scaled_dot_product_attention = TORCH_SDPA
    try:
        with modes_set_to([_Share(mesh, settings), *others]):
            yield
    finally:
        if is_replaced:
            F.scaled_dot_product_attention = function


class _Share(OwnMode):
    def __init__(self, mesh: Callable[[], Mesh], settings: Settings) -> None:
        super().__init__()
        self._mesh, self._settings = mesh, settings

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not TORCH_SDPA:
            return pass_on(func, args, kwargs)
        named = {**dict(zip(PARAMETERS, args, strict=False)), **(kwargs or {})}
        query, mask = named["query"], named.get("attn_mask")
        if not _is_usual(query, named["key"], named["value"], mask, named.get("enable_gqa")):
            name = self._settings.backend
            with contextlib.nullcontext() if name == "auto" else use_backend(name):
                return scaled_dot_product_attention(**named)
        q, k, v = (_in_four(named[name]).transpose(1, 2) for name in PARAMETERS[:3])
        settings = self._settings._replace(
            scale=named.get("scale"),
            causal=bool(named.get("is_causal")),
            dropout_p=named.get("dropout_p", 0.0),
        )
        out = _attend(self._mesh(), q, k, v, None if mask is None else _in_four(mask), settings)
        out = out.transpose(1, 2)
        if q.stride(_TOKENS) < q.stride(_HEADS):  # Callers rely on the query's order, in `view`.
            out = out.contiguous()
        return out if query.dim() == 4 else out[0]


def _is_usual(query: Tensor, key: Tensor, value: Tensor, mask: Any, enable_gqa: Any) -> bool:
    """Whether q, k and v are plain, and don't broadcast against each other."""
    tensors = [x for x in (query, key, value, mask) if x is not None]
    if any([type(x) not in (Tensor, nn.Parameter) or x.is_nested for x in tensors]):
        return False
    if query.dim() not in (3, 4) or any([x.dim() > query.dim() for x in tensors]):
        return False
    if key.dim() != query.dim() or key.shape[:-1] != value.shape[:-1]:
        return False
    heads, kv_heads = query.shape[-3], key.shape[-3]
    are_grouped = heads == kv_heads or kv_heads == 1 or (enable_gqa and heads % kv_heads == 0)
    return query.shape[:-3] == key.shape[:-3] and bool(are_grouped)


def _in_four(x: Tensor) -> Tensor:
    return x if x.dim() == 4 else x[(None,) * (4 - x.dim())]


def _attend(mesh: Mesh, q: Tensor, k: Tensor, v: Tensor, mask: Any, settings: Settings) -> Tensor:
    batch, queries, heads, size = q.shape
    keys, rows = k.shape[_TOKENS], batch * queries * heads
    if not gains(mesh, 2 * rows * keys * (size + v.shape[3]), rows * v.shape[3], q):
        return _run(q, k, v, mask, settings)
    if settings.dropout_p:
        return _attend_on_shards(mesh, q, k, v, mask, settings)
    if heads % mesh.size == 0:
        if k.shape[_HEADS] % mesh.size:
            k, v = (x.repeat_interleave(heads // x.shape[_HEADS], _HEADS) for x in (k, v))
        dim = _HEADS
    elif batch % mesh.size == 0 or batch > max(queries, mesh.size):  # as in temporal attention
        dim = _BATCH
    elif settings.causal or queries < mesh.size:
        return _attend_on_shards(mesh, q, k, v, mask, settings)
    else:
        dim = _TOKENS

    sharding = Sharding(mesh, q.shape[dim])
    if dim == _TOKENS:
        k, v = replicate(mesh, k), replicate(mesh, v)
    else:
        k, v = (split(Sharding(mesh, x.shape[dim]), x, dim) for x in (k, v))
    if mask is not None and mask.shape[_IN_MASK[dim]] == 1:
        mask = replicate(mesh, mask)
    elif mask is not None:
        mask = split(sharding, mask, _IN_MASK[dim])
    return sharding.gather(_run(split(sharding, q, dim), k, v, mask, settings), dim)


def _attend_on_shards(
    mesh: Mesh, q: Tensor, k: Tensor, v: Tensor, mask: Any, settings: Settings
) -> Tensor:
    """Dropout and the causal mask depend on global positions, which the ring and Ulysses keep."""
    if min(q.shape[_TOKENS], k.shape[_TOKENS]) < mesh.size:
        return _run(q, k, v, mask, settings)
    order = balanced_order(mesh.ring.size, settings.causal, None)
    queries, keys = (Sharding(mesh, x.shape[_TOKENS], order) for x in (q, k))
    q, k, v = split(queries, q, _TOKENS), split(keys, k, _TOKENS), split(keys, v, _TOKENS)
    mask = None if mask is None else replicate(mesh, mask)
    return queries.gather(_run(q, k, v, mask, settings, (queries, keys)), _TOKENS)


def _run(q: Tensor, k: Tensor, v: Tensor, mask: Any, settings: Settings, sides: Any = None) -> Any:
    mask, key_mask = as_key_mask(mask, sides[1].length if sides else k.shape[_TOKENS])
    return run(Inputs(q, k, v, mask, key_mask=key_mask), settings, sides)[0]
