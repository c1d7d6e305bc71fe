"""Launching the forward. All that doesn't depend on addresses is worked out once, and cached."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from ....common.host_time import Memo
from ....common.memory import strides_in
from ....quantization import FP8, TAIL, descale
from ...common.call import Call
from ...common.sizes import Sizes, sizes_of
from ..panels import padded_width
from ..registers import ROWS
from ..rowwise import strips_in_row
from ..stream_k_fixup import record_floats
from . import arguments, bias, binaries, tables, tiling
from .arguments import geometry, kind_of
from .backward import BackwardLaunch
from .launcher import UnalignedError, load_all

# A launch depends on the keys only through the number of steps, and a step has a multiple of this
# many. So a cache that grows by one key with each call finds the same launch.
_KEYS_IN_BLOCK = 64
_MOST_ADDRESSES = 256  # A model has a few for each layer.
_launches: Memo[Any, "_Launch"] = Memo()
# A number of keys, the `Sizes` if that fixes them, and tensor maps by addresses and strides.
_AtLength = tuple[int, Sizes | None, Memo[Any, tuple[Any, ...]]]


class Earlier(NamedTuple):
    """Results over other keys, for the kernel to merge with its own."""

    out: Tensor | None  # fp32. None stands for keys whose values are 0, such as sinks.
    lse: Tensor  # fp32 [batch, heads, queries]. If there is an `out`, both are updated in place.


def forward(
    q: Tensor, k: Tensor, v: Tensor, call: Call, earlier: Earlier | None = None
) -> tuple[Tensor, Tensor]:
    """The output and the LSE. All three may be FP8, or q and k int8 beside a bf16 v."""
    v = _values_to_read(q, v, call)
    return _launch_for(q, v, call, earlier).run(q, k, v, call, earlier)


def _values_to_read(q: Tensor, v: Tensor, call: Call) -> Tensor:
    """In the kernel, each tile of queries converts FP8 again. That pays if a head has only one."""
    if call.descales is None:
        return v
    is_simple = arguments.option_flags(call).keys() <= {"key_mask", "softcap"}
    if q.shape[1] <= ROWS.value and is_simple and v.shape[3] % 16 == 0:
        return v
    return descale(v, call.descales.v, torch.bfloat16)


def launcher_of_plan(
    is_heads_first: bool = False,
) -> Callable[[Tensor, Tensor, Tensor, Call], tuple[Tensor, Tensor]]:
    """See `Backend.launcher_of_plan`. It finds its launch by the number of keys alone."""
    launches: dict[int, _Launch] = {}

    def launch(q: Tensor, k: Tensor, v: Tensor, call: Call) -> tuple[Tensor, Tensor]:
        blocks, v = -(-k.shape[1 + is_heads_first] // _KEYS_IN_BLOCK), _values_to_read(q, v, call)
        if blocks not in launches:
            shorter = launches.get(blocks - 1)
            if shorter and shorter.suits_more_keys:
                launches[blocks] = shorter
            elif is_heads_first:
                launches[blocks] = _launch_for(q.transpose(1, 2), v.transpose(1, 2), call, None)
            else:
                launches[blocks] = _launch_for(q, v, call, None)
        return launches[blocks].run(q, k, v, call, None, is_heads_first)

    return launch


def _launch_for(q: Tensor, v: Tensor, call: Call, earlier: Earlier | None) -> "_Launch":
    (_, keys, kv_heads, value_size), band = v.shape, None
    if arguments.is_banded(call):
        sizes = sizes_of(q.shape, v.shape, call, by_keys=False)
        band = -(-(sizes.hi - sizes.lo) // _KEYS_IN_BLOCK)
    blocks, merges = -(-keys // _KEYS_IN_BLOCK), earlier and earlier.out is not None
    tensors = q.device, q.dtype, v.dtype, q.shape, kv_heads, value_size
    key = tensors, blocks, band, merges, kind_of(call)
    return _launches.get(key) or _launches.keep(key, _Launch(q, v, call, earlier, blocks, band))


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
        self.device, (batch, queries, heads, head_size) = q.get_device(), q.shape
        (kv_heads, value_size), self.is_8_bit = v.shape[2:], q.itemsize == 1
        head_size -= TAIL * (q.dtype == torch.int8)  # TMA sees the values alone.
        self.kv_heads, self.value_size = kv_heads, value_size
        self.q_maps: Memo[Any, tuple[Any, ...]] = Memo(_MOST_ADDRESSES)
        self.latest: _AtLength = -1, None, Memo()
        merges_out = earlier is not None and earlier.out is not None
        out_dtype = torch.bfloat16 if self.is_8_bit else v.dtype
        out_dtype = torch.float32 if call.partial or merges_out else out_dtype
        shape = batch, queries, heads, value_size
        self.out_layout = shape, strides_in(call.memory_order, shape), out_dtype
        self.heads_first_layout = *map(_transposed, self.out_layout[:2]), out_dtype
        self.lse_layout = (batch, heads, queries), (heads * queries, queries, 1), torch.float32

        # With one query, the heads of a GQA group become the rows of one tile.
        reads_rows = arguments.is_banded(call) or call.packing or call.dropout or earlier
        has_mask = not call.mask is call.block_mask is None
        self.packs_gqa = queries == 1 and heads > kv_heads and not (reads_rows or has_mask)
        rows, heads = (heads // kv_heads, kv_heads) if self.packs_gqa else (queries, heads)
        self.q_shape, shape = (batch, rows, heads, head_size), (batch, rows, heads, value_size)

        keys = key_blocks * _KEYS_IN_BLOCK
        band = None if band_blocks is None else band_blocks * _KEYS_IN_BLOCK
        widths = arguments.widths_for(head_size, value_size, self.is_8_bit)
        flags = arguments.option_flags(call)
        self.variant = tiling.forward_variant(
            *(widths, rows, keys, band and min(band, keys)),
            merges_lse=earlier is not None,
            merges_out=merges_out,
            fp8=q.dtype == FP8,
            int8=q.dtype == torch.int8,
            fp8_values=v.dtype == FP8,
            **flags,
        )
        self.extras = arguments.scalar_extras(call)
        self.has_tensors = bool(flags.keys() - {"softcap"})
        scheduler_words = self._schedule(call, sizes_of(shape, v.shape, call, False), keys, band)

        # Whichever kernel is the first to store applies dropout's factor.
        rescale, splits = self.extras.rescale, self.splits if self.splits > 1 else 0
        strides = strides_in("bhsd" if self.packs_gqa else call.memory_order, shape)
        self.out_fields = *geometry(strides, value_size), 1.0 if splits else rescale
        self.parts_fields = *geometry(strides_in("bshd", shape), value_size), rescale

        # One allocation holds the scheduler's words, then any splits' results, then a spare LSE.
        self.row_count = batch * heads * rows
        self.parts_at = -(-scheduler_words // 4) * 16
        self.lse_parts_at = self.parts_at + 4 * splits * self.row_count * value_size
        self.spare_lse_at = self.lse_parts_at + 4 * splits * self.row_count
        words = self.spare_lse_at // 4 + self.row_count * (not call.wants_lse)
        self.workspace_layout = ((words,), (1,), torch.float32) if words else None

        device, kernel_dtype = self.device, torch.float32 if splits else out_dtype
        self.kernel = binaries.forward(device, q.dtype, kernel_dtype, self.variant)
        self.clear = binaries.clear_semaphores(device)
        launchers = [self.kernel, *tables.launchers_for(device, call, self.variant)]
        launchers += [self.clear] * bool(self.semaphores)
        if splits:
            block = padded_width.fn(widths[1]), triton.next_power_of_2(splits)
            self.combine = binaries.combine_splits(device, out_dtype, *block)
            self.combine_programs = self.row_count * strips_in_row.fn(*block)
            self.combine_sizes = heads, rows, splits, *block
            launchers.append(self.combine)
        if call.backward_follows:
            launchers += BackwardLaunch(q, v, call).launchers
        load_all(f"hopper, {q.dtype}, head sizes to {widths[0]}", launchers)

    def _schedule(self, call: Call, sizes: Sizes, keys: int, band: int | None) -> int:
        """Choose the tile scheduler and its arguments, and return the words that it needs."""
        variant, sms = self.variant, arguments.usable_sms(self.device, call)
        tiles = self.q_shape[0] * sizes.heads * arguments.tiles_in_head(sizes, variant)
        reach = keys if band is None else min(keys, band + ROWS.value * variant.groups)
        steps = -(-reach // variant.columns)
        may_cut = not call.deterministic  # Cuts depend on the head count, which Ulysses changes.
        may_split = may_cut and not variant.merges_out
        self.splits = tiling.splits_for(tiles, steps, sms) if may_split else 1
        # Once the splits fill the SMs, only the kernel needs to know the number of keys.
        self.suits_more_keys = 1 < self.splits == sms // tiles and band is None
        self.semaphores: tuple[int, int] | None = None  # how many to clear, and their stride
        if self.splits == 1 and band is None and not arguments.option_flags(call):
            self.variant = tiling.plain_variant(variant, call, tiles, sms)
            if self.variant.paired:  # A single wave is bound by memory, and sharing slows it.
                sms, may_cut = 2 * sms, may_cut and tiles > 2 * sms
            self.programs, *order = tiling.stream_k(tiles, steps, sms, may_cut)
            records = self.programs * variant.groups if order[2] else 0
            record_words = record_floats.fn(ROWS.value, padded_width.fn(variant.value_width))
            words = records * record_words
            if records:
                self.semaphores = records, record_words
        else:
            tiles *= self.splits
            section = arguments.section_for(call, 4 * variant.width / sizes.group * keys)
            self.programs, order = min(tiles, sms), [tiles, sizes.heads, section, self.splits]
            words = 1 + tiles
            if tiles > self.programs:
                self.semaphores = 1, 0
        self.order = tuple(order)
        return words

    def run(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        call: Call,
        earlier: Earlier | None,
        is_heads_first: bool = False,
    ) -> tuple[Tensor, Tensor]:
        if self.device != torch._C._cuda_getDevice():
            with torch.cuda.device(self.device):
                return self.run(q, k, v, call, earlier, is_heads_first)
        latest, keys = self.latest, k.shape[1 + is_heads_first]
        _, sizes, known = latest if latest[0] == keys else self._at_new_length(call, keys)
        addresses = q.data_ptr(), k.data_ptr(), v.data_ptr()
        operands = addresses, q.stride(), k.stride(), v.stride(), is_heads_first
        try:
            tensor_maps = known.get(operands) or known.keep(operands, self._encode(keys, *operands))
        except UnalignedError:
            q, k, v = map(arguments.for_tma, (q, k, v))
            return self.run(q, k, v, call, earlier, is_heads_first)

        sizes = sizes or self._sizes(call, keys)
        extras = self.extras
        if self.has_tensors:
            extras = arguments.with_tensors(extras, call, sizes, self.variant)
        if earlier and earlier.out is not None:
            out = earlier.out
            out_fields = *geometry(out.stride(), self.value_size), extras.rescale
        else:
            layout = self.heads_first_layout if is_heads_first else self.out_layout
            out, out_fields = arguments.allocate(*layout), self.out_fields
        workspace_at = 0
        if self.workspace_layout:
            lse = workspace = arguments.allocate(*self.workspace_layout)
            workspace_at = workspace.data_ptr()
        lse_at = workspace_at + self.spare_lse_at
        if call.wants_lse:
            lse = arguments.allocate(*self.lse_layout)
            lse_at = lse.data_ptr()

        stored = final = out.data_ptr(), *out_fields
        stored_lse_at = lse_at
        if self.splits > 1:
            stored = workspace_at + self.parts_at, *self.parts_fields
            stored_lse_at = workspace_at + self.lse_parts_at
        of_bias: tuple[Any, ...] = (None,)
        if self.variant.bias:
            place = self.q_shape[0], sizes.heads
            _kept, of_bias = bias.tensor_map(self.kernel, 3, call, self.variant, *place)
        if self.semaphores:
            self.clear.launch(1, workspace_at, *self.semaphores)
        self.kernel.launch(
            self.programs,
            *tensor_maps,
            stored,
            stored_lse_at,
            (earlier.lse, *earlier.lse.stride()) if earlier else (0, 0, 0, 0),
            workspace_at,
            self.order,
            sizes,
            extras,
            self._factors(q, k, call) if self.is_8_bit else (),
            *of_bias,
            None,  # the variant, which is compiled in
        )
        if self.splits > 1:
            self.combine.launch(
                self.combine_programs, stored, stored_lse_at, final, lse_at, *self.combine_sizes
            )
        return out, lse

    def _sizes(self, call: Call, keys: int) -> Sizes:
        return sizes_of(self.q_shape, (0, keys, self.kv_heads, 0), call, by_keys=False)

    def _at_new_length(self, call: Call, keys: int) -> _AtLength:
        """A growing cache never returns to a length, so nothing of the last one is kept."""
        reads_positions = self.has_tensors or arguments.is_banded(call)
        sizes = None if reads_positions else self._sizes(call, keys)
        latest: _AtLength = keys, sizes, Memo(_MOST_ADDRESSES)
        self.latest = latest
        return latest

    def _encode(
        self, keys: int, addresses: Any, of_q: Any, of_k: Any, of_v: Any, is_heads_first: bool
    ) -> tuple[Any, ...]:
        """The TMA descriptors. They hold only addresses and strides, which a loop repeats."""
        if is_heads_first:
            of_q, of_k, of_v = _transposed(of_q), _transposed(of_k), _transposed(of_v)
        (q_at, k_at, v_at), (batch, _, _, head_size) = addresses, self.q_shape
        kv_heads, encode = self.kv_heads, self.kernel.tensor_map
        q_map = self.q_maps.get((q_at, of_q)) or self.q_maps.keep(
            (q_at, of_q), encode(0, q_at, self.q_shape, self._row_strides(of_q))
        )
        k_map = encode(1, k_at, (batch, keys, kv_heads, head_size), of_k)
        return q_map + k_map + encode(2, v_at, (batch, keys, kv_heads, self.value_size), of_v)

    def _row_strides(self, of_q: tuple[int, ...]) -> tuple[int, ...]:
        return (of_q[0], of_q[2], of_q[2] * self.q_shape[1], of_q[3]) if self.packs_gqa else of_q

    def _factors(self, q: Tensor, k: Tensor, call: Call) -> tuple[Any, ...]:
        """The first three fields of `scaling.Factors`."""
        if call.descales is not None:
            by_row = not self.packs_gqa  # or else all rows are one query's
            return tuple(
                [(x, x.stride(0), x.stride(1) * by_row, x.stride(2)) for x in call.descales]
            )
        tails = [
            (x.data_ptr() + self.q_shape[3], strides)
            for x, strides in ((q, self._row_strides(q.stride())), (k, k.stride()))
        ]
        of_q, of_k = [(address, *[n // 4 for n in strides[:3]]) for address, strides in tails]
        return of_q, of_k, (0, 0, 0, 0)


def _transposed(x: tuple[int, ...]) -> tuple[int, ...]:
    return x[0], x[2], x[1], x[3]
