"""An additive mask: its tiles, and its gradient.

A tile arrives by TMA beside the first tile of its step, and shares that slot's barriers. It has one
row if all queries share the bias. With a bias, scores are kept in natural units, as a mask may hold
the lowest finite number, which no factor above 1 leaves finite.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from ..common.sizes import Sizes
from .block_range import BlockRange, skew
from .compat import tma_load
from .pipeline import Pipeline
from .registers import ROWS
from .variant import Extras


@gluon.jit
def open_slots(source: tma.tensor_descriptor, V: gl.constexpr) -> gl.shared_memory_descriptor:
    shape: gl.constexpr = [V.stages] + source.block_type.shape
    return gl.allocate_shared_memory(source.dtype, shape, source.layout)


@gluon.jit
def fill_beside(
    pipeline: Pipeline,
    slots: gl.shared_memory_descriptor,
    number: gl.tensor,
    sources: gl.tuple,
    sizes: Sizes,
    extras: Extras,
    block_range: BlockRange,
    heads: gl.tuple,
    left: gl.tensor,
    V: gl.constexpr,
) -> None:
    """In place of `pipeline.fill`. `sources` and `heads` are the pipeline's, then the bias's."""
    if V.rows_are_keys:
        query, key = left, block_range.top + skew(sizes.first_row, V)
    else:
        query, key = block_range.top, left + skew(sizes.first_column, V)
    corner = [block_range.batch, heads[1], query * (V.bias == "full"), key * extras.bias[0]]
    filled = pipeline.filled.index(pipeline.index(number))
    mbarrier.expect(filled, sources[0].block_type.nbytes + sources[1].block_type.nbytes)
    tma_load(sources[0], [block_range.batch, heads[0], left, 0], filled, pipeline.slot(number))
    tma_load(sources[1], corner, filled, slots.index(pipeline.index(number)))


@gluon.jit
def add(
    scores: gl.tensor,
    slot: gl.shared_memory_descriptor,
    extras: Extras,
    GROUP: gl.constexpr,
    V: gl.constexpr,
) -> gl.tensor:
    tile = slot.reshape([slot.shape[2], slot.shape[3]])
    if V.rows_are_keys:
        tile = tile.permute([1, 0])
    if V.rows_are_keys or V.bias == "full":
        tile = tile.slice(GROUP * ROWS, ROWS)
    return scores * extras.scale + tile.load(scores.type.layout).to(gl.float32)


@gluon.jit
def add_gradient(
    d_logits: gl.tensor,
    sizes: Sizes,
    extras: Extras,
    block_range: BlockRange,
    head: gl.tensor,
    left: gl.tensor,
    GROUP: gl.constexpr,
    V: gl.constexpr,
) -> None:
    """From the pass whose rows are keys."""
    _, data, batch_stride, head_stride, query_stride, key_stride = extras.bias
    LAYOUT: gl.constexpr = d_logits.type.layout
    keys = block_range.top + GROUP * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))
    real = (keys >= 0) & (keys < sizes.rows)
    data += block_range.batch * batch_stride + head * head_stride + keys * key_stride
    if V.bias_grad == "shared":  # One addition for each query would be slow, and round more.
        gl.atomic_add(data, gl.sum(d_logits, 1), real, sem="relaxed")
    else:
        queries = left + gl.arange(0, V.columns, gl.SliceLayout(0, LAYOUT))[None, :]
        inside = real[:, None] & (queries >= 0) & (queries < sizes.columns)
        gl.atomic_add(data[:, None] + queries * query_stride, d_logits, inside, sem="relaxed")
