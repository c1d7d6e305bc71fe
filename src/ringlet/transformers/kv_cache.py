"""`shard_kv_cache`: each rank keeps the keys and values of some positions.

A prompt is sharded as any forward is, and each rank keeps those of its own tokens. Later tokens run
on every rank, and are dealt out in turn. Each rank attends to the keys that it keeps, and the
results are merged by their LSE.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from ..common.errors import UnsupportedError
from ..common.memory import wide
from ..dispatch.arguments import Settings
from ..dispatch.calls import run
from ..execution.inputs import Inputs
from ..parallel.mesh import Mesh
from ..parallel.sharding import Sharding, stack_over_ranks

_QUERIES_AT_A_TIME = 512  # Every rank's result for them is gathered, and a window has a mask.


class Kept(NamedTuple):
    keys: Tensor  # [batch, heads, tokens, size]
    values: Tensor
    positions: Tensor  # of those tokens, rising, on the CPU


class Step:
    """One forward's part in a cache. The layers of the cache and of the model share it."""

    def __init__(self, mesh: Mesh, earlier: int, tokens: int, sharding: Sharding | None) -> None:
        """Without a `sharding`, every rank has all the new tokens."""
        self.mesh, self.earlier, self.tokens = mesh, earlier, tokens
        self.own = slice((mesh.rank - earlier) % mesh.size, None, mesh.size)
        with torch.device("cpu"):
            self.positions = torch.arange(earlier, earlier + tokens)[self.own]
            if sharding is not None:
                self.own, self.positions = slice(None), sharding.positions
        self.before: Kept | None = None  # in the layer that has just been updated
        self._key_masks: dict[int, Tensor] = {}

    def attend(
        self, new: Inputs, key_mask: Tensor | None, settings: Settings, window: int | None
    ) -> Tensor:
        """For tokens that every rank has, as [batch, heads, tokens, size]. So is the result."""
        settings = settings._replace(quantize=False, return_lse=True)
        before, self.before = self.before, None
        own_mask = None if key_mask is None else key_mask[:, self.earlier :]
        out, lse = run(new._replace(key_mask=own_mask), settings)
        if before is None:
            return out
        settings, parts = settings._replace(causal=False, window=None), []
        for top in range(0, self.tokens, _QUERIES_AT_A_TIME):
            rows = slice(top, top + _QUERIES_AT_A_TIME)
            among_new = _joined(out[:, :, rows], lse[:, :, rows])
            q, first = new.q[:, :, rows], self.earlier + top
            found = self._attend_to_kept(q, first, before, key_mask, settings, window)
            share = _nothing_like(among_new) if found is None else found
            shares = stack_over_ranks(share, self.mesh)
            parts.append(_merged(torch.cat([shares, among_new[None]])))
        return torch.cat(parts, 2).to(out.dtype)

    def _attend_to_kept(
        self,
        q: Tensor,
        first: int,
        kept: Kept,
        key_mask: Tensor | None,
        settings: Settings,
        window: int | None,
    ) -> Tensor | None:
        """`first` is the position of the first query. None if this rank has no key for any."""
        if window:
            kept = _from(kept, first - window + 1)
        if not (count := len(kept.positions)):
            return None
        mask = None
        if window and q.shape[2] > 1:
            queries = torch.arange(first, first + q.shape[2], device=q.device)[:, None]
            mask = (kept.positions.to(q.device) > queries - window)[None, None]
        if key_mask is not None:
            if count not in self._key_masks:  # Layers with as many keys have the same ones.
                self._key_masks[count] = key_mask[:, kept.positions.to(key_mask.device)]
            key_mask = self._key_masks[count]
        return _joined(*run(Inputs(q, kept.keys, kept.values, mask, None, key_mask), settings))


def _joined(out: Tensor, lse: Tensor) -> Tensor:
    """So that both travel in one collective."""
    return torch.cat([out.to(wide(out.dtype)), lse[..., None]], 3)


def _nothing_like(joined: Tensor) -> Tensor:
    """It stays in the autograd graph, so that every rank's backward has the same collectives."""
    return torch.cat([joined[..., :-1] * 0, torch.full_like(joined[..., -1:], -torch.inf)], 3)


def _merged(results: Tensor) -> Tensor:
    """A query that sees no key has only zeros to weigh."""
    lse = results[..., -1:].clamp(min=torch.finfo(results.dtype).min)
    return (results[..., :-1] * lse.softmax(0)).sum(0)


