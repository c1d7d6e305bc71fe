"""The epilogues: scaling a warpgroup's accumulators, and storing them."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from . import backward_mainloop, mainloop, scaling, softmax
from .backward_mainloop import is_cramped
from .block_range import BlockRange
from .global_memory import load_rows, store_rows
from .registers import ROWS
from .variant import has_bias

_LN_2 = gl.constexpr(0.6931471805599453)


@gluon.jit
def store_output(
    params: mainloop.Params,
    block_range: BlockRange,
    shift: gl.tensor,
    total: gl.tensor,
    weighted: gl.tensor,
    is_second_pass: gl.tensor,
    GROUP: gl.constexpr,
    V: gl.constexpr,
) -> None:
    rows = block_range.top + GROUP * ROWS + gl.arange(0, ROWS, total.type.layout)
    wanted = (rows >= 0) & (rows < params.sizes.rows)
    lse_at = (
        params.lse
        + (block_range.slot.to(gl.int64) * params.sizes.heads + block_range.head)
        * params.sizes.rows
        + rows
    )
    if is_second_pass:
        first_try = gl.load(lse_at, wanted, 0.0, volatile=True)
        wanted = first_try != first_try
    if has_bias(V) and is_second_pass:  # The shift is then in natural units.
        lse = shift + gl.log2(total) * _LN_2
    else:
        lse = (shift + gl.log2(total)) * _LN_2
    factor = gl.where(total == 0, 0.0, params.out.factor / total)
    if V.fp8_values:
        factor *= scaling.of_values(params.factors, params.sizes, block_range)
    if V.merges_lse:
        earlier_at, batch_stride, head_stride, row_stride = params.earlier_lse
        earlier_at += (
            block_range.batch.to(gl.int64) * batch_stride
            + block_range.head.to(gl.int64) * head_stride
        )
        earlier_at += rows * row_stride
        earlier = gl.load(
            earlier_at, wanted & (block_range.slot == block_range.batch), float("-inf")
        )
        lse, own_share, earlier_share = softmax.merged(lse, earlier)
        factor *= own_share
    out = softmax.times_rows(weighted, factor)
    gl.store(lse_at, lse, wanted)
    if V.merges_out:
        if not is_second_pass:  # The second pass will need what is there.
            wanted &= total == total
        out += softmax.times_rows(
            load_rows(params.out, block_range.batch, block_range.head, rows, wanted, out),
            earlier_share,
        )
        gl.store(earlier_at, lse, wanted)
    store_rows(params.out, block_range.slot, block_range.head, rows, wanted, out)


@gluon.jit
def store_gradients(
    params: backward_mainloop.Params,
    block_range: BlockRange,
    sums: gl.tuple,
    GROUP: gl.constexpr,
    V: gl.constexpr,
) -> None:
    rows = (
        block_range.top + GROUP * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, sums[0].type.layout))
    )
    wanted = (rows >= 0) & (rows < params.sizes.rows)
    for side in gl.static_range(len(params.results)):
        result = params.results[side]
        gradient = sums[side] * result.factor
        store_rows(
            result, block_range.batch, block_range.head, rows, wanted, gradient, is_cramped(V)
        )
