"""The host's side of the portable kernel: tile sizes and arguments."""

import functools
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from ...common import memory
from ..common.call import Call
from ..common.compiling import compile_side_by_side
from ..common.dropout import PATCH_SPAN
from ..common.sizes import sizes_of, tile_widths
from ..common.tile_lists import Tiles, is_listed, tile_lists
from .passes import Tensors, key_pass, output_pass, portable_attention, query_pass
from .tiles import Extras, Strided, Variant

INTERPRETED = triton.knobs.runtime.interpret


class Tiling(NamedTuple):
    rows: int
    columns: int
    warps: int
    stages: int


# By the bytes in a row of q or v: the tilings of the output, query and key passes. The first two
# lines are the fastest measured on an H100; the others are chosen to fit in registers.
_TILINGS = {
    128: (Tiling(128, 64, 8, 3), Tiling(64, 64, 4, 3), Tiling(64, 64, 4, 3)),
    256: (Tiling(128, 64, 8, 3), Tiling(128, 64, 8, 3), Tiling(64, 32, 4, 3)),
    512: (Tiling(128, 64, 8, 2), Tiling(64, 32, 4, 2), Tiling(32, 32, 4, 2)),
    1024: (Tiling(32, 32, 4, 2), Tiling(32, 16, 4, 1), Tiling(16, 32, 4, 1)),
    2048: (Tiling(16, 16, 4, 1), Tiling(16, 16, 4, 1), Tiling(16, 16, 4, 1)),
}
_PASSES = (output_pass, query_pass, key_pass)

# For each kernel that didn't fit in its GPU's shared memory, the next one to try.
_smaller: dict[Any, Tiling] = {}
_compiled: set[Any] = set()


@functools.cache
def _first_tiling(index: int, dtype: torch.dtype, width: int, extra_tiles: bool) -> Tiling:
    tiling = _TILINGS[max(width * dtype.itemsize, 128)][index]
    if dtype == torch.float32:  # Exact GEMMs use no tensor cores, and far more registers.
        return Tiling(min(tiling.rows, 32), min(tiling.columns, 32), 4, 1)
    if extra_tiles:  # A mask or dropout bits take registers too.
        return tiling._replace(columns=min(tiling.columns, 32 if index == 2 else 64))
    return tiling


