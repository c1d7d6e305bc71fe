"""The launcher of each variant. It is compiled for example arguments that promise nothing.

Triton would otherwise compile again for an integer that is 1 or a multiple of 16, and for an
aligned pointer.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from ...common.sizes import Sizes
from ...common.tile_lists import TileLists, TileListsWithSlots
from .. import rowwise, tables
from ..backward import hopper_attention_backward
from ..forward import hopper_attention_forward
from ..global_memory import GlobalTensor
from ..linear import Result, hopper_linears
from ..linear_schedule import MOST_LAYERS, STEP, Tiling
from ..panels import stored_width
from ..registers import ROWS
from ..tile_scheduler import TileQueue
from ..variant import Extras, Variant, lists_tiles
from . import bias
from .launcher import Launcher

_INT = 3
_ELEMENTS = {
    torch.bfloat16: gl.bfloat16,
    torch.float16: gl.float16,
    torch.float8_e4m3fn: gl.float8e4nv,
    torch.int8: gl.int8,
}


def _aligned(dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(2, dtype=dtype, device="cpu")


def _unaligned(dtype: torch.dtype) -> torch.Tensor:
    return _aligned(dtype)[1:]


def _descriptor(dtype: torch.dtype, rows: int, width: int) -> TensorDescriptor:
    block = [1, 1, rows, stored_width.fn(width)]
    layout = gl.NVMMASharedLayout.get_default_for(block, _ELEMENTS[dtype])
    example = torch.empty(block, dtype=dtype, device="meta")
    return TensorDescriptor.from_tensor(example, block, layout)


def _global_tensor(dtype: torch.dtype) -> GlobalTensor:
    return GlobalTensor(_aligned(dtype), (_INT,) * 3, _INT, 1.0)


def _sizes_and_extras(variant: Variant) -> tuple[Sizes, Extras]:
    seed, table, key_mask = map(_unaligned, (torch.int64, torch.int32, torch.uint8))
    lists: Any = ()
    long = 2**32 + 1
    if lists_tiles.fn(variant):
        lists = TileLists(table, (_INT,) * 3, table, (long, long, _INT, _INT))
    if variant.mask_mod:
        lists = TileListsWithSlots._make((*lists, table, table, (_INT,) * 3))
    of_bias: Any = (_INT,) if variant.bias else ()
    if variant.bias_grad:
        of_bias += (_unaligned(torch.float32), *[long] * 4)
    extras = Extras(1.0, 1.0, 1.0, seed, table, key_mask, table, lists, of_bias)
    return Sizes._make([_INT] * len(Sizes._fields)), extras


def _bias(dtype: torch.dtype, variant: Variant) -> TensorDescriptor | None:
    return _descriptor(dtype, *bias.tile_of(variant)) if variant.bias else None


def _statistics() -> tuple[torch.Tensor, torch.Tensor]:
    return _unaligned(torch.float32), _unaligned(torch.float32)


def _compile(kernel: Any, *examples: Any, **options: Any) -> Any:
    # Triton hashes a kernel's source when it first needs to, and the hash depends on which helpers
    # it has hashed before. In a fixed order, each process finds what the last one compiled.
    for each in (hopper_attention_forward, hopper_attention_backward, hopper_linears):
        each.cache_key  # noqa: B018
    return kernel.warmup(*examples, grid=(1,), enable_fp_fusion=True, **{"num_warps": 4} | options)


def _one_launcher_each(compile_kernel: Callable[..., Any]) -> Callable[..., Launcher]:
    """The result takes a device, and then the arguments of `compile_kernel`."""
    launchers: dict[Any, Launcher] = {}

    def launcher_for(device: int, *arguments: Any) -> Launcher:
        if (key := (device, arguments)) not in launchers:
            # If two threads get here, both must use one launcher, and so one lock.
            job = functools.partial(compile_kernel, *arguments)
            launchers.setdefault(key, Launcher(device, job))
        return launchers[key]

    return launcher_for


@_one_launcher_each
def clear_semaphores() -> Any:
    return _compile(rowwise.clear_semaphores, _aligned(torch.int32), _INT, _INT, launch_pdl=True)


@_one_launcher_each
def forward(dtype: torch.dtype, out_dtype: torch.dtype, variant: Variant) -> Any:
    """`dtype` is that of q and k."""
    scaled, strided = dtype.itemsize == 1, (_unaligned(torch.float32), _INT, _INT, _INT)
    value_dtype = torch.bfloat16 if scaled and not variant.fp8_values else dtype
    return _compile(
        hopper_attention_forward,
        _descriptor(dtype, ROWS.value, variant.width),
        _descriptor(dtype, variant.columns, variant.width),
        _descriptor(value_dtype, variant.columns, variant.value_width),
        _global_tensor(out_dtype),
        _unaligned(torch.float32),
        strided,
        _aligned(torch.int32),
        (_INT,) * (5 if variant.plain else 4),
        *_sizes_and_extras(variant),
        (strided,) * 3 if scaled else (),
        _bias(dtype, variant),
        variant,
        maxnreg=128 if variant.paired else {1: 160, 2: 168, 3: 128}[variant.groups],
        launch_pdl=True,
    )


@_one_launcher_each
def backward(dtype: torch.dtype, out_dtype: torch.dtype, variant: Variant) -> Any:
    heights, widths = (2 * ROWS.value, variant.columns), (variant.width, variant.value_width)
    sums = 2 if variant.rows_are_keys and not (variant.skips_dk or variant.skips_dv) else 1
    return _compile(
        hopper_attention_backward,
        *(_descriptor(dtype, rows, width) for rows in heights for width in widths),
        _statistics(),
        (_global_tensor(out_dtype),) * sums,
        _aligned(torch.float32),
        _INT,
        TileQueue(_unaligned(torch.int32), *[_INT] * 4),
        *_sizes_and_extras(variant),
        _bias(dtype, variant),
        variant,
        maxnreg=168,
        launch_pdl=True,
    )


@_one_launcher_each
def backward_preprocess(dtype: torch.dtype, width: int, dq_width: int) -> Any:
    tensors = _global_tensor(dtype), _global_tensor(dtype), _statistics()
    cleared = _aligned(torch.float32), _aligned(torch.int32)
    return _compile(rowwise.backward_preprocess, *tensors, *cleared, *[_INT] * 3, width, dq_width)


@_one_launcher_each
def backward_postprocess(dtype: torch.dtype, width: int) -> Any:
    return _compile(
        rowwise.backward_postprocess,
        _aligned(torch.float32),
        _global_tensor(dtype),
        *[_INT] * 4,
        width,
        launch_pdl=True,
    )


@_one_launcher_each
def combine_splits(dtype: torch.dtype, width: int, splits: int) -> Any:
    lse = _unaligned(torch.float32)
    tensors = _global_tensor(torch.float32), lse, _global_tensor(dtype), lse
    sizes = *[_INT] * 3, width, splits
    return _compile(rowwise.combine_splits, *tensors, *sizes, num_warps=1, launch_pdl=True)


@_one_launcher_each
def linears(dtype: torch.dtype, tiling: Tiling) -> Any:
    return _compile(
        hopper_linears,
        *[_descriptor(dtype, ROWS.value, STEP)] * MOST_LAYERS,
        *[_descriptor(dtype, tiling.panel_width, STEP)] * MOST_LAYERS,
        (Result(_aligned(dtype), _INT, _INT, _aligned(dtype)),) * MOST_LAYERS,
        _aligned(torch.int32),
        tiling,
        maxnreg={2: 168, 3: 128}[tiling.groups],
        launch_pdl=True,
    )


@_one_launcher_each
def list_key_runs(columns: int) -> Any:
    tensors = _unaligned(torch.uint8), _aligned(torch.int32)
    return _compile(tables.list_key_runs, *tensors, *[_INT] * 3, columns, num_warps=8)


@_one_launcher_each
def packed_bounds(own: torch.dtype, other: torch.dtype, row_runs: int, column_runs: int) -> Any:
    tensors, pair = map(_unaligned, (own, other, torch.int32)), (_INT, _INT)
    runs = (pair,) * row_runs, (pair,) * column_runs
    return _compile(tables.packed_bounds, *tensors, *[_INT] * 3, pair, pair, *runs)
