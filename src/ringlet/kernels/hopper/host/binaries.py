"""Compiling each variant once, for example arguments that promise nothing about real ones.

Triton would compile again for an integer that is 1 or a multiple of 16, and for an aligned pointer.
The functions' `device` only keys their caches: they compile for the current one.
"""

import functools
from typing import Any

import torch
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from ...sizes import Sizes
from .. import rowwise, tables
from ..backward import hopper_attention_backward
from ..forward import hopper_attention_forward
from ..registers import ROWS
from ..results import Result
from ..tickets import Queue
from ..walk import Extras, Variant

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
    block = [1, 1, rows, width]
    layout = gl.NVMMASharedLayout.get_default_for(block, _ELEMENTS[dtype])
    example = torch.empty(block, dtype=dtype, device="meta")
    return TensorDescriptor.from_tensor(example, block, layout)


def _result(dtype: torch.dtype) -> Result:
    return Result(_aligned(dtype), (_INT,) * 3, _INT, 1.0)


def _sizes_and_extras() -> tuple[Sizes, Extras]:
    pointers = map(_unaligned, (torch.int64, torch.int32, torch.uint8, torch.int32))
    return Sizes._make([_INT] * len(Sizes._fields)), Extras(1.0, 1.0, 1.0, *pointers)


def _statistics() -> tuple[torch.Tensor, torch.Tensor]:
    return _unaligned(torch.float32), _unaligned(torch.float32)


def _compile(kernel: Any, *examples: Any, **options: Any) -> Any:
    return kernel.warmup(*examples, grid=(1,), enable_fp_fusion=True, **{"num_warps": 4} | options)


@functools.cache
def forward(device: int, dtype: torch.dtype, out_dtype: torch.dtype, variant: Variant) -> Any:
    """`dtype` is that of q and k."""
    scaled, strided = dtype.itemsize == 1, (_unaligned(torch.float32), _INT, _INT, _INT)
    return _compile(
        hopper_attention_forward,
        _descriptor(dtype, ROWS.value, variant.width),
        _descriptor(dtype, variant.columns, variant.width),
        _descriptor(torch.bfloat16 if scaled else dtype, variant.columns, variant.width),
        _result(out_dtype),
        _unaligned(torch.float32),
        strided,
        _aligned(torch.int32),
        (_INT,) * 4,
        *_sizes_and_extras(),
        (strided,) * 2 if scaled else (),
        variant,
        maxnreg={1: 144, 2: 168, 3: 128}[variant.groups],
        launch_pdl=True,
    )


@functools.cache
def backward(device: int, dtype: torch.dtype, out_dtype: torch.dtype, variant: Variant) -> Any:
    heights = 2 * ROWS.value, 2 * ROWS.value, variant.columns, variant.columns
    return _compile(
        hopper_attention_backward,
        *(_descriptor(dtype, rows, variant.width) for rows in heights),
        _statistics(),
        (_result(out_dtype),) * (1 + (variant.rows_are_keys and variant.width < 256)),
        _aligned(torch.float32),
        _INT,
        Queue(_unaligned(torch.int32), *[_INT] * 4),
        *_sizes_and_extras(),
        variant,
        maxnreg=168,
    )


@functools.cache
def before_backward(device: int, dtype: torch.dtype, width: int, adds_dq: bool) -> Any:
    tensors = _result(dtype), _result(dtype), _statistics()
    cleared = _aligned(torch.float32), _aligned(torch.int32)
    return _compile(rowwise.before_backward, *tensors, *cleared, *[_INT] * 3, width, adds_dq)


@functools.cache
def finish_dq(device: int, dtype: torch.dtype, width: int) -> Any:
    return _compile(rowwise.finish_dq, _aligned(torch.float32), _result(dtype), *[_INT] * 4, width)


@functools.cache
def merge_splits(device: int, dtype: torch.dtype, width: int, splits: int) -> Any:
    lse = _unaligned(torch.float32)
    tensors = _result(torch.float32), lse, _result(dtype), lse
    return _compile(rowwise.merge_splits, *tensors, *[_INT] * 3, width, splits, launch_pdl=True)


@functools.cache
def list_key_runs(device: int, columns: int) -> Any:
    tensors = _unaligned(torch.uint8), _aligned(torch.int32)
    return _compile(tables.list_key_runs, *tensors, *[_INT] * 3, columns, num_warps=8)


@functools.cache
def packed_bounds(
    device: int, own: torch.dtype, other: torch.dtype, row_runs: int, column_runs: int
) -> Any:
    tensors, pair = map(_unaligned, (own, other, torch.int32)), (_INT, _INT)
    runs = (pair,) * row_runs, (pair,) * column_runs
    return _compile(tables.packed_bounds, *tensors, *[_INT] * 3, pair, pair, *runs)
