"""From tensors and a `Call` to the arguments that both kernels take."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...call import Call
from ...eight_bit import TAIL
from ...sizes import Sizes
from ...softcap import LOG2_E
from ..compat import BareDescriptor
from ..registers import ROWS
from ..results import UNIT, Result
from ..walk import Extras, Variant, skew_mask
from .tables import list_key_runs, packed_bounds

# An H100's L2 is two halves of 25 MiB, each of which caches what its own multiprocessors read.
_CACHED_BYTES = 16 * 2**20


@functools.cache
def multiprocessors(device: int) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


def usable_multiprocessors(device: int, call: Call) -> int:
    total = multiprocessors(device)
    return max(total - call.spare_multiprocessors, total // 2)  # A slice of a GPU has few.


def width_for(*head_sizes: int) -> int:
    """The columns of a tile. TMA fills those beyond the head size with zeros."""
    return next(width for width in (64, 128, 256) if width >= max(head_sizes))


def options_of(call: Call) -> tuple[str, ...]:
    """The fields of a `Variant` that a call's options set."""
    given = call.packing, call.key_mask, call.softcap, call.dropout
    names = "packed", "key_mask", "softcap", "dropout"
    return tuple(name for name, value in zip(names, given, strict=True) if value is not None)


def fits_tma(strides: Sequence[int], itemsize: int) -> bool:
    """TMA needs rows that are contiguous and start on multiples of 16 bytes."""
    return strides[3] == 1 and not any(stride * itemsize % 16 for stride in strides[:3])


def for_tma(x: Tensor) -> Tensor:
    if fits_tma(x.stride(), x.element_size()) and x.data_ptr() % 16 == 0:
        return x
    return x.clone(memory_format=torch.contiguous_format)


def heads_first(values: Sequence[int]) -> tuple[int, ...]:
    return values[0], values[2], values[1], values[3]


def descriptor(x: Tensor) -> BareDescriptor:
    return BareDescriptor(x, heads_first(x.shape), heads_first(x.stride()))


def geometry(x: Tensor) -> tuple[tuple[int, ...], int]:
    """The strides and size of a `Result`."""
    return tuple([stride // UNIT.value for stride in x.stride()[:3]]), x.shape[3] // UNIT.value


def result(x: Tensor, factor: float = 1.0) -> Result:
    return Result(x, *geometry(x), factor)


def factors_for(q: Tensor, k: Tensor, call: Call) -> tuple[Any, ...]:
    """The first two fields of `scaling.Factors`."""
    if call.descales is not None:
        return tuple([(x, *x.stride()) for x in call.descales[:2]])
    return tuple(
        [(x.data_ptr() + x.shape[3] - TAIL, *[n // 4 for n in x.stride()[:3]]) for x in (q, k)]
    )


def skew(first: int, variant: Variant) -> int:
    return first & skew_mask.fn(variant)


def tiles_in_head(sizes: Sizes, variant: Variant) -> int:
    return -(-(sizes.rows + skew(sizes.first_row, variant)) // (ROWS.value * variant.groups))


def is_banded(sizes: Sizes) -> bool:
    return sizes.lo > -sizes.rows or sizes.hi < sizes.columns


def section_for(sizes: Sizes, variant: Variant, bytes_for_each_column: float) -> int:
    """How many heads to work on together, so that their long walks can all go first."""
    if not (is_banded(sizes) or variant.packed):
        return 1  # All walks are alike.
    return max(int(_CACHED_BYTES // (bytes_for_each_column * sizes.columns)), 1)


def extras_for(call: Call, sizes: Sizes, variant: Variant) -> Extras:
    key_mask: Any = 0
    key_runs: Any = 0
    if call.key_mask is not None:
        key_mask = call.key_mask.contiguous().view(torch.uint8)
        if not variant.rows_are_keys:
            key_runs = list_key_runs(key_mask, variant.columns, skew(call.first_key, variant))
    packing = call.packing.transposed() if call.packing and variant.rows_are_keys else call.packing
    return Extras(
        (call.softcap or call.scale) * LOG2_E.value,
        call.scale / (call.softcap or 1),
        call.dropout.rescale if call.dropout else 1.0,
        call.dropout.seed if call.dropout else 0,
        packed_bounds(packing, sizes) if packing else 0,
        key_mask,
        key_runs,
    )
