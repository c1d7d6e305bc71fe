"""Ascend's fused attention. Its masks are True where hidden."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...common.memory import broadcast_part, part, zeroed
from ...kernels.common.call import Call
from ...masks.band import Block
from ..contract import Gradients, why_not_deterministic, why_not_value_size
from ..problem import Problem
from .sources import Package
from .vendor import Vendor, on_inputs_device

_FULL_MASK, _CAUSAL, _BAND = 1, 3, 4  # values of `sparse_mode`
_OPEN = 2**31 - 1
_ROWS = 2048  # queries in one dense mask, which keeps memory linear
_LONGEST = 10**6  # queries or keys in one call: the vendor's limit is "1M"


class _Part(NamedTuple):
    """One call of the vendor's."""

    queries: range
    keys: range
    options: dict[str, Any]
    empty: Tensor | None = None  # bool [batch, queries, heads], with any of size 1
    unseen: Tensor | None = None  # the same for keys

    def is_all_of(self, q: Tensor, k: Tensor) -> bool:
        lengths = len(self.queries), len(self.keys)
        return self.empty is None and lengths == (q.shape[1], k.shape[1])


class Npu(Vendor):
    name = "npu"
    features = frozenset(
        {"causal", "window", "key_mask", "mask", "packed", "deterministic", "backward"}
    )
    device_type = "npu"
    dtypes = (torch.float16, torch.bfloat16, torch.float32)
    source = Package(
        ("torch_npu",), "install Ascend's CANN toolkit, and the torch-npu of torch's minor version"
    )

    def why_not(self, problem: Problem) -> str | None:
        if problem.additive_mask:
            return "it takes a bool mask, not one to add"
        if problem.heads > 256 or problem.head_size > 768:
            return "it takes up to 256 heads, of sizes up to 768"
        own = super().why_not(problem)
        return own or why_not_value_size(problem) or why_not_deterministic(problem)

    def accepts(self, block: Block) -> bool:
        return True

    @on_inputs_device
    def forward(self, q: Tensor, k: Tensor, v: Tensor, call: Call) -> tuple[Tensor, Tensor]:
        out = lse = None
        merges = k.shape[1] > _LONGEST  # If not, no two parts share a query.
        for each in _parts(q, k, call):
            own, highest, total, *_ = self.module.npu_fusion_attention(
                *_rows(each, [q], [k, v]), q.shape[2], "BSND", scale=call.scale, **each.options
            )
            own_lse = highest[..., 0] + total[..., 0].log()
            if each.is_all_of(q, k):
                return own, own_lse
            if out is None or lse is None:
                out, lse = _nothing_seen(q, torch.float32 if merges else q.dtype)
            if each.empty is not None:
                own = zeroed(own, each.empty)
                own_lse = own_lse.masked_fill(each.empty.mT, -torch.inf)
            rows, rows_lse = part(out, 1, each.queries), part(lse, 2, each.queries)
            if merges:
                share = (own_lse - rows_lse).nan_to_num().sigmoid().mT[..., None]
                own, own_lse = rows.lerp(own.float(), share), rows_lse.logaddexp(own_lse)
            rows.copy_(own)
            rows_lse.copy_(own_lse)
        return _nothing_seen(q, q.dtype) if out is None or lse is None else (out, lse)

    @on_inputs_device
    def backward(
        self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, call: Call
    ) -> Gradients:
        sums: list[Tensor] = []
        for each in _parts(q, k, call):
            own_dout, own_out, *qkv = _rows(each, [dout, out, q], [k, v])
            # The weights are exp(score - max) / sum. A row that sees nothing here must get zeros.
            highest = part(lse, 2, each.queries)
            if each.empty is not None:
                highest = highest.masked_fill(each.empty.mT, torch.inf)
            highest = highest.clamp(max=1e30)[..., None].repeat(1, 1, 1, 8)
            dq, dk, dv, *_ = self.module.npu_fusion_attention_grad(
                *(*qkv, own_dout, q.shape[2], "BSND"),
                softmax_max=highest,
                softmax_sum=torch.ones_like(highest),
                attention_in=own_out,
                scale_value=call.scale,
                **each.options,
            )
            if each.is_all_of(q, k):
                return dq, dk, dv
            sums = sums or _no_gradients(q, k, v)
            for total, tokens, x in zip(
                sums, (each.queries, each.keys, each.keys), (dq, dk, dv), strict=True
            ):
                part(total, 1, tokens).add_(x)
        dq, dk, dv = sums or _no_gradients(q, k, v)
        return dq, dk, dv


