"""Launching the forward. All that doesn't depend on addresses is worked out once, and cached."""

import dataclasses
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from ....common.host_time import Memo
from ....common.memory import strides_in
from ....quantization import FP8, TAIL
from ...common.call import Call
from ...common.sizes import sizes_of
from ..registers import ROWS
from ..stream_k_fixup import record_floats
from ..variant import Variant
from . import arguments, binaries, tables, tiling
from .arguments import geometry, kind_of
from .backward import BackwardLaunch
from .launcher import load_all

# A launch depends on the keys only through the number of steps, and a step has a multiple of this
# many. So a cache that grows by one key with each call finds the same launch.
_KEYS_IN_BLOCK = 64
_launches: Memo[Any, "_Launch"] = Memo()


class Earlier(NamedTuple):
    """Results over other keys, for the kernel to merge with its own."""

    out: Tensor | None  # fp32. None stands for keys whose values are 0, such as sinks.
    lse: Tensor  # fp32 [batch, heads, queries]. If there is an `out`, both are updated in place.


def forward(
    q: Tensor, k: Tensor, v: Tensor, call: Call, earlier: Earlier | None = None
) -> tuple[Tensor, Tensor]:
    """The output and the LSE. Beside a bf16 v, q and k may be FP8 or int8."""
    device = q.get_device()
    if device != torch._C._cuda_getDevice():
        with torch.cuda.device(device):
            return forward(q, k, v, call, earlier)
    _, keys, kv_heads, value_size = v.shape
    band = None
    if call.lo is not None or call.hi is not None:
        sizes = sizes_of(q.shape, v.shape, call, by_keys=False)
        band = -(-(sizes.hi - sizes.lo) // _KEYS_IN_BLOCK)
    blocks, merges = -(-keys // _KEYS_IN_BLOCK), earlier and earlier.out is not None
    key = device, q.dtype, q.shape, kv_heads, value_size, blocks, band, merges, kind_of(call)
    launch = _launches.get(key) or _launches.keep(key, _Launch(q, v, call, earlier, blocks, band))
    return launch.run(q, k, v, call, earlier)


class _Launch:
    """The kernels of one kind of forward, and their arguments but for addresses and lengths."""

    def __init__(
        self,
        q: Tensor,
        v: Tensor,
        call: Call,
        earlier: Earlier | None,
        key_blocks: int,
        band_blocks: int | None,
    ) -> None:
        device, (batch, queries, heads, head_size) = q.get_device(), q.shape
        kv_heads, value_size = v.shape[2:]
        self.out_shape = batch, queries, heads, value_size
        self.out_strides = strides_in(call.memory_order, self.out_shape)
        self.lse_shape = batch, heads, queries
        merges_out = earlier is not None and earlier.out is not None
        self.out_dtype = torch.float32 if call.partial or merges_out else v.dtype

        # With one query, the heads of a GQA group become the rows of one tile.
        reads_rows = arguments.is_banded(call) or call.packing or call.dropout or earlier
        self.packs_gqa = queries == 1 and heads > kv_heads and not reads_rows
        rows, heads = (heads // kv_heads, kv_heads) if self.packs_gqa else (queries, heads)
        self.q_shape, shape = (batch, rows, heads, head_size), (batch, rows, heads, value_size)
        order = "bhsd" if self.packs_gqa else call.memory_order
        self.out_geometry = geometry(strides_in(order, shape), value_size)

        keys = key_blocks * _KEYS_IN_BLOCK
        band = None if band_blocks is None else band_blocks * _KEYS_IN_BLOCK
        width = arguments.width_for(head_size - TAIL * (q.dtype == torch.int8), value_size)
        flags = arguments.option_flags(call)
        variant = Variant(
            width,
            *tiling.forward_tiling(
                width, rows, band and min(band, keys), bool(flags), q.itemsize == 1
            ),
            merges_lse=earlier is not None,
            merges_out=merges_out,
            fp8=q.dtype == FP8,
            int8=q.dtype == torch.int8,
            **flags,
        )
        self.variant, self.extras = variant, arguments.scalar_extras(call)
        self.has_tensors = variant.packed or variant.key_mask or variant.dropout
        self._divide(device, call, sizes_of(shape, v.shape, call, False), keys, band)

        # One allocation holds the scheduler's words, then any splits' results, then a spare LSE.
        row_count = batch * heads * rows
        self.parts_at = 4 * (-(-self.scheduler_words // 4) * 4)
        self.lse_parts_at = (
            self.parts_at + 4 * (self.splits > 1) * self.splits * row_count * value_size
        )
        self.spare_lse_at = self.lse_parts_at + 4 * (self.splits > 1) * self.splits * row_count
        self.workspace_size = self.spare_lse_at // 4 + row_count * (not call.wants_lse)

        kernel_dtype = torch.float32 if self.splits > 1 else self.out_dtype
        self.kernel = binaries.forward(device, q.dtype, kernel_dtype, self.variant)
        self.clear = binaries.clear_semaphores(device)
        launchers = [self.kernel, *tables.launchers_for(device, call, variant)]
        launchers += [self.clear] * bool(self.semaphores)
        if self.splits > 1:
            block = width, triton.next_power_of_2(self.splits)
            self.combine = binaries.combine_splits(device, self.out_dtype, *block)
            self.combine_sizes = heads, rows, self.splits, *block
            self.parts_geometry = geometry(strides_in("bshd", shape), value_size)
            self.row_count = row_count
            launchers.append(self.combine)
        if call.backward_follows:
            launchers += BackwardLaunch(q, v, call).launchers
        load_all(f"hopper, {q.dtype}, head sizes to {width}", launchers)

    def _divide(self, device: int, call: Call, sizes: Any, keys: int, band: int | None) -> None:
        """Choose the tile scheduler, and its arguments."""
        variant, sms = self.variant, arguments.usable_sms(device, call)
        tiles = self.q_shape[0] * sizes.heads * arguments.tiles_in_head(sizes, variant)
        reach = keys if band is None else min(keys, band + ROWS.value * variant.groups)
        steps = -(-reach // variant.columns)
        may_cut = not call.deterministic  # Cuts depend on the head count, which Ulysses changes.
        may_split = may_cut and not variant.merges_out
        self.splits = tiling.splits_for(tiles, steps, sms) if may_split else 1
        self.semaphores: tuple[int, int] | None = None  # how many to clear, and their stride
        if self.splits == 1 and band is None and not arguments.option_flags(call):
            self.variant = dataclasses.replace(variant, plain=True)
            self.programs, *order = tiling.stream_k(tiles, steps, sms, may_cut)
            records = self.programs * variant.groups if order[2] else 0
            record_words = record_floats.fn(ROWS.value, variant.width)
            self.scheduler_words = records * record_words
            if records:
                self.semaphores = records, record_words
        else:
            tiles *= self.splits
            section = arguments.section_for(call, 4 * variant.width / sizes.group * keys)
            self.programs, order = min(tiles, sms), [tiles, sizes.heads, section, self.splits]
            self.scheduler_words = 1 + tiles
            if tiles > self.programs:
                self.semaphores = 1, 0
        self.order = tuple(order)

    def run(
        self, q: Tensor, k: Tensor, v: Tensor, call: Call, earlier: Earlier | None
    ) -> tuple[Tensor, Tensor]:
        rows = q
        if self.packs_gqa:
            by_batch, _, by_head, last = q.stride()
            rows = q.as_strided(self.q_shape, (by_batch, by_head, by_head * self.q_shape[1], last))
        if not (tensor_maps := self.kernel.tensor_maps(rows, k, v)):
            q, k, v = map(arguments.for_tma, (q, k, v))
            return self.run(q, k, v, call, earlier)

        sizes, extras = sizes_of(self.q_shape, v.shape, call, False), self.extras
        if self.has_tensors:
            extras = arguments.with_tensors(extras, call, sizes, self.variant)
        if earlier and earlier.out is not None:
            out, out_geometry = earlier.out, geometry(earlier.out.stride(), v.shape[3])
        else:
            out = v.new_empty_strided(self.out_shape, self.out_strides, dtype=self.out_dtype)
            out_geometry = self.out_geometry
        workspace_at = 0
        if self.workspace_size:
            lse = workspace = v.new_empty(self.workspace_size, dtype=torch.float32)
            workspace_at = workspace.data_ptr()
        lse_at = workspace_at + self.spare_lse_at
        if call.wants_lse:
            lse = v.new_empty(*self.lse_shape, dtype=torch.float32)
            lse_at = lse.data_ptr()

        stored, stored_lse_at = (out.data_ptr(), *out_geometry, extras.rescale), lse_at
        if self.splits > 1:
            stored = workspace_at + self.parts_at, *self.parts_geometry, extras.rescale
            stored_lse_at = workspace_at + self.lse_parts_at
        if self.semaphores:
            self.clear(1, workspace_at, *self.semaphores)
        self.kernel(
            self.programs,
            *tensor_maps,
            stored,
            stored_lse_at,
            (earlier.lse, *earlier.lse.stride()) if earlier else (0, 0, 0, 0),
            workspace_at,
            self.order,
            sizes,
            extras,
            self._factors(rows, k, call) if q.dtype != v.dtype else (),
            self.variant,
        )
        if self.splits > 1:
            final = out.data_ptr(), *out_geometry, 1.0
            self.combine(self.row_count, stored, stored_lse_at, final, lse_at, *self.combine_sizes)
        return out, lse

    def _factors(self, q: Tensor, k: Tensor, call: Call) -> tuple[Any, ...]:
        """The first two fields of `scaling.Factors`."""
        if call.descales is not None:
            by_row = not self.packs_gqa  # or else all rows are one query's
            return tuple(
                [(x, x.stride(0), x.stride(1) * by_row, x.stride(2)) for x in call.descales[:2]]
            )
        return tuple(
            [(x.data_ptr() + x.shape[3] - TAIL, *[n // 4 for n in x.stride()[:3]]) for x in (q, k)]
        )
