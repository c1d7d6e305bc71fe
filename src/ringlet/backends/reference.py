"""Plain PyTorch, a tile at a time: every option, on any device, in linear memory."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ..common.memory import broadcast_part, part, wide
from ..kernels.common.call import Call
from ..masks.band import Block
from ..masks.block_sparse import kept_blocks, kept_tokens, shown_pairs
from .contract import FEATURES, Backend, Gradients

_TILE = 512


class Reference(Backend):
    name = "reference"
    tested_on = "a CPU and an H100"
    features = frozenset(FEATURES)
    takes_tables = True

    def accepts(self, block: Block) -> bool:
        return True

    def forward(self, q: Tensor, k: Tensor, v: Tensor, call: Call) -> tuple[Tensor, Tensor]:
        with torch.autocast(q.device.type, enabled=False):
            return _Tiles(q, k, v, call).forward()

    def backward(
        self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, call: Call
    ) -> Gradients:
        with torch.autocast(q.device.type, enabled=False):
            return _Tiles(q, k, v, call).backward(dout, out, lse)


class _Tiles:
    """One call. A tile is [batch, heads, tokens, size], with k and v repeated for each head."""

    def __init__(self, q: Tensor, k: Tensor, v: Tensor, call: Call) -> None:
        self.q, self.k, self.v, self.call = q, k, v, call
        self.dtype = wide(q.dtype)
        self.key_bounds = None
        # Padding may hold NaN, and a weight of 0 wouldn't hide that, so padding is read as zeros.
        self.real_queries, self.real_keys = None, call.key_mask
        if call.packing is not None:
            self.key_bounds = call.packing.key_bounds(call.first_query, q.shape[1]) - call.first_key
            self.real_queries = self.key_bounds.diff(dim=0) > 0
            seen = call.packing.query_bounds(call.first_key, k.shape[1]).diff(dim=0) > 0
            self.real_keys = seen if call.key_mask is None else seen & call.key_mask

    def forward(self) -> tuple[Tensor, Tensor]:
        batch, queries, heads, _ = self.q.shape
        out = self.q.new_zeros((batch, queries, heads, self.v.shape[3]), dtype=self.dtype)
        top = out.new_full((batch, heads, queries, 1), torch.finfo(self.dtype).min)
        total = torch.zeros_like(top)
        for block in self._blocks():
            q, k, v = self._load_qkv(block)
            scores = self._mask(self._logits(q, k), block)
            old_top, old_total = part(top, 2, block.queries), part(total, 2, block.queries)
            new_top = torch.maximum(old_top, scores.amax(3, keepdim=True))
            weights = scores.sub_(new_top).exp_()
            carried = old_total * (old_top - new_top).exp()
            new_total = carried + weights.sum(3, keepdim=True)
            # `out` stays normalised, so that it can't overflow unless the answer does.
            share = torch.where(new_total == 0, 0.0, new_total.reciprocal())
            weights.mul_(share).mul_(self._dropout(block))
            part(out, 1, block.queries).transpose(1, 2).mul_(carried * share).add_(weights @ v)
            old_top.copy_(new_top)
            old_total.copy_(new_total)
        return out, (top + total.log()).squeeze(3)

    def backward(self, dout: Tensor, out: Tensor, lse: Tensor) -> Gradients:
        call = self.call
        dq, dk, dv = (x.new_zeros(x.shape, dtype=self.dtype) for x in (self.q, self.k, self.v))
        for block in self._blocks():
            q, k, v = self._load_qkv(block)
            d_rows, rows = (self._load(x, block.queries, self.real_queries) for x in (dout, out))
            logits = self._logits(q, k)
            slope = 1 - (logits / call.softcap).square() if call.softcap else 1.0
            weights = self._mask(logits, block).sub_(part(lse, 2, block.queries)[..., None]).exp_()
            dropout = self._dropout(block)
            d_weights = (d_rows @ v.mT).mul_(dropout)
            d_scores = d_weights.sub_((d_rows * rows).sum(3, keepdim=True)).mul_(weights)
            if call.mask_grad is not None:
                d_mask = _mask_tile(call.mask_grad, block)
                d_mask += d_scores.sum_to_size(d_mask.shape)
            d_scores *= slope * call.scale
            _add(dq, block.queries, d_scores @ k)
            _add(dk, block.keys, d_scores.mT @ q)
            _add(dv, block.keys, weights.mul_(dropout).mT @ d_rows)
        return dq, dk, dv

    def _blocks(self) -> Iterator[Block]:
        queries, keys = range(self.q.shape[1]), range(self.k.shape[1])
        lo = -len(queries) if self.call.lo is None else self.call.lo
        hi = len(keys) if self.call.hi is None else self.call.hi
        whole = Block(queries, keys, lo, hi)
        for top in queries[::_TILE]:
            rows = queries[top : top + _TILE]
            if not (strip := whole.clip(rows, self._keys_near(rows))):
                continue
            for left in strip.keys[::_TILE]:
                block = strip.clip(rows, keys[left : left + _TILE])
                if block and not self._known_hidden(block):
                    yield block

    def _keys_near(self, queries: range) -> range:
        """Those of these queries' packed sequences. Only a CPU can tell without waiting."""
        if self.key_bounds is None or not self.q.is_cpu:
            return range(self.k.shape[1])
        first, stop = part(self.key_bounds, 1, queries)
        return range(int(first.min()), int(stop.max()))

    def _known_hidden(self, block: Block) -> bool:
        if not self.q.is_cpu:  # Reading a mask would stall the device, and break a graph capture.
            return False
        if (mask := self.call.block_mask) and not kept_blocks(mask, *self._global(block)).any():
            return True
        if self.key_bounds is not None:
            first, stop = part(self.key_bounds, 1, block.queries)
            if not ((first < block.keys.stop) & (stop > block.keys.start)).any():
                return True
        return self.real_keys is not None and not part(self.real_keys, 1, block.keys).any()

    def _global(self, block: Block) -> tuple[range, range]:
        moved = block.moved(self.call.first_query, self.call.first_key)
        return moved.queries, moved.keys

    def _load(self, x: Tensor, tokens: range, real: Tensor | None) -> Tensor:
        tile = part(x, 1, tokens).to(self.dtype)
        if real is not None:
            tile = tile.where(part(real, 1, tokens)[:, :, None, None], 0)
        return tile.transpose(1, 2).repeat_interleave(self.q.shape[2] // x.shape[2], 1)

    def _load_qkv(self, block: Block) -> tuple[Tensor, Tensor, Tensor]:
        k, v = (self._load(x, block.keys, self.real_keys) for x in (self.k, self.v))
        return self._load(self.q, block.queries, self.real_queries), k, v

    def _logits(self, q: Tensor, k: Tensor) -> Tensor:
        logits = (q @ k.mT).mul_(self.call.scale)
        cap = self.call.softcap
        return logits.div_(cap).tanh_().mul_(cap) if cap else logits

    def _mask(self, scores: Tensor, block: Block) -> Tensor:
        call, hidden = self.call, []
        queries, keys = (torch.arange(r.start, r.stop, device=scores.device) for r in block[:2])
        if not block.is_full:
            offsets = keys - queries[:, None]
            hidden.append((offsets < block.lo) | (offsets > block.hi))
        if self.key_bounds is not None:
            first, stop = part(self.key_bounds, 1, block.queries)[:, :, None]
            hidden.append((keys < first) | (keys >= stop))
        if call.key_mask is not None:
            hidden.append(~part(call.key_mask, 1, block.keys)[:, None, None])
        if call.block_mask is not None:
            hidden.append(~kept_tokens(call.block_mask, *self._global(block)))
        if call.partial_blocks is not None:
            hidden.append(~shown_pairs(call.partial_blocks, *self._global(block)))
        if call.mask is not None and call.mask.dtype == torch.bool:
            hidden.append(~_mask_tile(call.mask, block))
        elif call.mask is not None:
            scores += _mask_tile(call.mask, block)
        for where in hidden:
            scores.masked_fill_(where, -torch.inf)
        return scores

    def _dropout(self, block: Block) -> Tensor | float:
        """The factor on each weight."""
        call = self.call
        if call.dropout is None:
            return 1.0
        batch, _, heads, _ = self.q.shape
        own_heads = range(call.first_head, call.first_head + heads)
        keep = call.dropout.keep(batch, own_heads, *self._global(block))
        return keep.to(self.dtype) * call.dropout.rescale


def _mask_tile(mask: Tensor, block: Block) -> Tensor:
    return broadcast_part(broadcast_part(mask, 2, block.queries), 3, block.keys)


def _add(gradient: Tensor, tokens: range, tile: Tensor) -> None:
    per_head = tile.unflatten(1, (gradient.shape[2], -1)).sum(2)
    part(gradient, 1, tokens).add_(per_head.transpose(1, 2))
