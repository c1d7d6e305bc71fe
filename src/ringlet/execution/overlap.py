"""How transfers overlap with compute: Ulysses' groups of heads, and the SMs left to NCCL."""

from collections.abc import Sequence

import torch

from ..backends.problem import Problem
from ..parallel.mesh import Mesh
from ..parallel.schedule import Schedule
from ..parallel.speeds import ATTENTION_FLOPS, best_groups, spare_for
from .inputs import Options

Shapes = Sequence[Sequence[int]]  # of this rank's q, k and v


def head_groups(mesh: Mesh, shapes: Shapes, dtype: torch.dtype, options: Options) -> int:
    """In how many groups even Ulysses sends the heads, or 0 if the call isn't even."""
    ranks, (q, k, v) = mesh.ulysses.size, shapes
    if ranks == 1 or options.quantize or dtype.itemsize == 1:
        return 0
    if options.query_lengths != options.key_lengths or options.query_order != options.key_order:
        return 0
    if q[:2] != k[:2] or k[:3] != v[:3] or not k[2] or q[2] % ranks or k[2] % ranks:
        return 0
    if mesh.ring.size > 1:  # NCCL can deadlock if two process groups' transfers run at once.
        return 1
    demand = _ulysses_demand(ranks, shapes, dtype, options)
    return best_groups(*demand, mesh.ulysses_speed, k[2] // ranks)


def spare_sms_in_ulysses(ranks: int, shapes: Shapes, dtype: torch.dtype, options: Options) -> int:
    seconds, size = _ulysses_demand(ranks, shapes, dtype, options)
    return spare_for(size, seconds)


def spare_sms_in_ring(
    problem: Problem, schedule: Schedule, heads: int, kv_heads: int, sparsity: float
) -> int:
    """`heads` and `kv_heads` are this rank's."""
    pairs = sum(each.block.area for step in schedule.steps for each in step.blocks) * (1 - sparsity)
    width = problem.batch * (problem.head_size + problem.value_size)
    seconds, size = _demand(pairs * heads, problem.keys * kv_heads, width, problem.dtype)
    return spare_for(size, seconds)


def _ulysses_demand(
    ranks: int, shapes: Shapes, dtype: torch.dtype, options: Options
) -> tuple[float, float]:
    (batch, _, heads, head_size), (_, _, kv_heads, value_size) = shapes[0], shapes[2]
    tokens = sum(options.query_lengths)
    pairs = tokens * tokens * heads / ranks / (2 if options.causal else 1) * (1 - options.sparsity)
    rows = tokens * (heads + kv_heads) / ranks * (ranks - 1) / ranks
    return _demand(pairs, rows, batch * (head_size + value_size), dtype)


def _demand(pairs: float, rows: float, width: int, dtype: torch.dtype) -> tuple[float, float]:
    """The seconds to compute so many (query, key) pairs, and the bytes in so many rows."""
    return 2 * pairs * width / ATTENTION_FLOPS, rows * width * dtype.itemsize
