"""Launching the backward kernel for keys, and unless that adds up dQ too, again for queries."""

import dataclasses
import math

import torch
from torch import Tensor

from .... import memory
from ...call import Call
from ...sizes import Sizes, sizes_of
from ..compat import starter
from ..registers import ROWS
from ..rowwise import ROWS_AT_ONCE
from ..tickets import Queue
from ..walk import Variant
from . import arguments, binaries
from .arguments import descriptor, result

# Storing a tile's gradients in fp32 and summing them later takes about this many steps.
_SUMMING_COST = 8


def variant_for(width: int, call: Call, by_keys: bool) -> Variant:
    """Steps are as wide as the registers allow, beside one sum or two."""
    busy = call.softcap is not None or call.dropout is not None
    columns = 64 if width == 256 or (width == 128 and (by_keys or busy)) else 128
    return Variant(
        width,
        groups=2,
        columns=columns,
        stages=2 if columns * width == 128 * 128 else 3,
        rows_are_keys=by_keys,
        adds_dq=by_keys and width < 256 and not call.deterministic,
        **dict.fromkeys(arguments.options_of(call), True),
    )


def _span(sizes: Sizes, variant: Variant, tiles: int, multiprocessors: int) -> int:
    """How many of a group's query heads one program sums. Fewer make more tiles to deal out."""
    steps = -(-sizes.columns // variant.columns)

    def duration(span: int) -> float:
        parts = sizes.group // span
        rounds = tiles * parts / multiprocessors
        # A band's walks are half as long on average, and the short ones fill the gaps.
        longest_walks = max(rounds / 2, 1) if arguments.is_banded(sizes) else math.ceil(rounds)
        return longest_walks * steps * span + (parts > 1) * rounds * _SUMMING_COST

    return min(
        (span for span in range(sizes.group, 0, -1) if sizes.group % span == 0), key=duration
    )


def backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, call: Call
) -> tuple[Tensor, Tensor, Tensor]:
    with torch.cuda.device(q.get_device()):
        dout, q, k, v, out = map(arguments.for_tma, (dout, q, k, v, out))
        return _Backward(dout, q, k, v, out, lse.contiguous(), call).run()


class _Backward:
    def __init__(
        self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, call: Call
    ) -> None:
        self.dout, self.q, self.k, self.v, self.out, self.call = dout, q, k, v, out, call
        self.device, self.width = q.get_device(), arguments.width_for(q.shape[3], v.shape[3])
        self.multiprocessors = arguments.usable_multiprocessors(self.device, call)
        self.dtype = torch.float32 if call.partial else q.dtype
        self.statistics = lse, torch.empty_like(lse)
        self.counts = q.new_empty(4, dtype=torch.int32)  # one for each launch's queue
        self.dq_sums: Tensor | int = 0

    def run(self) -> tuple[Tensor, Tensor, Tensor]:
        q, call, device, width = self.q, self.call, self.device, self.width
        batch, queries, heads, _ = q.shape
        variant = variant_for(width, call, by_keys=True)
        skew = arguments.skew(call.first_query, variant)
        padded = -(-(queries + skew) // variant.columns) * variant.columns
        rows = batch * heads * padded
        if variant.adds_dq:
            spare = arguments.multiprocessors(device) * ROWS.value**2  # see `shared_dq.add`
            self.dq_sums = q.new_empty(spare + rows * width, dtype=torch.float32)[spare:]
        before = binaries.before_backward(device, q.dtype, width, variant.adds_dq)
        starter(before, device, rows // ROWS_AT_ONCE.value)(
            *(result(self.out), result(self.dout), self.statistics, self.dq_sums, self.counts),
            *(heads, queries, padded, width, variant.adds_dq),
        )
        dk, dv = self._key_pass(variant)
        dq = memory.empty(q, q.shape, call.memory_order, self.dtype)
        if variant.adds_dq:
            starter(binaries.finish_dq(device, self.dtype, width), device, rows // 64)(
                self.dq_sums, result(dq, call.scale), heads, queries, padded, skew, width
            )
        else:
            self._launch(variant_for(width, call, by_keys=False), [dq], [call.scale], span=1)
        return dq, dk, dv

    def _key_pass(self, variant: Variant) -> list[Tensor]:
        batch, keys, kv_heads, _ = self.k.shape
        span = group = self.q.shape[2] // kv_heads
        # The span depends on the head count, which Ulysses changes.
        if group > 1 and not self.call.deterministic:
            sizes = sizes_of(self.q.shape, self.k.shape, self.call, by_keys=True)
            tiles = batch * kv_heads * arguments.tiles_in_head(sizes, variant)
            span = _span(sizes, variant, tiles, self.multiprocessors)
        parts = group // span
        dtype = self.dtype if parts == 1 else torch.float32
        gradients = [
            memory.empty(
                x, (batch, keys, kv_heads * parts, x.shape[3]), self.call.memory_order, dtype
            )
            for x in (self.k, self.v)
        ]
        factors = [self.call.scale, self.call.dropout.rescale if self.call.dropout else 1.0]
        if self.width < 256:
            self._launch(variant, gradients, factors, span)
        else:
            dk_alone = dataclasses.replace(variant, skips_dv=True)
            self._launch(dk_alone, gradients[:1], factors[:1], span)
            dv_alone = dataclasses.replace(variant, skips_dk=True)
            self._launch(dv_alone, gradients[1:], factors[1:], span)
        return gradients if parts == 1 else [x.unflatten(2, (-1, parts)).sum(3) for x in gradients]

    def _launch(
        self, variant: Variant, gradients: list[Tensor], factors: list[float], span: int
    ) -> None:
        call, by_keys = self.call, variant.rows_are_keys
        sizes = sizes_of(self.q.shape, self.k.shape, call, by_keys)
        extras = arguments.extras_for(call, sizes, variant)
        heads = sizes.heads // span
        tiles = len(self.q) * heads * arguments.tiles_in_head(sizes, variant)
        streamed_bytes = self.width * (
            span * (4 + 4 * variant.adds_dq) if by_keys else 4 / sizes.group
        )
        section = arguments.section_for(sizes, variant, streamed_bytes)
        count = self.counts.data_ptr() + (by_keys + variant.skips_dk) * self.counts.itemsize
        pairs = (
            [self.k, self.v, self.q, self.dout] if by_keys else [self.q, self.dout, self.k, self.v]
        )
        kernel = binaries.backward(self.device, self.q.dtype, gradients[0].dtype, variant)
        starter(kernel, self.device, min(tiles, self.multiprocessors))(
            *map(descriptor, pairs),
            self.statistics,
            tuple(map(result, gradients, factors)),
            self.dq_sums,
            span,
            Queue(count, tiles, heads, section, 1),
            sizes,
            extras,
            variant,
        )
