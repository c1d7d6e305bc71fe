"""Launching the forward kernel: tile sizes, the division of the work, and a short path to it."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from .... import memory
from ...call import Call, Descales
from ...eight_bit import TAIL
from ...sizes import Sizes, sizes_of
from ..compat import BareDescriptor, starter
from ..handoff import record_floats
from ..registers import ROWS
from ..walk import Extras, Variant
from . import arguments, binaries
from .arguments import is_banded

# Publishing and merging a piece takes about as long as this many steps.
_SHARING_COST = 2
# A failed shared tile is redone whole by one program. So that this stays within a bounded multiple
# of the usual time, sharing may shorten the kernel to this fraction at most.
_SHORTEST = 0.8
# Splitting every tile costs a second launch, and has to save at least this many steps.
_SPLITTING_COST = 4


def tiling_for(
    width: int, sizes: Sizes, busy: bool, eight_bit: bool = False
) -> tuple[int, int, int]:
    """Warpgroups, keys in a step, and stages. `busy` is for options that take registers.

    8-bit keys leave room for more stages.
    """
    columns, stages = {64: (128, 4), 128: (128, 2), 256: (64, 2)}[width]  # as shared memory allows
    if eight_bit and width == 128:
        stages = 3 if busy else 4
    if sizes.rows <= ROWS.value and width <= 128 and not busy:
        return 1, columns, stages
    if width > 64:
        return 2, columns, stages
    # Here the softmax takes as long as the products, and a third warpgroup hides it better. But
    # taller tiles waste more, both past the last query and along the edge of a band.
    wasted = -sizes.rows % (3 * ROWS.value) - -sizes.rows % (2 * ROWS.value)
    narrow = is_banded(sizes) and min(sizes.hi - sizes.lo, sizes.columns) < 4096
    if busy or narrow or wasted > sizes.rows // 8:
        return 2, columns, stages
    return 3, columns, 3  # See Note [Named barriers].


def divide(tiles: int, steps: int, multiprocessors: int, may_share: bool) -> tuple[int, ...]:
    """The grid's size, and then the fields of a `Schedule`."""
    rounds, left_over = divmod(tiles, multiprocessors)
    even_share = -(-left_over * steps // multiprocessors)
    share = max(even_share, math.ceil(steps * (_SHORTEST - rounds)), steps // 8, 1)
    if may_share and left_over and share + _SHARING_COST < steps:
        return multiprocessors, steps, tiles - left_over, share, left_over * steps
    return min(tiles, multiprocessors), steps, tiles, 0, 0


def splits_for(tiles: int, steps: int, multiprocessors: int) -> int:
    """Into how many runs of keys to split each tile, if there are too few to fill the GPU."""
    splits = max(min(multiprocessors // tiles, steps // 2), 1)
    return splits if steps - -(-steps // splits) >= _SPLITTING_COST else 1


class Earlier(NamedTuple):
    """Results over other keys, for the kernel to merge with its own."""

    out: Tensor | None  # fp32. None stands for keys whose values are 0, such as sinks.
    lse: Tensor  # fp32 [batch, heads, queries]. If there is an `out`, both are updated in place.


class _Launch(NamedTuple):
    """All of a launch that doesn't depend on addresses. Host time can exceed a small kernel's."""

    start: Callable[..., None]
    variant: Variant
    geometries: list[tuple[Any, Any]]  # the shapes and strides of q, k and v, heads first
    needs_copy: bool
    out: tuple[Any, Any]  # its shape and strides
    out_dtype: torch.dtype
    out_geometry: tuple[Any, int]
    lse_shape: tuple[int, ...]
    workspace_size: int
    clears_workspace: bool
    order: tuple[int, ...]
    sizes: Sizes
    extras: Extras


@functools.lru_cache(maxsize=1024)
def _prepare(
    device: int,
    dtype: torch.dtype,
    shapes: tuple[tuple[int, ...], ...],
    strides: tuple[tuple[int, ...], ...],
    call: Call,
    merges: tuple[bool, bool],
    options: tuple[str, ...],
) -> _Launch:
    """The cache mustn't keep tensors alive, so `call` has none, and `options` names them."""
    if dtype == torch.int8:  # TMA sees the values alone.
        shapes = (*((*shape[:3], shape[3] - TAIL) for shape in shapes[:2]), shapes[2])
    value_dtype = torch.bfloat16 if dtype.itemsize == 1 else dtype
    (batch, queries, heads, head_size), value_size = shapes[0], shapes[2][3]
    sizes = sizes_of(shapes[0], shapes[1], call, by_keys=False)
    width = arguments.width_for(head_size, value_size)
    flags = dict.fromkeys(options, True) | {"merges_lse": merges[0], "merges_out": merges[1]}
    flags |= {"fp8": dtype == torch.float8_e4m3fn, "int8": dtype == torch.int8}
    variant = Variant(width, *tiling_for(width, sizes, bool(options), dtype.itemsize == 1), **flags)
    tiles = batch * heads * arguments.tiles_in_head(sizes, variant)
    reach = min(sizes.columns, sizes.hi - sizes.lo + ROWS.value * variant.groups)
    steps = -(-reach // variant.columns)
    multiprocessors = arguments.usable_multiprocessors(device, call)
    may_cut = not call.deterministic  # The cuts depend on the head count, which Ulysses changes.
    splits = splits_for(tiles, steps, multiprocessors) if may_cut and not variant.merges_out else 1
    if splits == 1 and not (is_banded(sizes) or options):
        variant = dataclasses.replace(variant, plain=True)
        programs, *order = divide(tiles, steps, multiprocessors, may_cut)
        records = programs * variant.groups if order[2] else 0
        workspace_size = records * record_floats.fn(ROWS.value, width)
    else:
        tiles *= splits
        section = arguments.section_for(sizes, variant, 4 * width / sizes.group)
        programs, order = min(tiles, multiprocessors), [tiles, heads, section, splits]
        workspace_size = 1 + tiles

    out_dtype = torch.float32 if call.partial or splits > 1 or variant.merges_out else value_dtype
    out_shape = splits * batch, queries, heads, value_size
    out = memory.empty(torch.empty(0, device="meta"), out_shape, call.memory_order, out_dtype)
    return _Launch(
        starter(binaries.forward(device, dtype, out_dtype, variant), device, programs),
        variant,
        list(zip(*(map(arguments.heads_first, x) for x in (shapes, strides)), strict=True)),
        not all(map(arguments.fits_tma, strides, (dtype.itemsize, dtype.itemsize, 2))),
        (out_shape, out.stride()),
        out_dtype,
        arguments.geometry(out),
        (splits * batch, heads, queries),
        workspace_size,
        not variant.plain and tiles > programs,
        tuple(order),
        sizes,
        arguments.extras_for(call, sizes, variant),
    )


def forward(
    q: Tensor, k: Tensor, v: Tensor, call: Call, earlier: Earlier | None = None
) -> tuple[Tensor, Tensor]:
    """The output and the LSE. Beside a bf16 v, q and k may be FP8, or codes."""
    device = q.get_device()
    if device != torch.cuda.current_device():
        with torch.cuda.device(device):
            return forward(q, k, v, call, earlier)
    shapes = of_q, of_k, _ = q.shape, k.shape, v.shape
    if of_q[1] == 1 and of_q[2] > of_k[2] and earlier is None and _ignores_rows(call):
        return _forward_of_groups(q, k, v, call)
    out, bare = earlier.out if earlier else None, call
    options: tuple[str, ...] = ()
    if call.key_mask is not None or call.packing or call.dropout or call.softcap or call.descales:
        options = arguments.options_of(call)
        bare = dataclasses.replace(call, key_mask=None, packing=None, dropout=None, descales=None)
    strides = q.stride(), k.stride(), v.stride()
    merges = earlier is not None, out is not None
    launch = _prepare(device, q.dtype, shapes, strides, bare, merges, options)
    if launch.needs_copy or (q.data_ptr() | k.data_ptr() | v.data_ptr()) % 16:
        q, k, v = map(arguments.for_tma, (q, k, v))
        return forward(q, k, v, call, earlier)

    sizes, extras = launch.sizes, launch.extras
    if options:
        sizes = sizes_of(q.shape, k.shape, call, False)
        extras = arguments.extras_for(call, sizes, launch.variant)
    geometry = launch.out_geometry if out is None else arguments.geometry(out)
    if out is None:
        out = q.new_empty_strided(*launch.out, dtype=launch.out_dtype)
    if launch.variant.plain and not call.wants_lse:  # One allocation serves for both.
        lse = q.new_empty(launch.workspace_size + math.prod(launch.lse_shape), dtype=torch.float32)
        workspace_at = lse.data_ptr()
        lse_at = workspace_at + 4 * launch.workspace_size
    else:
        workspace = lse = q.new_empty(*launch.lse_shape, dtype=torch.float32)
        if launch.workspace_size:
            allocate = lse.new_zeros if launch.clears_workspace else lse.new_empty
            workspace = allocate(launch.workspace_size)
        workspace_at, lse_at = workspace.data_ptr(), lse.data_ptr()
    for_q, for_k, for_v = launch.geometries
    launch.start(
        BareDescriptor(q, *for_q),
        BareDescriptor(k, *for_k),
        BareDescriptor(v, *for_v),
        (out.data_ptr(), *geometry, extras.rescale),
        lse_at,
        (earlier.lse, *earlier.lse.stride()) if earlier else (0, 0, 0, 0),
        workspace_at,
        launch.order,
        sizes,
        extras,
        arguments.factors_for(q, k, call) if q.dtype != v.dtype else (),
        launch.variant,
    )
    if launch.lse_shape[0] == of_q[0]:
        return out, lse
    return _merge_splits(q, out, lse, call, launch.variant.width, v.dtype)


def _ignores_rows(call: Call) -> bool:
    return call.lo is None and call.hi is None and not (call.packing or call.dropout)


def _forward_of_groups(q: Tensor, k: Tensor, v: Tensor, call: Call) -> tuple[Tensor, Tensor]:
    """With one query, the heads that share K and V become the rows of one tile."""
    rows = q.squeeze(1).unflatten(1, (k.shape[2], -1)).transpose(1, 2)
    descales = call.descales and Descales._make(
        x[:, :1].expand(rows.shape[:3]) for x in call.descales
    )
    out, lse = forward(
        rows,
        k,
        v,
        dataclasses.replace(call, wants_lse=True, memory_order="bhsd", descales=descales),
    )
    return out.transpose(1, 2).flatten(1, 2).unsqueeze(1), lse.flatten(1).unsqueeze(2)


def _merge_splits(
    q: Tensor, parts: Tensor, lse_parts: Tensor, call: Call, width: int, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    device, (batch, queries, heads, _) = q.get_device(), q.shape
    dtype, splits = torch.float32 if call.partial else dtype, len(parts) // batch
    out = memory.empty(q, (batch, *parts.shape[1:]), call.memory_order, dtype)
    lse = lse_parts.new_empty(batch, heads, queries)
    block = width, triton.next_power_of_2(splits)
    starter(binaries.merge_splits(device, dtype, *block), device, lse.numel())(
        arguments.result(parts),
        lse_parts,
        arguments.result(out),
        lse,
        heads,
        queries,
        splits,
        *block,
    )
    return out, lse
