"""Whether `sparsity` would make a call faster.

It is judged from the whole call, and not from a rank's share, so that every strategy decides alike.
"""

from typing import NamedTuple

from ..backends.problem import Problem
from ..masks.router import BLOCK


class _Costs(NamedTuple):
    fma: float  # seconds for each multiply-add of dense attention
    kept: float  # a kept block's time, over its time in dense attention
    summary: float  # the same for a block that is summarized
    element: float  # seconds for each element of q, k, v and the output
    call: float  # seconds
    launches: float  # seconds on the host, which an eager call takes at least


# They were measured on an H100, and on one core of a server.
_GPU = _Costs(fma=2.6e-15, kept=1.1, summary=0.02, element=1.2e-12, call=1e-4, launches=8.5e-4)
_CPU = _Costs(fma=2.5e-11, kept=2.5, summary=0.05, element=6e-9, call=5e-3, launches=0)


def sparsity_gains(problem: Problem, pairs: int, sparsity: float) -> bool:
    """`pairs` of a query and a key are visible in each head."""
    costs = _CPU if problem.device.type == "cpu" else _GPU
    width = problem.batch * (problem.head_size + problem.value_size)
    # Whole blocks are kept, and a band's edge and first block always are.
    least = 3 if problem.features & {"causal", "window", "packed"} else 1
    rows = -(-problem.queries // BLOCK) * BLOCK
    kept = max((1 - sparsity) * pairs + BLOCK * rows / 2, least * BLOCK * rows)
    saved = (pairs * (1 - costs.summary) - kept * costs.kept) * problem.heads * costs.fma
    spent = (problem.queries * problem.heads + problem.keys * problem.kv_heads) * costs.element
    dense = pairs * problem.heads * width * costs.fma
    return (saved - spent) * width > costs.call and dense > costs.launches
