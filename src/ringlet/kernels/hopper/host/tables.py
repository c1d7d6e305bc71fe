"""Launching the kernels that turn a call's key mask and packed lengths into tables."""

import torch
from torch import Tensor

from ....masks.varlen import NO_LIMIT, Packing
from ...common.call import Call
from ...common.sizes import Sizes
from ..tables import RECORD
from ..variant import Variant, lists_runs
from . import binaries
from .launcher import Launcher

_MOST_RUNS = 16  # Each is an argument of the kernel, and a step of an unrolled loop.


def launchers_for(device: int, call: Call, variant: Variant) -> list[Launcher]:
    launchers = [binaries.list_key_runs(device, variant.columns)] * lists_runs.fn(variant)
    if call.packing and _fits_kernel(call.packing):
        launchers.append(_bounds_launcher(device, _by_rows(call.packing, variant)))
    return launchers


def list_key_runs(key_mask: Tensor, columns: int, skew: int) -> Tensor:
    device, (batch, keys) = key_mask.get_device(), key_mask.shape
    runs = -(-(keys + skew) // columns)
    table = key_mask.new_empty(batch, runs + 1, RECORD.value, dtype=torch.int32)
    launch = binaries.list_key_runs(device, columns).launch
    launch(batch, key_mask.data_ptr(), table.data_ptr(), keys, skew, runs, columns)
    return table


def packed_bounds(packing: Packing, sizes: Sizes, variant: Variant) -> Tensor:
    packing = _by_rows(packing, variant)
    if not _fits_kernel(packing):
        return packing.key_bounds(sizes.first_row, sizes.rows).sub_(sizes.first_column)
    own, other = packing.cu_seqlens_q.contiguous(), packing.cu_seqlens_k.contiguous()
    sequences, bounds = len(own) - 1, own.new_empty(2, sizes.rows, dtype=torch.int32)
    launcher = _bounds_launcher(own.get_device(), packing)
    launcher.load()  # It depends on the dtypes and the runs, which vary under one attention kernel.
    launcher.launch(
        -(-sizes.rows // 128),
        *(own, other, bounds, sequences, sequences.bit_length(), sizes.rows),
        (sizes.first_row, sizes.first_column),
        tuple([NO_LIMIT if side is None else side for side in (packing.left, packing.right)]),
        tuple([(run.start, run.stop) for run in packing.query_runs]),
        tuple([(run.start, run.stop) for run in packing.key_runs]),
    )
    return bounds


def _fits_kernel(packing: Packing) -> bool:
    return max(len(packing.query_runs), len(packing.key_runs)) <= _MOST_RUNS


def _by_rows(packing: Packing, variant: Variant) -> Packing:
    return packing.transposed() if variant.rows_are_keys else packing


def _bounds_launcher(device: int, packing: Packing) -> Launcher:
    dtypes = packing.cu_seqlens_q.dtype, packing.cu_seqlens_k.dtype
    return binaries.packed_bounds(device, *dtypes, len(packing.query_runs), len(packing.key_runs))
