"""A kernel's options: those that are fixed when it is compiled, and those that are arguments."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..common.dropout import PATCH_SPAN

_PATCH_SPAN = gl.constexpr(PATCH_SPAN)


# The fields of a `Variant` that a call's masks and other options set
OPTIONS = "packed", "key_mask", "bool_mask", "block_mask", "mask_mod", "softcap", "dropout", "bias"


@dataclass(frozen=True)
class Variant:
    """All that is fixed when a kernel is compiled, beside dtypes."""

    width: int  # the head size, rounded up: see Note [Panels]
    value_width: int  # the same for v
    groups: int  # warpgroups, of 64 rows each
    columns: int  # in one step
    stages: int  # steps held in shared memory
    plain: bool = False  # a forward with no option at all, which Stream-K schedules
    paired: bool = False  # two programs share an SM: see `host.tiling.plain_variant`
    rows_are_keys: bool = False
    adds_dq: bool = False  # see `dq_accumulator`
    skips_dk: bool = False  # see `backward_mainloop`
    skips_dv: bool = False
    merges_lse: bool = False  # see `host.forward.Earlier`
    merges_out: bool = False
    packed: bool = False
    key_mask: bool = False
    bool_mask: bool = False
    block_mask: bool = False
    mask_mod: bool = False  # the block mask has partial blocks
    bias: str = ""  # "full", or "shared" by all queries
    bias_grad: str = ""  # the same
    softcap: bool = False
    dropout: bool = False
    fp8: bool = False  # of q and k: see `scaling`
    int8: bool = False
    fp8_values: bool = False  # see `fp8_values`


class Extras(NamedTuple):
    """A call's options. Those that the variant lacks hold stand-ins."""

    scale: Any  # from scores, after any soft cap's tanh, to logits. Without a bias, in base 2.
    before_tanh: Any  # the factor on scores
    rescale: Any  # of dropout
    seed: Any
    bounds: Any  # of packed sequences: int32 [2, rows]
    key_mask: Any  # bytes [batch, keys]
    key_runs: Any  # see `tables.list_key_runs`
    lists: Any  # `TileLists`, or an empty tuple
    bias: Any  # see `host.bias.extras_of`, or an empty tuple


@gluon.constexpr_function
def hides_columns(variant: Variant) -> bool:
    return variant.key_mask and not variant.rows_are_keys


@gluon.constexpr_function
def lists_tiles(variant: Variant) -> bool:
    """See Note [Tile lists]."""
    return variant.bool_mask or variant.block_mask


@gluon.constexpr_function
def lists_runs(variant: Variant) -> bool:
    """A key mask alone has one list for all rows, which one launch makes."""
    return hides_columns(variant) and not lists_tiles(variant)


@gluon.constexpr_function
def reads_bits(variant: Variant) -> bool:
    return variant.bool_mask or (variant.block_mask and hides_columns(variant))


@gluon.constexpr_function
def has_bias(variant: Variant) -> bool:
    return bool(variant.bias)


@gluon.constexpr_function
def is_scaled(variant: Variant) -> bool:
    return variant.fp8 or variant.int8


@gluon.constexpr_function
def skew_mask(variant: Variant) -> int:
    return _PATCH_SPAN.value - 1 if variant.dropout else 0
