"""Launching the kernels that make a call's tables."""

import torch
from torch import Tensor

from ....packing import NO_LIMIT, Packing
from ...sizes import Sizes
from ..compat import starter
from ..tables import RECORD
from . import binaries


def list_key_runs(key_mask: Tensor, columns: int, skew: int) -> Tensor:
    device, (batch, keys) = key_mask.get_device(), key_mask.shape
    runs = -(-(keys + skew) // columns)
    table = key_mask.new_empty(batch, runs + 1, RECORD.value, dtype=torch.int32)
    start = starter(binaries.list_key_runs(device, columns), device, batch)
    start(key_mask, table, keys, skew, runs, columns)
    return table


def packed_bounds(packing: Packing, sizes: Sizes) -> Tensor:
    """For a packing whose queries are the rows."""
    own, other = packing.cu_seqlens_q.contiguous(), packing.cu_seqlens_k.contiguous()
    device, sequences = own.get_device(), len(own) - 1
    bounds = own.new_empty(2, sizes.rows, dtype=torch.int32)
    runs = [
        tuple([(run.start, run.stop) for run in side])
        for side in (packing.query_runs, packing.key_runs)
    ]
    kernel = binaries.packed_bounds(device, own.dtype, other.dtype, *map(len, runs))
    starter(kernel, device, -(-sizes.rows // 128))(
        *(own, other, bounds, sequences, sequences.bit_length(), sizes.rows),
        (sizes.first_row, sizes.first_column),
        tuple([NO_LIMIT if side is None else side for side in (packing.left, packing.right)]),
        *runs,
    )
    return bounds
