"""From tensors and a `Call` to the arguments that the forward and the backward both take."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ....common.memory import aligned
from ...common.call import Call
from ...common.sizes import Sizes
from ...common.softcap import LOG2_E
from ...common.tile_lists import Tiles, differs_by_head, tile_lists
from ..global_memory import UNIT
from ..registers import ROWS
from ..variant import OPTIONS, Extras, Variant, lists_runs, lists_tiles, reads_bits, skew_mask
from . import bias
from .tables import list_key_runs, packed_bounds

# An H100's L2 is two halves of 25 MiB, each of which caches what its own SMs read.
_CACHED_BYTES = 16 * 2**20
_UNIT, _LOG2_E = UNIT.value, LOG2_E.value

# `torch.empty_strided(sizes, strides, dtype)` on the current GPU, in under half its time.
# Inductor's own code allocates with it.
allocate = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]


@functools.cache
def sm_count(device: int) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


def usable_sms(device: int, call: Call) -> int:
    total = sm_count(device)
    return max(total - call.spare_multiprocessors, total // 2)  # A slice of a GPU has few.


def widths_for(head_size: int, value_size: int, is_8_bit: bool = False) -> tuple[int, int]:
    """The columns that the GEMMs take of K and of V. TMA fills the rest with zeros.

    Each pair is a kernel to compile, so they differ only for DeepSeek's sizes.
    """
    widths = (64, 128, 256) if is_8_bit else (64, 80, 96, 128, 192, 256)
    width = next(width for width in widths if width >= max(head_size, value_size))
    return width, 128 if width == 192 and value_size <= 128 else width


def option_flags(call: Call) -> dict[str, Any]:
    """The fields of a `Variant` that a call's options set."""
    of_bias = bias.flags_of(call)
    given = call.packing, call.key_mask, None if of_bias else call.mask, call.block_mask
    values = zip(
        OPTIONS[:-1], (*given, call.partial_blocks, call.softcap, call.dropout), strict=True
    )
    return {name: True for name, value in values if value is not None} | of_bias


def kind_of(call: Call) -> tuple[Any, ...]:
    """For the key of a cached launch: all of a call but its tensors, its band and its position."""
    return (
        call.scale,
        call.softcap,
        call.packing is None,
        call.key_mask is None,
        call.mask is call.block_mask is None
        or (*option_flags(call).items(), differs_by_head(call)),
        call.dropout and (call.dropout.threshold, call.first_query),
        call.deterministic,
        call.partial,
        call.wants_lse,
        call.memory_order,
        call.spare_multiprocessors,
        call.backward_follows,
    )


def for_tma(x: Tensor) -> Tensor:
    return aligned(x, may_broadcast=True)


def geometry(strides: Sequence[int], size: int) -> tuple[tuple[int, int, int], int]:
    """The `strides` and `size` of a `GlobalTensor`."""
    return (strides[0] // _UNIT, strides[1] // _UNIT, strides[2] // _UNIT), size // _UNIT


def skew(first: int, variant: Variant) -> int:
    return first & skew_mask.fn(variant)


def tiles_in_head(sizes: Sizes, variant: Variant) -> int:
    return -(-(sizes.rows + skew(sizes.first_row, variant)) // (ROWS.value * variant.groups))


def is_banded(call: Call) -> bool:
    return call.lo is not None or call.hi is not None


def section_for(call: Call, bytes_in_head: float) -> int:
    """How many heads to work on together, so that their longest tiles can all go first."""
    if not (is_banded(call) or call.packing):
        return 1  # All tiles are alike.
    return max(int(_CACHED_BYTES // bytes_in_head), 1)


def scalar_extras(call: Call) -> Extras:
    """With stand-ins for the tensors."""
    base = 1.0 if bias.flags_of(call) else _LOG2_E
    scales = (call.softcap or call.scale) * base, call.scale / (call.softcap or 1)
    return Extras(*scales, call.dropout.rescale if call.dropout else 1.0, 0, 0, 0, 0, (), ())


def with_tensors(extras: Extras, call: Call, sizes: Sizes, variant: Variant) -> Extras:
    """This launches the kernels that make the tables."""
    key_mask: Any = 0
    key_runs: Any = 0
    if call.key_mask is not None:
        key_mask = call.key_mask.contiguous()
        if lists_runs.fn(variant):
            key_runs = list_key_runs(key_mask, variant.columns, skew(call.first_key, variant))
    bounds = packed_bounds(call.packing, sizes, variant) if call.packing else None
    lists: Any = ()
    if lists_tiles.fn(variant):
        skews = skew(sizes.first_row, variant), skew(sizes.first_column, variant)
        tiles = Tiles(ROWS.value * variant.groups, variant.columns, *skews, variant.rows_are_keys)
        lists = tile_lists(call, sizes, tiles, bounds, reads_bits.fn(variant))
    seed = call.dropout.seed if call.dropout else 0
    tables = 0 if bounds is None else bounds, key_mask, key_runs, lists
    return Extras(*extras[:3], seed, *tables, bias.extras_of(call, variant) if variant.bias else ())
