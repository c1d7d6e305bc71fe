"""The router of `masks/router.py` as two Triton kernels, with one GEMM between them.

In plain PyTorch it takes 50 to 120 launches, for which the host needs longer than the GPU does for
all of attention on 16,000 tokens.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...masks import router
from ...masks.varlen import NO_LIMIT

_BLOCK, _DEVIATIONS = tl.constexpr(router.BLOCK), tl.constexpr(router.DEVIATIONS)
_NO_LIMIT, _LOWEST = tl.constexpr(NO_LIMIT), tl.constexpr(-(2**31))
_INFINITY = tl.constexpr(float("inf"))


@triton.jit
def _load_sums(
    x: tl.tuple, place: tl.tuple, first: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    data, strides = x
    data += place[0] * strides[0] + place[1] * strides[1] + place[2] * strides[2]
    columns = tl.arange(0, WIDTH)
    return tl.load(data + (first + columns) * strides[3], columns < SIZE, 0.0)


@triton.jit
def _store_row(rows: tl.tensor, row: tl.tensor, x: tl.tensor, SIZE: tl.constexpr) -> None:
    columns = tl.arange(0, x.shape[0])
    tl.store(rows + row * SIZE + columns, x, columns < SIZE)


@triton.jit
def _finite(x: tl.tensor) -> tl.tensor:
    return tl.where(tl.abs(x) < _INFINITY, x, 0.0).to(tl.float32)


_SIZES = "shown_batch shown_key batches heads group queries keys"


@triton.jit(do_not_specialize=_SIZES.split())
def describe_blocks(
    q: tl.tuple,  # sums, each with its strides
    k: tl.tuple,
    v: tl.tuple,
    shown: tl.tensor | None,
    q_moments: tl.tensor,  # [mean or mean square, batch, K/V heads, blocks, group, size]
    k_moments: tl.tensor,  # [mean or variance, batch, K/V heads, blocks, size]
    bias: tl.tensor,  # [batch, K/V heads, blocks]: what is added to a block's scores
    k_means: tl.tensor,  # These three are the summaries.
    v_means: tl.tensor,
    log_counts: tl.tensor,
    shown_batch: tl.int64,  # `shown`'s strides
    shown_key: tl.int64,
    batches: tl.int64,
    heads: tl.int32,
    group: tl.int32,
    queries: tl.int32,
    keys: tl.int32,
    scale: tl.float32,
    K_SIZE: tl.constexpr,
    V_SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    height, width, kv_heads = tl.cdiv(queries, _BLOCK), tl.cdiv(keys, _BLOCK), heads // group
    program, blocks = tl.program_id(0).to(tl.int64), tl.maximum(height, width)
    batch, block, head = program // heads // blocks, program // heads % blocks, program % heads
    place = batch, block, head
    if block < height:
        factor = tl.cast(scale, tl.float64)
        each = factor / tl.minimum(queries - block * _BLOCK, _BLOCK).to(tl.float64)
        row = ((batch * kv_heads + head // group) * height + block) * group + head % group
        _store_row(q_moments, row, _load_sums(q, place, 0, K_SIZE, WIDTH) * each, K_SIZE)
        squares = _load_sums(q, place, K_SIZE, K_SIZE, WIDTH) * each * factor
        _store_row(q_moments, batches * heads * height + row, squares, K_SIZE)
    if (block < width) & (head < kv_heads):
        tokens = block * _BLOCK + tl.arange(0, _BLOCK)
        real = tokens < keys
        if shown is not None:
            real &= tl.load(shown + batch * shown_batch + tokens * shown_key, real, 0) != 0
        count = tl.sum(real.to(tl.int32)).to(tl.float64)
        divisor = tl.maximum(count, 1.0)
        mean = _load_sums(k, place, 0, K_SIZE, WIDTH) / divisor
        variance = _load_sums(k, place, K_SIZE, K_SIZE, WIDTH) / divisor - mean * mean
        value = _load_sums(v, place, 0, V_SIZE, WIDTH) / divisor
        column = (batch * kv_heads + head) * width + block
        _store_row(k_moments, column, mean, K_SIZE)
        _store_row(k_moments, batches * kv_heads * width + column, tl.maximum(variance, 0), K_SIZE)
        is_finite = tl.abs(tl.sum(mean + value)) < _INFINITY
        tl.store(bias + column, tl.where(is_finite, tl.log(count), float("nan")))
        _store_row(k_means, (batch * width + block) * kv_heads + head, _finite(mean), K_SIZE)
        _store_row(v_means, (batch * width + block) * kv_heads + head, _finite(value), V_SIZE)
        tl.store(log_counts + batch * width + block, tl.log(count), head == 0)


@triton.jit
def _sequences_of(positions: tl.tensor, own: tl.tensor, other: tl.tensor, n: tl.tensor) -> tuple:
    """The range of queries and of keys of each one's sequence. Padding has empty ones."""
    sequence, candidates = tl.zeros_like(positions), n
    while candidates > 1:
        half = candidates // 2
        sequence += tl.where(tl.load(own + sequence + half) <= positions, half, 0)
        candidates -= half
    following = tl.minimum(sequence + 1, n - 1)
    return (
        tl.load(own + sequence).to(tl.int32),
        tl.load(own + following).to(tl.int32),
        tl.load(other + sequence).to(tl.int32),
        tl.load(other + following).to(tl.int32),
    )


