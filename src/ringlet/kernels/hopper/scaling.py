"""Scores from 8-bit queries and keys. The weights and the values stay in bf16.

Each query has a factor. int8 keys have one for each group (see Note [Groups of keys]), which the
producer puts beside them in shared memory, with the group's norm.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma

from ..common.sizes import Sizes
from .block_range import BlockRange
from .compat import copy_async
from .pipeline import Pipeline
from .registers import ROWS, VECTOR, accumulator_layout, by_lane

FACTOR = gl.constexpr(0)  # words of an int8 row's tail
NORM = gl.constexpr(1)


class Factors(NamedTuple):
    """Each of the first three is a pointer to fp32, and the strides of batch, token and head."""

    q: Any  # FP8's descales, or the tails of int8 rows
    k: Any
    v: Any  # the same for all tokens, and only if the variant has `fp8_values`
    of_step: Any  # [slots of K, word and lane]


@gluon.jit
def open_factors(given: gl.tuple, V: gl.constexpr) -> Factors:
    slots = gl.allocate_shared_memory(gl.float32, [V.stages, 32], VECTOR) if V.int8 else 0
    return Factors(given[0], given[1], given[2], slots)


@gluon.jit
def _at(strided: gl.tuple, batch: gl.tensor, tokens: gl.tensor, head: gl.tensor) -> gl.tensor:
    data, batch_stride, token_stride, head_stride = strided
    data += batch.to(gl.int64) * batch_stride + head.to(gl.int64) * head_stride
    return data + tokens.to(gl.int64) * token_stride


@gluon.jit
def load_step(
    factors: Factors,
    keys: Pipeline,
    number: gl.tensor,
    sizes: Sizes,
    block_range: BlockRange,
    left: gl.tensor,
) -> None:
    """Call this between acquiring and filling the keys' slot, whose barrier then waits for both."""
    index = gl.arange(0, 32, gl.BlockedLayout([1], [32], [1], [0]))
    columns, words = left + index % 4 * 2, index // 4
    pointers = _at(factors.k, block_range.batch, columns, block_range.head // sizes.group) + words
    slot = keys.index(number)
    copy_async(factors.of_step.index(slot), pointers, (columns < sizes.columns) & (words <= NORM))
    async_copy.mbarrier_arrive(keys.filled.index(slot))


@gluon.jit
def of_lanes(factors: Factors, slot: gl.tensor, WORD: gl.constexpr, like: gl.tensor) -> gl.tensor:
    """One word of each group of a step's keys, to broadcast over [rows, lanes] such as `like`."""
    words = factors.of_step.index(slot).slice(4 * WORD, 4)
    return words.load(gl.SliceLayout(0, like.type.layout))[None, :]


@gluon.jit
def of_rows(
    factors: Factors,
    sizes: Sizes,
    block_range: BlockRange,
    WORD: gl.constexpr,
    GROUP: gl.constexpr,
    V: gl.constexpr,
) -> gl.tensor:
    rows = block_range.top + GROUP * ROWS
    rows += gl.arange(0, ROWS, gl.SliceLayout(1, accumulator_layout(V.columns)))
    real = (rows >= 0) & (rows < sizes.rows)
    if V.int8:
        return gl.load(_at(factors.q, block_range.batch, rows, block_range.head) + WORD, real, 1.0)
    else:
        place = block_range.batch, rows, block_range.head // sizes.group
        return gl.load(_at(factors.q, *place), real, 1.0) * gl.load(
            _at(factors.k, *place), real, 1.0
        )


@gluon.jit
def of_values(factors: Factors, sizes: Sizes, block_range: BlockRange) -> gl.tensor:
    return gl.load(
        _at(factors.v, block_range.batch, gl.to_tensor(0), block_range.head // sizes.group)
    )


@gluon.constexpr_function
def gemm_layout(columns: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 32])


@gluon.jit
def start_gemm(q: gl.tensor, keys: gl.shared_memory_descriptor, V: gl.constexpr) -> gl.tensor:
    SUM: gl.constexpr = gl.int32 if V.int8 else gl.float32
    blank = gl.full([ROWS, V.columns], 0, SUM, gemm_layout(V.columns))
    return warpgroup_mma(q, keys, blank, use_acc=False, is_async=True)


@gluon.jit
def over_scores(x: gl.tensor, V: gl.constexpr) -> gl.tensor:
    """From [rows, lanes] to the shape of the scores."""
    LAYOUT: gl.constexpr = accumulator_layout(V.columns)
    split = by_lane(gl.full([ROWS, V.columns], 0, x.dtype, LAYOUT))
    x = gl.convert_layout(x, gl.SliceLayout(1, gl.SliceLayout(3, split.type.layout)), True)
    whole = gl.broadcast(gl.expand_dims(gl.expand_dims(x, 1), 3), split)[0]
    return gl.convert_layout(whole.reshape([ROWS, V.columns]), LAYOUT, assert_trivial=True)


@gluon.jit
def as_scores(factors: Factors, qk: gl.tensor, slot: gl.tensor, V: gl.constexpr) -> gl.tensor:
    """They still lack the factors of their rows."""
    scores = gl.convert_layout(qk, accumulator_layout(V.columns), True).to(gl.float32)
    if V.int8:
        ones = by_row_and_lane(V) + 1
        scores *= over_scores(ones * of_lanes(factors, slot, FACTOR, ones), V)
    return scores


@gluon.jit
def by_row_and_lane(V: gl.constexpr) -> gl.tensor:
    """Zeros, one for each row in each of its threads."""
    zeros = gl.full([ROWS, V.columns], 0, gl.float32, accumulator_layout(V.columns))
    return gl.full([ROWS, 4], 0, gl.float32, gl.sum(gl.sum(by_lane(zeros), 3), 1).type.layout)
