"""From a call's additive mask to what TMA can read."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...common.call import Call
from ..registers import ROWS
from ..variant import Variant, skew_mask
from .launcher import Launcher

_ALIGNMENT = 8  # elements of 16 bits


def flags_of(call: Call) -> dict[str, Any]:
    """The fields of a `Variant`."""
    if call.mask is None or call.mask.dtype == torch.bool:
        return {}
    flags = {"bias": "full" if call.mask.shape[2] > 1 else "shared"}  # A plan knows no strides.
    if call.mask_grad is not None:
        flags["bias_grad"] = "full" if call.mask_grad.shape[2] > 1 else "shared"
    return flags


def tile_of(variant: Variant) -> tuple[int, int]:
    """Its queries and keys."""
    queries, keys = ROWS.value * variant.groups, variant.columns
    queries, keys = (keys, queries) if variant.rows_are_keys else (queries, keys)
    return queries if variant.bias == "full" else 1, keys


def extras_of(call: Call, variant: Variant) -> tuple[Any, ...]:
    """Whether it varies by key, and any gradient with its strides."""
    assert call.mask is not None
    if call.mask_grad is None or not variant.bias_grad:
        return (int(_varies(call.mask, 3)),)
    strides = [call.mask_grad.stride(dim) * _varies(call.mask_grad, dim) for dim in range(4)]
    return int(_varies(call.mask, 3)), call.mask_grad, *strides


def tensor_map(
    kernel: Launcher, index: int, call: Call, variant: Variant, batch: int, heads: int
) -> tuple[Tensor, tuple[Any, ...]]:
    """The tensor has to live until the launch."""
    assert call.mask is not None
    bias = call.mask[tuple(slice(None if _varies(call.mask, dim) else 1) for dim in range(4))]
    skew = call.first_key & skew_mask.fn(variant)
    if bias.shape[3] == 1:  # One tile then serves all keys.
        bias, skew = bias.expand(-1, -1, -1, tile_of(variant)[1]), 0
    strides = [bias.stride(dim) * (bias.shape[dim] > 1) for dim in range(3)]
    is_aligned = not any(x % _ALIGNMENT for x in (*strides, bias.data_ptr() // 2))
    if skew or bias.stride(3) != 1 or not is_aligned:
        bias = F.pad(bias, (skew, -(skew + bias.shape[3]) % _ALIGNMENT)).contiguous()
        strides = [bias.stride(dim) * (bias.shape[dim] > 1) for dim in range(3)]
    shape = batch, call.mask.shape[2], heads, bias.shape[3]
    by_batch, by_head, by_query = strides
    return bias, kernel.tensor_map(index, bias.data_ptr(), shape, (by_batch, by_query, by_head, 1))


def _varies(mask: Tensor, dim: int) -> bool:
    return mask.shape[dim] > 1 and mask.stride(dim) != 0