@triton.jit
def _budget(
    sequences: tl.tuple, widest: tl.tensor, is_causal: tl.tensor, sparsity: tl.tensor
) -> tl.tensor:
    """As in `masks/router.py`, for the sequence of a block's first query."""
    most = tl.minimum(sequences[3] - sequences[2], widest).to(tl.float32)
    least = tl.where(is_causal, tl.maximum(most - (sequences[1] - sequences[0]), 0.0), most)
    even = (1 - sparsity) * (least + most) / 2
    beyond_early_rows = most - tl.sqrt(sparsity * (most - least) * (most + least))
    budgets = tl.ceil(tl.where(even <= least, even, beyond_early_rows) / _BLOCK - 1e-3)
    return tl.sum(tl.where(tl.arange(0, _BLOCK) == 0, budgets, 0.0)).to(tl.int32)


@triton.jit
def _is_among_best(scores: tl.tensor, optional: tl.tensor, budget: tl.tensor) -> tl.tensor:
    """The lowest score that is chosen is found bit by bit, which needs no sort."""
    bits = tl.where(scores == 0, 0, scores.to(tl.int32, bitcast=True))
    ranks = tl.where(optional, bits ^ (bits >> 31 & (2**31 - 1)), _LOWEST)  # ordered as the scores
    lowest = tl.where(tl.sum((ranks >= 0).to(tl.int32)) >= budget, 0, _LOWEST)
    for place in range(31):
        raised = lowest | 2**30 >> place
        lowest = tl.where(tl.sum((ranks >= raised).to(tl.int32)) >= budget, raised, lowest)
    better, ties = ranks > lowest, (ranks == lowest).to(tl.int32)
    return better | (ties != 0) & (tl.cumsum(ties, 0) <= budget - tl.sum(better.to(tl.int32)))


_RULE = """
    half heads group first_row rows queries keys budget exact_start exact_stop offsets left right
    widest is_causal
"""