def _from(kept: Kept, position: int) -> Kept:
    start = int(torch.searchsorted(kept.positions, position))
    return Kept(kept.keys[:, :, start:], kept.values[:, :, start:], kept.positions[start:])


class ShardedLayer(DynamicLayer):
    """Its `keys` and `values` are this rank's, and its length is that of the whole sequence."""

    supports_early_init = False

    def __init__(self, mesh: Mesh, window: int | None) -> None:
        super().__init__()
        self.mesh, self.is_sliding, self._window = mesh, window is not None, window
        self.step: Step | None = None  # until this forward has updated it
        self.record_past = False  # transformers' name: keep more than the window, for `crop`
        self.reset()

    def reset(self) -> None:
        self.keys: Any = None
        self.values: Any = None
        self.is_initialized, self._length, self._dropped = False, 0, 0
        self._positions = torch.empty(0, dtype=torch.int64, device="cpu")

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> Any:
        step, self.step = self.step, None
        if step is None:
            raise UnsupportedError(
                "This cache is sharded among ranks, and this call isn't. Pass it only to a model "
                "that has shard_kv_cache=True, or start a new cache."
            )
        if not self.is_initialized:
            self.keys, self.values = keys[:, :, :0], values[:, :, :0]
            self.device, self.dtype, self.is_initialized = keys.device, keys.dtype, True
        step.before = Kept(self.keys, self.values, self._positions) if self._length else None
        self.keys = torch.cat([self.keys, keys[:, :, step.own]], 2)
        self.values = torch.cat([self.values, values[:, :, step.own]], 2)
        self._positions = torch.cat([self._positions, step.positions])
        self._length += step.tokens
        if not self.record_past:
            self._keep_to_window()
        return keys, values

    def _keep_to_window(self) -> None:
        if self._window and self._length >= self._window:
            self._dropped = max(self._dropped, self._length - self._window + 1)
            kept = _from(Kept(self.keys, self.values, self._positions), self._dropped)
            self.keys, self.values, self._positions = (x.clone() for x in kept)

    def activate_past_recording(self, **kwargs: Any) -> None:
        self.record_past = True

    def crop(self, tokens: int) -> None:
        """Remove `-tokens` from the end. In older transformers, a positive number is a length."""
        length = min(tokens, self._length) if tokens > 0 else max(self._length + tokens, 0)
        if self._window and max(length - self._window + 1, 0) < self._dropped:
            raise UnsupportedError(
                f"A sharded cache of {self._length} tokens can't be cropped to {length}, as keys "
                "have left its window. Call its activate_past_recording() before they are added."
            )
        if self.is_initialized:
            stop = int(torch.searchsorted(self._positions, length))
            self.keys, self.values = self.keys[:, :, :stop], self.values[:, :, :stop]
            self._positions, self._length = self._positions[:stop], length
            self._keep_to_window()

    def get_seq_length(self) -> int:
        return self._length

    def get_max_length(self) -> int:
        return self._window or -1


def is_sharded(cache: Any) -> bool:
    return type(cache) is DynamicCache and any(isinstance(x, ShardedLayer) for x in cache.layers)


def sharded(cache: Any, config: Any, mesh: Mesh) -> Any:
    """An empty cache is sharded in place, since its owner may read it afterwards."""
    cache = DynamicCache(config=config) if cache is None else cache
    if is_sharded(cache):
        if cache.layers[0].mesh is not mesh:
            raise UnsupportedError(
                "This cache was sharded for other degrees than the model has now. Start a new one."
            )
        return cache
    kinds = {type(layer) for layer in cache.layers} - {DynamicLayer, DynamicSlidingWindowLayer}
    if type(cache) is not DynamicCache or kinds or cache.offloading or cache.get_seq_length():
        state = f"{'n offloaded' * cache.offloading} {type(cache).__name__}"
        raise UnsupportedError(
            f"The cache is a{state} with {int(cache.get_seq_length())} tokens, but shard_kv_cache "
            "is True, which needs an empty DynamicCache. Leave out the cache and "
            "cache_implementation, or pass a cache that this model has returned."
        )
    layers = cache.layers or DynamicCache(config=config).layers
    cache.layers = [ShardedLayer(mesh, getattr(x, "sliding_window", None)) for x in layers]
    for ours, theirs in zip(cache.layers, layers, strict=True):
        ours.record_past = getattr(theirs, "record_past", False)
    cache.layer_class_to_replicate = None
    return cache
