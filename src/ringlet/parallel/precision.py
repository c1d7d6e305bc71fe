"""Whether a call runs on 8 bits."""

import torch

from ..backends.contract import Backend, MergingBackend
from ..masks import Block
from ..problem import FP8, Inputs, Options, Problem, Specs

# In seconds, on an H100.
_SAVED_FOR_EACH_PRODUCT = 0.8e-15  # under a causal mask; with none it is half as much again
_SPENT_ON_EACH_ELEMENT = 1.5e-12
_SPENT_ON_LAUNCHES = 5e-5


def narrow_dtype(
    specs: Specs, options: Options, problem: Problem, visible: Block | None, backend: Backend
) -> torch.dtype | None:
    """FP8, int8 for codes, or None to leave q, k and v as they are."""
    if specs[0][1] == FP8:
        return FP8
    if not (options.quantize and visible):
        return None
    if options.quantize == "always" or options.team:
        return torch.int8
    if not isinstance(backend, MergingBackend):  # Named, it shows what codes do to the result.
        return torch.int8 if "quantize" in problem.features else None
    offsets = specs[Inputs._fields.index("cu_seqlens_q")]
    pairs = visible.area
    if offsets:  # Sequences of equal length would have the fewest.
        pairs = min(pairs, problem.queries * problem.keys // (2 * max(offsets[0][0] - 1, 1)))
    return (
        torch.int8 if _codes_gain(problem, pairs) and backend.reads(torch.int8, problem) else None
    )


def _codes_gain(problem: Problem, pairs: int) -> bool:
    """Whether `hopper` saves more time on int8 than making the codes takes."""
    rows = problem.queries * problem.heads + problem.keys * problem.kv_heads
    saved = pairs * problem.heads * _SAVED_FOR_EACH_PRODUCT - rows * _SPENT_ON_EACH_ELEMENT
    return saved * problem.batch * problem.head_size > _SPENT_ON_LAUNCHES