def _nothing_seen(q: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    lse = q.new_full((len(q), q.shape[2], q.shape[1]), -torch.inf, dtype=torch.float32)
    return q.new_zeros(q.shape, dtype=dtype), lse


def _no_gradients(*tensors: Tensor) -> list[Tensor]:
    return [x.new_zeros(x.shape, dtype=torch.float32) for x in tensors]


def _rows(each: _Part, like_q: list[Tensor], like_k: list[Tensor]) -> list[Tensor]:
    """A part's rows of these tensors. Padding may hold NaN, so it is cleared."""
    sides = (like_q, each.queries, each.empty), (like_k, each.keys, each.unseen)
    return [
        part(x, 1, tokens).contiguous() if unused is None else zeroed(part(x, 1, tokens), unused)
        for tensors, tokens, unused in sides
        for x in tensors
    ]


@functools.cache
def _triangle(device: torch.device) -> Tensor:
    """The mask that its causal and band modes require, whatever the lengths."""
    return torch.ones(2048, 2048, dtype=torch.bool, device=device).triu(1)


def _parts(q: Tensor, k: Tensor, call: Call) -> Iterator[_Part]:
    queries, keys = range(q.shape[1]), range(k.shape[1])
    if call.key_mask is not None or call.mask is not None or call.packing is not None:
        yield from _masked_parts(queries, keys, q, call)
        return
    lo = -len(queries) if call.lo is None else call.lo
    whole = Block(queries, keys, lo, len(keys) if call.hi is None else call.hi)
    for rectangle in itertools.product(_runs(queries, _LONGEST), _runs(keys, _LONGEST)):
        if block := whole.clip(*rectangle):
            yield _Part(block.queries, block.keys, _band_options(block, q.device))


def _runs(tokens: range, longest: int) -> list[range]:
    return [tokens[first : first + longest] for first in range(0, len(tokens), longest)]


def _band_options(block: Block, device: torch.device) -> dict[str, Any]:
    if block.is_full:
        return {}
    diagonal = block.keys.stop - block.queries.stop
    left = diagonal - block.lo if block.hides_earlier_keys else _OPEN
    right = block.hi - diagonal if block.hides_later_keys else _OPEN
    mode = _CAUSAL if (left, right) == (_OPEN, 0) else _BAND
    options = {"sparse_mode": mode, "pre_tockens": left, "next_tockens": right}
    return options | {"atten_mask": _triangle(device)}


def _masked_parts(queries: range, keys: range, q: Tensor, call: Call) -> Iterator[_Part]:
    """Runs of queries, each with a dense mask over only the keys that it can reach."""
    rows = torch.arange(len(queries), device=q.device)
    first = torch.zeros_like(rows) if call.lo is None else rows + call.lo
    stop = torch.full_like(rows, len(keys)) if call.hi is None else rows + call.hi + 1
    if call.packing is not None:
        bounds = call.packing.key_bounds(call.first_query, len(queries)) - call.first_key
        first, stop = first.maximum(bounds[0]), stop.minimum(bounds[1])
    first, stop = first.clamp(min=0), stop.clamp(max=len(keys))
    # This reads the device. The vendor's own packed mode needs its lengths on the host too.
    reach = torch.stack([first.where(first < stop, len(keys)), stop.where(first < stop, 0)]).cpu()

    def reached_by(own: range) -> range:
        return keys[int(part(reach[0], 0, own).min()) : int(part(reach[1], 0, own).max())]

    rectangles = [(a, b) for a in _runs(queries, _ROWS) for b in _runs(reached_by(a), _LONGEST)]
    for own, near in rectangles:
        columns = torch.arange(near.start, near.stop, device=q.device)
        hidden = (columns < part(first, 0, own)[:, None]) | (columns >= part(stop, 0, own)[:, None])
        hidden = hidden[None, None]
        if call.key_mask is not None:
            hidden = hidden | ~part(call.key_mask, 1, near)[:, None, None]
        if call.mask is not None:
            hidden = hidden | ~broadcast_part(broadcast_part(call.mask, 2, own), 3, near)
        if hidden.shape[1] > 1:  # It takes a mask for each head only with one for each batch entry.
            hidden = hidden.expand(len(q), -1, -1, -1).contiguous()
        empty, unseen = hidden.all(3), hidden.all(2).all(1)[..., None]
        hidden[..., 0] &= ~empty  # What it does with an empty row is undefined.
        yield _Part(own, near, {"sparse_mode": _FULL_MASK, "atten_mask": hidden}, empty.mT, unseen)
