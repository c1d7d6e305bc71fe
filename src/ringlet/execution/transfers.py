"""How K and V reach a rank: round the ring, or where a block mask hides most of them, directly."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ..common.memory import broadcast_part, is_capturing
from ..masks.block_sparse import blocks_of_runs
from ..parallel import ring, sparse_ring
from .inputs import Inputs
from .plan import Plan

# Learning what each rank reads waits for the device. A smaller transfer costs less than that wait.
_LEAST_ELEMENTS = 2**24


def visit(plan: Plan, inputs: Inputs, k: Tensor, v: Tensor) -> Iterator[tuple[int, list[Tensor]]]:
    if reads := _few_reads(plan, inputs.keep):
        return sparse_ring.visit(plan.mesh, plan.schedule, k, v, reads)
    return ring.visit(plan.mesh, plan.schedule, k, v)


def visit_for_gradients(
    plan: Plan, inputs: Inputs, k: Tensor, v: Tensor, differentiate: ring.Differentiate
) -> list[Tensor]:
    if reads := _few_reads(plan, inputs.keep):
        return sparse_ring.visit_for_gradients(plan.mesh, plan.schedule, k, v, differentiate, reads)
    return ring.visit_for_gradients(plan.mesh, plan.schedule, k, v, differentiate)


def _few_reads(plan: Plan, keep: Tensor | None) -> sparse_ring.Reads | None:
    """The router picks from everywhere, and a CUDA graph is replayed on other masks."""
    problem, schedule, mesh = plan.problem, plan.schedule, plan.mesh
    if keep is None or plan.options.sparsity or len(schedule.steps) == 1:
        return None
    heads, kv_heads = plan.heads[mesh.ulysses.rank], plan.kv_heads[mesh.ulysses.rank]
    width = problem.batch * len(kv_heads) * (problem.head_size + problem.value_size)
    is_small = problem.keys // mesh.ring.size * width < _LEAST_ELEMENTS
    if not keep.is_cpu and (is_small or is_capturing(keep.device)):
        return None
    height, width = plan.options.block_size
    rows = blocks_of_runs(broadcast_part(keep, 1, heads), 2, schedule.query_pool.runs, height)
    seen = rows.any(dim=(0, 1, 2))
    own = [
        blocks_of_runs(seen, 0, step.keys, width).any() if step.blocks else seen.new_zeros(())
        for step in schedule.steps
    ]
    reads = mesh.ring.all_gather(torch.stack(own).byte()).tolist()
    return reads if sparse_ring.saves_transfers(schedule, reads) else None
