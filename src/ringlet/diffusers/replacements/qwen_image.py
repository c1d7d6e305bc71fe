"""Qwen-Image 2.1's processor, which cuts the sequence by position and keeps a K/V cache.

The cache holds whole sequences, as in one process, so it doesn't depend on the ranks that made it.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from ..dispatch import Site
from .dispatching import Dispatching, on_own_queries


class QwenImage21AttnProcessor(Dispatching):
    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        attention_mask: Any = None,
        rotary_emb: Tensor | None = None,
        layer_cache: Any = None,
        kv_cache_mode: str | None = None,
        cache_write_slice: slice | None = None,
        segments: list[tuple[int, int, bool]] | None = None,
        key_valid: Tensor | None = None,
    ) -> Tensor:
        heads = -1, attn.inner_dim // attn.heads
        q, k, v = (x(hidden_states).unflatten(-1, heads) for x in (attn.to_q, attn.to_k, attn.to_v))
        q = _rotate(attn.norm_q(q).to(v.dtype), rotary_emb)
        k = _rotate(attn.norm_k(k).to(v.dtype), rotary_emb)
        if segments is None:
            cache = layer_cache if kv_cache_mode == "cached" else None
            out = self._attend_after(cache, q, k, v, attention_mask)
        else:
            sharding = self.sharding_of(q)
            k, v = sharding.gather(torch.stack([k, v]), 2).unbind()
            if layer_cache is not None and cache_write_slice is not None:
                layer_cache.store(k[:, cache_write_slice].clone(), v[:, cache_write_slice].clone())
            attend = functools.partial(self._attend_by_segment, segments, k, v, key_valid)
            out = on_own_queries(attend, q, sharding)
        return attn.to_out[1](attn.to_out[0](out.flatten(2).type_as(q)))

    def _attend_after(self, cache: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any) -> Tensor:
        site = self._parallel_config
        if cache is not None:
            stored = cache.get()
            if site is not None and site.sharded:
                stored = [site.streams.split_cache("cache", x) for x in stored]
                site = Site(site.streams, site.queries, ("cache", *site.keys), True)
            k, v = torch.cat([stored[0], k], 1), torch.cat([stored[1], v], 1)
        return self.attend(q, k, v, mask, site)

    def _attend_by_segment(
        self, segments: Any, k: Tensor, v: Tensor, valid: Tensor | None, q: Tensor, offset: int
    ) -> Tensor:
        """A segment sees those before it. Within itself, text is causal and a picture isn't."""
        last = segments[-1][1] if segments else 0, k.shape[1], False
        outputs = []
        for start, stop, is_text in [*segments, last]:
            first, end = max(start, offset), min(stop, offset + q.shape[1])
            if first >= end:
                continue
            mask = None if valid is None else valid[:, None, None, :stop]
            if is_text:
                causal = q.new_ones(1, 1, end - first, stop, dtype=torch.bool).tril(first)
                mask = causal if mask is None else causal & mask
            queries = q[:, first - offset : end - offset]
            outputs.append(self.attend(queries, k[:, :stop], v[:, :stop], mask))
        return torch.cat(outputs, 1)


def _rotate(x: Tensor, angles: Tensor | None) -> Tensor:
    if angles is None:
        return x
    pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * angles[:, None]).flatten(3).type_as(x)
