"""Dense masks and key masks, on torch's kernels, which take one additive bias and nothing else.

Note [Strips]
A bias with a row for each query can be far larger than the masks that it is made from. So it is
made, and the kernel is called, for a strip of queries at a time. A kernel aligns its causal mask
with a strip's corner, so in strips the diagonal becomes part of the bias.

Note [Absorbed rows]
Models hide keys with `finfo.min`, and all of a row may be that low in one block of a ring. The GPU
kernels multiply it by log2(e), which overflows, and then report an LSE of 0. So such a row is
raised until its top is 0, and its query is zeroed, since fp32 would have lost its scores anyway.
"""

import functools
from abc import abstractmethod
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ..common.memory import broadcast_part, part, wide, zeroed
from ..kernels.common.call import Call
from .contract import Backend, Gradients
from .problem import Problem

DENSE_MASKS = frozenset({"key_mask", "mask"})
_ABSORBING = -(2.0**24)  # Below this, fp32 can't tell scores apart that differ by 1.
_TILE = 128  # Strips are whole tiles of queries.


class BiasBackend(Backend):
    """Its kernel gets the masks as `call.mask`: contiguous, additive, with a column for each key.

    The kernel may return anything for a row that the bias hides.
    """

    key_multiple = 1  # Under a bias, hidden keys are appended to make a multiple of this.
    most_bias = 2**26  # entries in a strip
    overflows = True  # see Note [Absorbed rows]

    @abstractmethod
    def kernel_forward(self, q: Tensor, k: Tensor, v: Tensor, call: Call) -> tuple[Tensor, Tensor]:
        """The output and the LSE."""

    @abstractmethod
    def kernel_backward(
        self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, call: Call
    ) -> Sequence[Tensor]:
        """dq, dk and dv; and if there is a `call.mask_grad`, the gradient of every score."""

    def bias_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """The widest bias that the kernel adds to the scores of such input."""
        return dtype

    def why_not_mask(self, problem: Problem) -> str | None:
        widest, given = self.bias_dtype(problem.dtype), problem.mask_dtype
        if given is None or torch.promote_types(given, widest) == widest:
            return None
        return f"it would round mask from {given} to {widest}; pass it as that, or as torch.bool"

    def forward(self, q: Tensor, k: Tensor, v: Tensor, call: Call) -> tuple[Tensor, Tensor]:
        if call.mask is call.key_mask is None:
            return self.kernel_forward(q, k, v, call)
        may_overflow = self.overflows and _is_additive(call)
        padded, outs, lses = self._padded(k, v, call), [], []
        for rows, keys, strip in self._strips(q, k, call):
            own_k, own_v = (part(x, 1, keys) for x in padded)
            out, lse = self._forward_strip(part(q, 1, rows), own_k, own_v, strip, may_overflow)
            outs.append(out)
            lses.append(lse)
        return _joined(outs, 1), _joined(lses, 2)

    def _forward_strip(
        self, q: Tensor, k: Tensor, v: Tensor, call: Call, may_overflow: bool
    ) -> tuple[Tensor, Tensor]:
        bias, shift = call.mask, None
        assert bias is not None
        # [batch, heads, queries, 1], of which any may be broadcast
        top = bias.cummax(3)[0].mT[:, :, : q.shape[1]] if call.causal else bias.amax(3, True)
        is_empty = top == -torch.inf
        if may_overflow:
            is_absorbed = (top.float() < _ABSORBING) & ~is_empty
            q, shift = q.masked_fill(is_absorbed.transpose(1, 2), 0), top.where(is_absorbed, 0)
            call = Call(scale=call.scale, mask=bias - shift)
        out, lse = self.kernel_forward(q, k, v, call)
        lse = lse if shift is None else lse + shift[..., 0]
        out.masked_fill_(is_empty.transpose(1, 2), 0)
        return out, lse.masked_fill(is_empty[..., 0], -torch.inf)

    def backward(
        self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, call: Call
    ) -> Gradients:
        if call.mask is call.key_mask is None:
            dq, dk, dv = self.kernel_backward(dout, q, k, v, out, lse, call)
            return dq, dk, dv
        if self.overflows and _is_additive(call):  # Such an LSE is too coarse to give weights.
            lse = lse.masked_fill(lse < _ABSORBING, torch.inf)
        padded, dqs = self._padded(k, v, call), []
        sums: list[Tensor] = []
        for rows, keys, strip in self._strips(q, k, call):
            d_rows, own, results = (part(x, 1, rows) for x in (dout, q, out))
            own_k, own_v = (part(x, 1, keys) for x in padded)
            found = self.kernel_backward(
                d_rows, own, own_k, own_v, results, part(lse, 2, rows), strip
            )
            dqs.append(found[0])
            real = keys[: k.shape[1]]
            shares = [part(x, 1, real) for x in found[1:3]]
            if len(rows) == q.shape[1]:
                sums = shares
            else:
                sums = sums or [x.new_zeros(x.shape, dtype=wide(x.dtype)) for x in (k, v)]
                for total, share in zip(sums, shares, strict=True):
                    part(total, 1, real).add_(share)
            if call.mask_grad is not None:
                d_mask = broadcast_part(broadcast_part(call.mask_grad, 2, rows), 3, real)
                d_mask += part(found[3], 3, real).to(d_mask.dtype).sum_to_size(d_mask.shape)
        return _joined(dqs, 1), sums[0], sums[1]

    def _padded(self, k: Tensor, v: Tensor, call: Call) -> list[Tensor]:
        if call.key_mask is not None:  # Hidden keys may hold NaN, which adding -inf wouldn't hide.
            k, v = (zeroed(x, ~call.key_mask) for x in (k, v))
        extra = -k.shape[1] % self.key_multiple
        return [torch.nn.functional.pad(x, (0, 0, 0, 0, 0, extra)) if extra else x for x in (k, v)]

    def _strips(self, q: Tensor, k: Tensor, call: Call) -> Iterator[tuple[range, range, Call]]:
        """Each strip's queries, its keys with their padding, and the kernel's options."""
        batch, queries, heads, _ = q.shape
        key_mask = None if call.key_mask is None else call.key_mask[:, None, None]
        masks = [_compact(x) for x in (call.mask, key_mask) if x is not None]
        if call.mask_grad is None:
            batch, heads = (max(x.shape[dim] for x in masks) for dim in (0, 1))
        has_rows = masks[0].shape[2] > 1 or call.mask_grad is not None
        has_rows |= call.causal and _is_additive(call)  # Each row then has a top of its own.
        height = max(self.most_bias // (batch * heads * k.shape[1] * _TILE), 1) * _TILE
        height = height if has_rows else queries
        is_narrow = not _is_additive(call) or masks[0].dtype == q.dtype
        dtype = q.dtype if is_narrow else self.bias_dtype(q.dtype)
        for top in range(0, queries, height):
            rows = range(top, min(top + height, queries))
            keys = range(rows.stop if call.causal else k.shape[1])
            own = [broadcast_part(broadcast_part(x, 2, rows), 3, keys) for x in masks]
            if call.causal and has_rows:
                positions = torch.arange(rows.stop, device=q.device)
                own.append((positions <= positions[top:, None])[None, None])
            extra = -len(keys) % self.key_multiple
            bias = _as_bias(own, dtype, len(keys), extra)
            hi = None if has_rows else call.hi
            strip = Call(scale=call.scale, hi=hi, mask=bias, mask_grad=call.mask_grad)
            yield rows, range(len(keys) + extra), strip


def _is_additive(call: Call) -> bool:
    return call.mask is not None and call.mask.dtype != torch.bool


def _compact(mask: Tensor) -> Tensor:
    """Without the repeats of an expanded tensor."""
    if 0 not in mask.stride():
        return mask
    return mask[tuple(slice(None if stride else 1) for stride in mask.stride())]


def _as_bias(masks: list[Tensor], dtype: torch.dtype, keys: int, padding: int) -> Tensor:
    """Only the first of the masks may be additive."""
    first, shown = masks[0], [x for x in masks if x.dtype == torch.bool]
    bias = first.new_zeros((), dtype=dtype) if first.dtype == torch.bool else first.to(dtype)
    if shown:
        bias = bias.where(functools.reduce(torch.logical_and, shown), -torch.inf)
    bias = bias.expand(-1, -1, -1, keys)
    if padding:
        bias = torch.nn.functional.pad(bias, (0, padding), value=-torch.inf)
    return bias.contiguous()


def _joined(strips: list[Tensor], dim: int) -> Tensor:
    return strips[0] if len(strips) == 1 else torch.cat(strips, dim)
