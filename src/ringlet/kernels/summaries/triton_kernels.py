"""The same as Triton kernels. Each program has one head of one block, and reads it once."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...masks import router
from ..common.sizes import tile_widths
from ..common.softcap import LOG2_E, tanh
from .choosing import summarize_and_choose as summarize_and_choose

_BLOCK = tl.constexpr(router.BLOCK)
_LOWEST = tl.constexpr(-1e38)
_ROWS, _COLUMNS = 64, 32  # of a tile of scores. Larger ones leave fewer programs on an SM.


@triton.jit
def _locate(heads: tl.tensor, blocks: tl.tensor) -> tuple:
    """The batch entry, block and head. Neighbouring programs read neighbouring memory."""
    program = tl.program_id(0).to(tl.int64)
    return program // heads // blocks, program // heads % blocks, program % heads


@triton.jit
def _addresses(
    x: tl.tuple, batch: tl.tensor, rows: tl.tensor, head: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    data, strides = x
    columns = tl.arange(0, WIDTH).to(tl.int64)[None, :]
    data += batch * strides[0] + head * strides[2]
    return data + rows.to(tl.int64)[:, None] * strides[1] + columns * strides[3]


@triton.jit(do_not_specialize=["tokens", "heads", "blocks", "skew"])
def sum_blocks(
    x: tl.tuple,  # a tensor and its strides
    shown: tl.tensor,
    sums: tl.tensor,
    tokens: tl.int32,
    heads: tl.int32,
    blocks: tl.int32,
    skew: tl.int32,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    SQUARES: tl.constexpr,
) -> None:
    ROWS: tl.constexpr = min(2048 // WIDTH, _BLOCK)
    batch, block, head = _locate(heads, blocks)
    columns = tl.arange(0, WIDTH)
    total = tl.zeros([ROWS, WIDTH], tl.float64)
    of_squares = tl.zeros([ROWS, WIDTH], tl.float64)
    for top in tl.static_range(0, _BLOCK, ROWS):
        rows = block * _BLOCK - skew + top + tl.arange(0, ROWS)
        real = (rows >= 0) & (rows < tokens)
        if shown is not None:
            real &= tl.load(shown + batch * tokens + rows, real, 0) != 0
        wanted = real[:, None] & (columns < SIZE)[None, :]
        tile = tl.load(_addresses(x, batch, rows, head, WIDTH), wanted, 0.0)
        tile = tile.to(tl.float32).to(tl.float64)
        total += tile
        of_squares += tile * tile
    sums += tl.program_id(0).to(tl.int64) * SIZE * (2 if SQUARES else 1)
    tl.store(sums + columns, tl.sum(total, 0), columns < SIZE)
    if SQUARES:
        tl.store(sums + SIZE + columns, tl.sum(of_squares, 0), columns < SIZE)


_INTEGERS = "tokens heads group blocks key_blocks skew table_batch table_head lse_batch lse_head"


@triton.jit(do_not_specialize=_INTEGERS.split())
def attend_to_summaries(
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    out: tl.tuple,
    log_counts: tl.tensor,
    summarized: tl.tensor,  # from the first block of these queries
    lse: tl.tensor,
    tokens: tl.int32,
    heads: tl.int32,
    group: tl.int32,
    blocks: tl.int32,
    key_blocks: tl.int32,
    skew: tl.int32,
    table_batch: tl.int64,  # These are strides.
    table_head: tl.int64,
    lse_batch: tl.int64,
    lse_head: tl.int64,
    scale: tl.float32,
    softcap: tl.tensor | None,  # Annotated as a float, it could not be None.
    K_SIZE: tl.constexpr,
    V_SIZE: tl.constexpr,
    K_WIDTH: tl.constexpr,
    V_WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    batch, block, head = _locate(heads, blocks)
    rows = block * _BLOCK - skew + tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    real = (rows >= 0) & (rows < tokens)
    in_k = (tl.arange(0, K_WIDTH) < K_SIZE)[None, :]
    in_v = (tl.arange(0, V_WIDTH) < V_SIZE)[None, :]
    summarized += batch * table_batch + head * table_head + block * key_blocks
    lse += batch * lse_batch + head * lse_head + rows
    queries = tl.load(_addresses(q, batch, rows, head, K_WIDTH), real[:, None] & in_k, 0.0)

    # The blocks computed in full count as one more key, whose score is their LSE.
    earlier = tl.load(lse, real, 0.0) * LOG2_E
    highest = tl.maximum(earlier, _LOWEST)
    total = tl.zeros([ROWS], tl.float32)
    weighted = tl.zeros([ROWS, V_WIDTH], tl.float32)
    for left in range(0, key_blocks, COLUMNS):
        columns = left + tl.arange(0, COLUMNS)
        inside = columns < key_blocks
        at = batch, columns, head // group
        keys = tl.load(_addresses(k, *at, K_WIDTH), inside[:, None] & in_k, 0.0)
        scores = tl.dot(queries, keys.T) * scale
        if softcap is not None:
            scores = tanh(scores / softcap) * softcap
        scores += tl.load(log_counts + batch * key_blocks + columns, inside, 0.0)[None, :]
        wanted = tl.load(summarized + columns, inside, 0) != 0
        scores = tl.where(wanted[None, :], scores * LOG2_E, float("-inf"))
        raised = tl.maximum(highest, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - raised[:, None]), tl.exp2(highest - raised)
        highest, total = raised, total * decay + tl.sum(weights, 1)
        values = tl.load(_addresses(v, *at, V_WIDTH), inside[:, None] & in_v, 0.0)
        weighted = tl.dot(weights.to(values.dtype), values, weighted * decay[:, None])

    changed = real & (total > 0)  # The other rows keep their bits.
    share = tl.exp2(earlier - highest)
    total = tl.where(changed, total + share, 1.0)
    results, wanted = _addresses(out, batch, rows, head, V_WIDTH), changed[:, None] & in_v
    weighted += tl.load(results, wanted, 0.0).to(tl.float32) * share[:, None]
    tl.store(results, weighted * (1 / total)[:, None], wanted)
    tl.store(lse, (highest + tl.log2(total)) / LOG2_E, changed)


def block_sums(x: Tensor, skew: int, shown: Tensor | None, sums: Tensor) -> Tensor:
    (batch, tokens, heads, size), blocks = x.shape, sums.shape[1]
    shown = None if shown is None else shown.expand(batch, tokens).contiguous()
    constants = size, tile_widths(size, size)[0], sums.shape[3] > size
    with torch.cuda.device(x.get_device()):
        sum_blocks[batch * blocks * heads,](
            _strided(x), shown, sums, tokens, heads, blocks, skew, *constants
        )
    return sums


def merge_summaries(
    q: Tensor,
    first: int,
    summaries: router.Summaries,
    summarized: Tensor,
    scale: float,
    softcap: float | None,
    out: Tensor,
    lse: Tensor,
) -> None:
    (batch, tokens, heads, size), (k, v, log_counts) = q.shape, summaries
    blocks, sizes = router.blocks_of(range(first, first + tokens)), (size, v.shape[3])
    widths = tile_widths(*sizes)
    own_lse, table = lse if lse.stride(2) == 1 else lse.contiguous(), summarized.contiguous()
    with torch.cuda.device(q.get_device()):
        attend_to_summaries[batch * len(blocks) * heads, router.BLOCK // _ROWS](
            *map(_strided, (q, k, v, out)),
            *(log_counts.contiguous(), table[:, :, blocks.start :], own_lse),
            *(tokens, heads, heads // k.shape[2], len(blocks), k.shape[1], first % router.BLOCK),
            *(*table.stride()[:2], *own_lse.stride()[:2], scale, softcap),
            *(*sizes, *widths, _ROWS, _COLUMNS),
            num_stages=2,
        )
    if own_lse is not lse:
        lse.copy_(own_lse)


def _strided(x: Tensor) -> tuple[Tensor, tuple[int, ...]]:
    return x, x.stride()