def _shrunk(tiling: Tiling) -> Tiling | None:
    if tiling.stages > 2:
        return tiling._replace(stages=2)
    if tiling.columns > 32 or tiling.columns >= tiling.rows > 16:
        return tiling._replace(columns=tiling.columns // 2)
    if tiling.rows > 16:
        return tiling._replace(rows=tiling.rows // 2, warps=4)
    return Tiling(16, 16, 4, 1) if tiling != (16, 16, 4, 1) else None


def _strided(x: Tensor) -> Strided:
    return Strided(x, x.stride())


def arguments(
    index: int, t: Tensors, call: Call, tiling: Tiling, will_run: bool = False
) -> tuple[int, tuple[Any, ...]]:
    """The number of programs, and the kernel's arguments, for one pass."""
    q, v = t.q.data, t.v.data
    batch, queries, heads, head_size = q.shape
    _, keys, kv_heads, value_size = v.shape
    by_keys = _PASSES[index] is key_pass
    sizes = sizes_of(q.shape, v.shape, call, by_keys)

    def like_scores(mask: Tensor | None) -> Any:
        if mask is None:
            return 0
        mask = mask.expand(batch, heads, queries, keys)
        return _strided(mask.mT if by_keys else mask)

    bounds: Any = 0
    if call.packing:
        find = call.packing.query_bounds if by_keys else call.packing.key_bounds
        bounds = find(sizes.first_row, sizes.rows)
    skews = [
        first % PATCH_SPAN * bool(call.dropout) for first in (sizes.first_row, sizes.first_column)
    ]
    lists: Any = 0
    if is_listed(call):
        tiles = Tiles(tiling.rows, tiling.columns, skews[0], skews[1], by_keys)
        own_bounds = bounds - sizes.first_column if call.packing else None
        lists = tile_lists(call, sizes, tiles, own_bounds, wants_bits=False, fills=will_run)
    extras = Extras(
        call.scale,
        call.softcap or 0.0,
        call.dropout.rescale if call.dropout else 1.0,
        call.dropout.seed if call.dropout else 0,
        bounds,
        0 if call.key_mask is None else _strided(call.key_mask),
        like_scores(call.mask),
        like_scores(call.mask_grad),
        lists,
    )
    head_width, value_width = tile_widths(head_size, value_size)
    variant = Variant(
        rows=tiling.rows,
        columns=tiling.columns,
        head_size=head_size,
        value_size=value_size,
        head_width=head_width,
        value_width=value_width,
        rows_are_keys=by_keys,
        key_mask=call.key_mask is not None,
        bool_mask=call.mask is not None and call.mask.dtype == torch.bool,
        block_mask=call.block_mask is not None,
        mask_mod=call.partial_blocks is not None,
        added_mask=call.mask is not None and call.mask.dtype != torch.bool,
        mask_grad=call.mask_grad is not None,
        mask_grad_shared=call.mask_grad is not None and call.mask_grad.shape[2] == 1,
        packed=call.packing is not None,
        softcap=call.softcap is not None,
        dropout=call.dropout is not None,
    )
    programs = batch * (kv_heads if by_keys else heads) * -(-(sizes.rows + skews[0]) // tiling.rows)
    return programs, (t, extras, *sizes, _PASSES[index], variant)


def tiling_for(index: int, t: Tensors, call: Call) -> Tiling:
    q, v = t.q.data, t.v.data
    extra_tiles = not call.mask is call.block_mask is call.dropout is None
    return _first_tiling(index, q.dtype, max(tile_widths(q.shape[3], v.shape[3])), extra_tiles)


def _compile_from(first: int, t: Tensors, call: Call, tiling: Tiling) -> None:
    """Compile a pass, and beside it those that will follow."""
    q, passes = t.q.data, [(first, t, tiling)]
    if first > 0 or call.backward_follows:
        meta = t.q.data.new_empty(0, device="meta")
        dout = meta.new_empty(t.out.data.shape)
        later = t if first else _with_gradients(t._replace(out=_strided(dout)), dout, meta, call)
        passes += [(n, later, tiling_for(n, t, call)) for n in range(first + 1, len(_PASSES))]
    jobs = []
    for index, tensors, own in passes:
        values = arguments(index, tensors, call, own)[1]
        _compiled.add((index, q.device, q.dtype, values[-1], own))
        options = {"grid": (1,), "num_warps": own.warps, "num_stages": own.stages}
        jobs.append(functools.partial(portable_attention.warmup, *values, **options))
    compile_side_by_side(f"triton, {q.dtype}, head size {q.shape[3]}", q.get_device(), jobs)


def _run(index: int, t: Tensors, call: Call) -> None:
    q, tiling = t.q.data, tiling_for(index, t, call)
    while True:
        programs, values = arguments(index, t, call, tiling, will_run=True)
        kernel = (index, q.device, q.dtype, values[-1], tiling)
        if kernel not in _compiled and not INTERPRETED:
            _compile_from(index, t, call, tiling)
        if kernel not in _smaller:
            try:
                with torch.cuda.device(q.get_device()):
                    launch = portable_attention[programs,]
                    launch(*values, num_warps=tiling.warps, num_stages=tiling.stages)
                return
            except triton.OutOfResources:
                if (smaller := _shrunk(tiling)) is None:
                    raise
                _smaller[kernel] = smaller
        tiling = _smaller[kernel]


def _result(like: Tensor, shape: Any, dtype: torch.dtype, call: Call) -> Strided:
    dtype = torch.float32 if call.partial else dtype
    return _strided(memory.empty(like, shape, call.memory_order, dtype))


def _with_gradients(t: Tensors, dout: Tensor, like: Tensor, call: Call) -> Tensors:
    """The backward's tensors. The new ones are on the device of `like`."""
    dq, dk, dv = (_result(like, x.data.shape, x.data.dtype, call) for x in t[:3])
    delta = like.new_empty(t.lse.shape, dtype=torch.float32)
    return t._replace(delta=delta, dout=_strided(dout), dq=dq, dk=dk, dv=dv)


def forward(q: Tensor, k: Tensor, v: Tensor, call: Call) -> tuple[Tensor, Tensor]:
    batch, queries, heads, _ = q.shape
    out = _result(q, (batch, queries, heads, v.shape[3]), q.dtype, call)
    lse = q.new_empty((batch, heads, queries), dtype=torch.float32)
    _run(0, Tensors(_strided(q), _strided(k), _strided(v), out, lse), call)
    return out.data, lse


def backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, call: Call
) -> tuple[Tensor, Tensor, Tensor]:
    saved = Tensors(_strided(q), _strided(k), _strided(v), _strided(out), lse.contiguous())
    tensors = _with_gradients(saved, dout if dout.stride(3) == 1 else dout.contiguous(), q, call)
    _run(1, tensors, call)
    _run(2, tensors, call)
    return tensors.dq.data, tensors.dk.data, tensors.dv.data
