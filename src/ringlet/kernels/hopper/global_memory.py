"""Moving a warpgroup's accumulator to or from a [batch, tokens, heads, size] tensor."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .registers import ROWS

UNIT = gl.constexpr(8)  # Strides and sizes count this many elements, so they are known to align.


class GlobalTensor(NamedTuple):
    data: Any
    strides: Any  # of batch, token and head
    size: Any
    factor: Any  # for the caller to apply


@gluon.constexpr_function
def _wide_layout(width: int, swap: bool) -> gl.DistributedLinearLayout:
    """The four lanes of a row may swap 16-bit columns, so that each stores 16 bytes at once."""
    run = 8 if swap else 2
    columns = [[0, 1 << bit] for bit in range(width.bit_length() - 1)]
    within, across = columns[: run.bit_length() - 1], columns[run.bit_length() - 1 :]
    return gl.DistributedLinearLayout(
        reg_bases=[*within, [8, 0], *across[2:]],
        lane_bases=[*across[:2], [1, 0], [2, 0], [4, 0]],
        warp_bases=[[16, 0], [32, 0]],
        block_bases=[],
        shape=[ROWS.value, width],
    )


@gluon.jit
def _places(
    result: GlobalTensor,
    batch: gl.tensor,
    head: gl.tensor,
    rows: gl.tensor,
    wanted: gl.tensor,
    WIDTH: gl.constexpr,
    SWAP: gl.constexpr,
) -> gl.tuple:
    WIDE: gl.constexpr = _wide_layout(WIDTH, SWAP)
    WIDE_ROWS: gl.constexpr = gl.SliceLayout(1, WIDE)
    offsets = batch.to(gl.int64) * result.strides[0] + head.to(gl.int64) * result.strides[2]
    offsets += gl.convert_layout(rows, WIDE_ROWS).to(gl.int64) * result.strides[1]
    columns = gl.arange(0, WIDTH, gl.SliceLayout(0, WIDE))[None, :]
    wanted = gl.convert_layout(wanted, WIDE_ROWS)[:, None] & (columns < result.size * UNIT)
    return result.data + offsets[:, None] * UNIT + columns, wanted


@gluon.jit
def store_rows(
    result: GlobalTensor,
    batch: gl.tensor,
    head: gl.tensor,
    rows: gl.tensor,
    wanted: gl.tensor,
    values: gl.tensor,
    CRAMPED: gl.constexpr = False,  # no shared memory is left to swap through
) -> None:
    SWAP: gl.constexpr = result.data.dtype.element_ty != gl.float32 and not CRAMPED
    pointers, wanted = _places(result, batch, head, rows, wanted, values.shape[1], SWAP)
    values = values.to(result.data.dtype.element_ty)
    gl.store(pointers, gl.convert_layout(values, pointers.type.layout), wanted)


@gluon.jit
def load_rows(
    result: GlobalTensor,
    batch: gl.tensor,
    head: gl.tensor,
    rows: gl.tensor,
    wanted: gl.tensor,
    like: gl.tensor,
) -> gl.tensor:
    pointers, wanted = _places(result, batch, head, rows, wanted, like.shape[1], False)
    return gl.convert_layout(gl.load(pointers, wanted, 0.0), like.type.layout)
