"""`sparsity` in a plan: summarize the blocks, choose among them, and merge in the summaries.

The sums are made from q, k and v as they were given, before quantizing or any exchange, so that
neither changes the choice. A rank sums its part of each block that it touches. Those pieces travel
as tokens do, 128 times fewer, until each rank has all the blocks of its own heads.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .. import quantization
from ..common.memory import part, take
from ..kernels.summaries import block_sums, merge_summaries, summarize_and_choose
from ..masks.router import Rule, Summaries, blocks_of
from ..parallel.exchange import gather_tokens, pack, unpack
from ..parallel.placement import Runs, end_to_end, pool
from ..parallel.ulysses import Heads, scatter_heads
from .blocks import whole_packing
from .inputs import Inputs
from .plan import Plan, shards_of


class Routing(NamedTuple):
    """Of this rank's heads. Only the rows of its own queries are decided."""

    keep: Tensor
    summarized: Tensor
    summaries: Summaries
    first_head: int
    first_kv_head: int

    def of_heads(self, plan: Plan) -> "Routing":
        """The part for a group of those heads."""
        heads, kv_heads = (x[plan.mesh.ulysses.rank] for x in (plan.heads, plan.kv_heads))
        own = range(heads.start - self.first_head, heads.stop - self.first_head)
        of_kv = range(kv_heads.start - self.first_kv_head, kv_heads.stop - self.first_kv_head)
        k, v, log_counts = self.summaries
        summaries = Summaries(part(k, 2, of_kv), part(v, 2, of_kv), log_counts)
        tables = part(self.keep, 1, own), part(self.summarized, 1, own)
        return Routing(*tables, summaries, heads.start, kv_heads.start)


def route(plan: Plan, inputs: Inputs, centre: Tensor | None) -> Routing | None:
    """None on a rank that has no heads. `centre` is what quantizing takes from the keys."""
    problem, options, rank = plan.problem, plan.options, plan.mesh.ulysses.rank
    sums = _sums_of_own_heads(plan, inputs)
    if not plan.heads[rank]:
        return None
    is_banded = options.reach != (None, None) or inputs.cu_seqlens_q is not None
    packing = whole_packing(plan, inputs) if is_banded else None
    rule = Rule(options.sparsity, options.exact_tokens, problem.queries, problem.keys, packing)
    rows = list(map(blocks_of, plan.schedule.query_pool.runs))
    summaries, choice = summarize_and_choose(
        sums, inputs.key_mask, plan.scale, problem.dtype, rule, rows
    )
    if plan.quantized_dtype:  # The queries will be rotated, and their scores centred.
        centre = None if centre is None else part(centre, 1, plan.kv_heads[rank]).contiguous()
        k = quantization.quantize(summaries.k, "k", centre)
        summaries = summaries._replace(
            k=quantization.dequantize(k, problem.head_size, problem.dtype)
        )
    return Routing(*choice, summaries, plan.heads[rank].start, plan.kv_heads[rank].start)


def add_summaries(plan: Plan, routing: Routing, q: Tensor, out: Tensor, lse: Tensor) -> None:
    """In place. q, the output and the LSE are this rank's, after any exchange."""
    if plan.quantized_dtype:
        q = quantization.dequantize(q, plan.problem.head_size, plan.problem.dtype)
    runs = plan.schedule.query_pool.runs
    for run, stored in zip(runs, end_to_end(map(len, runs)), strict=True):
        merge_summaries(
            *(part(q, 1, stored), run.start, routing.summaries, routing.summarized),
            *(plan.scale, plan.options.softcap, part(out, 1, stored), part(lse, 2, stored)),
        )


def _sums_of_own_heads(plan: Plan, inputs: Inputs) -> list[Tensor]:
    """Those of q and k with their squares, and of v, as [batch, all blocks, heads, width]."""
    queries, keys = shards_of(plan.options, plan.problem, plan.mesh)
    shown = None if inputs.key_mask is None else take(inputs.key_mask, 1, plan.own_keys)
    like_q = [_pieces(inputs.q, queries[plan.mesh.rank], None, True)]
    like_k = [_pieces(inputs.k, plan.own_keys, shown, True)]
    like_k.append(_pieces(inputs.v, plan.own_keys, shown, False))
    if plan.mesh.size == 1:
        return like_q + like_k
    if queries == keys:
        return _collect(plan, keys, like_q + like_k, [plan.heads, plan.kv_heads, plan.kv_heads])
    of_queries = _collect(plan, queries, like_q, [plan.heads])
    return of_queries + _collect(plan, keys, like_k, [plan.kv_heads] * 2)


def _pieces(x: Tensor, runs: Runs, shown: Tensor | None, squares: bool) -> Tensor:
    sums = []
    for run, stored in zip(runs, end_to_end(map(len, runs)), strict=True):
        own = None if shown is None else part(shown, 1, stored)
        sums.append(block_sums(part(x, 1, stored), run.start, own, squares))
    sums = sums or [block_sums(x, 0, None, squares)]
    return sums[0] if len(sums) == 1 else torch.cat(sums, 1)


def _collect(
    plan: Plan, runs_by_rank: Sequence[Runs], pieces: list[Tensor], heads: list[Heads]
) -> list[Tensor]:
    """From this rank's pieces with all heads, to whole blocks with this rank's heads."""
    mesh, degree = plan.mesh, plan.mesh.ulysses.size
    blocks = [tuple(map(blocks_of, runs)) for runs in runs_by_rank]
    groups = [pool(blocks[first : first + degree], False) for first in range(0, mesh.size, degree)]
    everything = pool([group.runs for group in groups], False)
    if degree > 1:
        pieces = scatter_heads(mesh.ulysses, groups[mesh.ring.rank], pieces, heads)
    if not plan.heads[mesh.ulysses.rank]:  # Then this rank's whole ring has none.
        return pieces
    arrived = gather_tokens(mesh.ring, everything, pack(pieces, pieces[0].dtype))
    runs, whole = everything.runs, arrived
    if len(runs) > 1:
        whole = arrived.new_zeros((max(run.stop for run in runs), *arrived.shape[1:]))
        for run, stored in zip(runs, end_to_end(map(len, runs)), strict=True):
            part(whole, 0, run).add_(part(arrived, 0, stored))
    return unpack(whole, [x.shape[2:] for x in pieces])
