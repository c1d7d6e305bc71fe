"""Launching the backward. All that doesn't depend on addresses is worked out once, and cached.

    preprocess  ->  pass over keys: dK, dV, and dQ by atomics  ->  postprocess dQ

Without atomics, a pass over queries takes the place of the postprocess.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ....common.host_time import Memo
from ....common.memory import strides_in
from ...common.call import Call
from ...common.sizes import Sizes, sizes_of
from ...common.tile_lists import differs_by_head
from ..panels import padded_width
from ..rowwise import ROWS_AT_ONCE
from ..variant import Variant
from . import arguments, bias, binaries, tables, tiling
from .arguments import for_tma, geometry, kind_of
from .launcher import Launcher, load_all

# The words at the start of the workspace. Each pass's tile queue has one, and the rest are padding,
# so that delta starts on a cache line.
_COUNTS = 32
_launches: Memo[Any, "BackwardLaunch"] = Memo()


def backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, call: Call
) -> tuple[Tensor, Tensor, Tensor]:
    device = q.get_device()
    if device != torch._C._cuda_getDevice():
        with torch.cuda.device(device):
            return backward(dout, q, k, v, out, lse, call)
    place = call.lo, call.hi, call.first_head, call.first_query, call.first_key
    key = device, q.dtype, q.shape, v.shape, place, kind_of(call)
    if (launch := _launches.get(key)) is None:
        launch = BackwardLaunch(q, v, call)
        load_all(f"hopper's backward, {q.dtype}, head sizes to {launch.width}", launch.launchers)
        _launches.keep(key, launch)
    dout, q, k, v, out = map(for_tma, (dout, q, k, v, out))
    return launch.run(dout, q, k, v, out, lse.contiguous(), call)


class _Gradient(NamedTuple):
    """How one of dq, dk and dv is stored."""

    layout: tuple[Any, Any, torch.dtype]  # its shape, strides and dtype
    fields: tuple[Any, ...]  # those of its `GlobalTensor`, after the address


class _Pass(NamedTuple):
    kernel: Launcher
    programs: int
    gradients: slice  # of dq, dk and dv
    span: int
    queue: tuple[int, ...]  # the fields of its `TileQueue`, after the count's address
    sizes: Sizes
    variant: Variant


class BackwardLaunch:
    """The kernels of one kind of backward, and their arguments but for addresses."""

    def __init__(self, q: Tensor, v: Tensor, call: Call) -> None:
        device, (batch, queries, heads, head_size) = q.get_device(), q.shape
        _, keys, kv_heads, value_size = v.shape
        widths = arguments.widths_for(head_size, value_size)
        variants = tiling.backward_variants(widths, call)
        variant = variants[0]
        self.width = width = variant.width
        self.extras = arguments.scalar_extras(call)
        self.has_tensors = bool(arguments.option_flags(call).keys() - {"softcap"})

        span = group = heads // kv_heads
        if differs_by_head(call):  # Each head has its own list of tiles.
            span = 1
        elif (
            group > 1 and not call.deterministic
        ):  # It depends on the heads, which Ulysses changes.
            sizes = sizes_of(q.shape, v.shape, call, by_keys=True)
            tiles = batch * kv_heads * arguments.tiles_in_head(sizes, variant)
            span = tiling.span_for(call, sizes, variant, tiles, arguments.usable_sms(device, call))
        self.parts = parts = group // span  # of dK and dV, to be summed
        dtype = torch.float32 if call.partial else q.dtype
        kv_dtype = dtype if parts == 1 else torch.float32
        self.gradients = [
            _gradient(call, q.shape, dtype, call.scale),
            _gradient(call, (batch, keys, kv_heads * parts, head_size), kv_dtype, call.scale),
            _gradient(
                call, (batch, keys, kv_heads * parts, value_size), kv_dtype, self.extras.rescale
            ),
        ]

        self.passes = [self._pass(q, v, call, each, span) for each in variants]

        skew = arguments.skew(call.first_query, variant)
        padded = -(-(queries + skew) // variant.columns) * variant.columns
        self.padded_rows = batch * heads * padded
        of_preprocess = padded_width.fn(widths[1]), width * variant.adds_dq
        self.preprocess = binaries.backward_preprocess(device, q.dtype, *of_preprocess)
        self.preprocess_programs = self.padded_rows // ROWS_AT_ONCE.value
        self.preprocess_sizes = heads, queries, padded, *of_preprocess
        self.launchers = [self.preprocess, *(each.kernel for each in self.passes)]
        for each in self.passes:
            self.launchers += tables.launchers_for(device, call, each.variant)

        # One allocation holds the counts, then delta, then dQ's spare parts and its accumulator.
        self.workspace_size = -(-(_COUNTS + batch * heads * queries) // 128) * 128
        self.postprocess, self.dq_accum_at = None, 0
        if variant.adds_dq:
            self.workspace_size += arguments.sm_count(device) * variant.columns * width
            self.dq_accum_at = 4 * self.workspace_size
            self.workspace_size += self.padded_rows * width
            self.postprocess = binaries.backward_postprocess(device, dtype, width)
            self.postprocess_sizes = heads, queries, padded, skew, width
            self.launchers.append(self.postprocess)

    def _pass(self, q: Tensor, v: Tensor, call: Call, variant: Variant, span: int) -> _Pass:
        device, by_keys = q.get_device(), variant.rows_are_keys
        gradients = slice(1 + variant.skips_dk, 3 - variant.skips_dv) if by_keys else slice(0, 1)
        span = span if by_keys else 1
        sizes = sizes_of(q.shape, v.shape, call, by_keys)
        heads = sizes.heads // span
        tiles = len(q) * heads * arguments.tiles_in_head(sizes, variant)
        streamed = span * (4 + 4 * variant.adds_dq) if by_keys else 4 / sizes.group  # bytes
        section = arguments.section_for(call, streamed * self.width * sizes.columns)
        sms = arguments.usable_sms(device, call)
        section = max(section, tiling.heads_to_spread(sizes, variant, span, sms))
        kernel = binaries.backward(
            device, q.dtype, self.gradients[gradients.start].layout[2], variant
        )
        programs = min(tiles, sms)
        return _Pass(kernel, programs, gradients, span, (tiles, heads, section, 1), sizes, variant)

    def run(
        self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, call: Call
    ) -> tuple[Tensor, Tensor, Tensor]:
        workspace = arguments.allocate((self.workspace_size,), (1,), torch.float32)
        counts_at, value_size = workspace.data_ptr(), v.shape[3]
        statistics = lse.data_ptr(), counts_at + 4 * _COUNTS
        dq_accum_at = counts_at + self.dq_accum_at
        self.preprocess.launch(
            self.preprocess_programs,
            (out.data_ptr(), *geometry(out.stride(), value_size), 1.0),
            (dout.data_ptr(), *geometry(dout.stride(), value_size), 1.0),
            *(statistics, dq_accum_at, counts_at, *self.preprocess_sizes),
        )
        of_q, of_k, of_v = self.gradients
        dq, dk, dv = [arguments.allocate(*each.layout) for each in self.gradients]
        stored = (
            (dq.data_ptr(), *of_q.fields),
            (dk.data_ptr(), *of_k.fields),
            (dv.data_ptr(), *of_v.fields),
        )
        for number, (kernel, programs, gradients, span, queue, sizes, variant) in enumerate(
            self.passes
        ):
            tensor_maps: list[Any] = []
            for index, x in enumerate(
                (k, v, q, dout) if variant.rows_are_keys else (q, dout, k, v)
            ):
                tensor_maps += kernel.tensor_map(index, x.data_ptr(), x.shape, x.stride())
            extras = self.extras
            if self.has_tensors:
                extras = arguments.with_tensors(extras, call, sizes, variant)
            of_bias: tuple[Any, ...] = (None,)
            if variant.bias:
                _kept, of_bias = bias.tensor_map(kernel, 4, call, variant, len(q), sizes.heads)
            kernel.launch(
                *(programs, *tensor_maps, statistics, stored[gradients], dq_accum_at, span),
                *((counts_at + 4 * number, *queue), sizes, extras, *of_bias, variant),
            )
        if self.postprocess:
            programs = self.padded_rows // 64
            self.postprocess.launch(programs, dq_accum_at, stored[0], *self.postprocess_sizes)
        if self.parts > 1:
            dk, dv = (x.unflatten(2, (-1, self.parts)).sum(3) for x in (dk, dv))
        return dq, dk, dv


def _gradient(call: Call, shape: Any, dtype: torch.dtype, factor: float) -> _Gradient:
    strides = strides_in(call.memory_order, shape)
    return _Gradient((tuple(shape), strides, dtype), (*geometry(strides, shape[3]), factor))