@triton.jit(do_not_specialize=_RULE.split())
def choose_blocks(
    products: tl.tensor,  # of the moments: [2, batch, K/V heads, rows, group, key blocks]
    bias: tl.tensor,
    keep: tl.tensor,
    summarized: tl.tensor,
    cu_seqlens_q: tl.tensor | None,
    cu_seqlens_k: tl.tensor | None,
    half: tl.int64,  # of the products
    heads: tl.int32,
    group: tl.int32,
    first_row: tl.int32,
    rows: tl.int32,
    queries: tl.int32,
    keys: tl.int32,
    budget: tl.int32,  # if there is no band
    exact_start: tl.int32,  # in blocks
    exact_stop: tl.int32,
    offsets: tl.int32,  # The rest describe the band. This is how many `cu_seqlens_q` has.
    left: tl.int32,
    right: tl.int32,
    widest: tl.int32,
    is_causal: tl.int32,
    sparsity: tl.float32,
    WIDTH: tl.constexpr,
) -> None:
    program, width = tl.program_id(0), tl.cdiv(keys, _BLOCK)
    kv_head = (program // group // rows).to(tl.int64)  # counted on through the batch
    row, columns = first_row + program // group % rows, tl.arange(0, WIDTH)
    inside = columns < width
    products += program.to(tl.int64) * width + columns
    spread = tl.sqrt(tl.load(products + half, inside, 0.0))
    scores = tl.load(products, inside, 0.0) + _DEVIATIONS * spread
    scores = (scores + tl.load(bias + kv_head * width + columns, inside, -_INFINITY)).to(tl.float32)
    visible, optional = inside & ~(scores == -_INFINITY), tl.abs(scores) < _INFINITY
    if cu_seqlens_q is not None:
        positions = tl.minimum(row * _BLOCK + tl.arange(0, _BLOCK), queries - 1)
        sequences = _sequences_of(positions, cu_seqlens_q, cu_seqlens_k, offsets)
        diagonal = positions + (sequences[3] - sequences[1])
        first = tl.maximum(sequences[2], diagonal - left)
        stop = tl.minimum(sequences[3], diagonal + right + 1)
        first, stop = tl.where(first < stop, first, _NO_LIMIT), tl.where(first < stop, stop, 0)
        starts, stops = columns * _BLOCK, tl.minimum((columns + 1) * _BLOCK, keys)
        visible &= (stops > tl.min(first)) & (starts < tl.max(stop))
        optional &= (starts >= tl.max(first)) & (stops <= tl.min(stop))
        optional &= (is_causal == 0) | (columns > tl.min(tl.where(visible, columns, _NO_LIMIT)))
        spent = tl.sum((visible & ~optional).to(tl.int32))
        budget = tl.maximum(_budget(sequences, widest, is_causal != 0, sparsity) - spent, 1)
    optional &= (columns < exact_start) | (columns >= exact_stop)
    optional &= (row < exact_start) | (row >= exact_stop)
    skipped = optional & ~_is_among_best(scores, optional, budget)
    at = ((kv_head * group + program % group) * tl.cdiv(queries, _BLOCK) + row) * width + columns
    tl.store(keep + at, visible & ~skipped, inside)
    tl.store(summarized + at, skipped, inside)


def summarize_and_choose(
    sums: list[Tensor],
    key_mask: Tensor | None,
    scale: float,
    dtype: torch.dtype,
    rule: router.Rule,
    rows: list[range],
) -> tuple[router.Summaries, router.Choice]:
    q, k, v = sums
    (batch, height, heads, _), (_, width, kv_heads, value_size) = q.shape, v.shape
    size, group = k.shape[3] // 2, heads // kv_heads
    q_moments = q.new_empty((2 * batch * kv_heads, height * group, size))
    k_moments, bias = q.new_empty((len(q_moments), width, size)), q.new_empty(v.shape[:3])
    summaries = router.Summaries(
        q.new_empty((batch, width, kv_heads, size), dtype=dtype),
        q.new_empty(v.shape, dtype=dtype),
        q.new_empty((batch, width), dtype=torch.float32),
    )
    parts = router.parts_of(rows, batch * heads * width)
    new_tables = q.new_empty if parts == [range(height)] else q.new_zeros
    choice = router.Choice(
        *[new_tables((batch, heads, height, width), dtype=torch.bool) for _ in "ks"]
    )
    strides = (0, 0) if key_mask is None else key_mask.expand(batch, -1).stride()
    # Each width is compiled, so short sequences share one.
    columns = max(triton.next_power_of_2(width), 256)
    offsets, numbers = _arguments_of(rule)
    with torch.cuda.device(q.get_device()):
        describe_blocks[batch * max(height, width) * heads,](
            *[(x, x.stride()) for x in sums],
            *(key_mask, q_moments, k_moments, bias, *summaries),
            *(*strides, batch, heads, group, rule.queries, rule.keys, scale),
            *(size, value_size, triton.next_power_of_2(max(size, value_size))),
            num_warps=1,
        )
        for part in parts:
            products = q_moments[:, part.start * group : part.stop * group].bmm(k_moments.mT)
            choose_blocks[batch * heads * len(part),](
                *(products, bias, *choice, *offsets),
                *(products.numel() // 2, heads, group, part.start, len(part), *numbers, columns),
                num_warps=min(max(columns // 1024, 1), 16),
            )
    return summaries, choice


def _arguments_of(rule: router.Rule) -> tuple[tuple[Tensor | None, ...], tuple[float, ...]]:
    exact = router.blocks_of(range(*rule.exact_tokens or (0,)))
    numbers = rule.queries, rule.keys, rule.even_budget, exact.start, exact.stop
    if (packing := rule.packing) is None:
        return (None, None), (*numbers, 0, 0, 0, 0, 0, rule.sparsity)
    offsets = packing.cu_seqlens_q.contiguous(), packing.cu_seqlens_k.contiguous()
    left, right = (NO_LIMIT if side is None else side for side in (packing.left, packing.right))
    band = left, right, min(left + right + 1, rule.keys), int(rule.is_causal)
    return offsets, (*numbers, len(offsets[0]), *band, rule.sparsity)
