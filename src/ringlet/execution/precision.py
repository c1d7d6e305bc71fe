"""Whether a call runs on 8 bits."""

import torch

from ..backends.contract import Backend, MergingBackend
from ..backends.problem import Problem
from ..masks.band import Block
from ..quantization import FP8
from .inputs import Options

# In seconds, on an H100.
_SAVED_FOR_EACH_FMA = 0.8e-15  # under a causal mask; with none it is half as much again
_SPENT_ON_EACH_ELEMENT = 1.5e-12
_SPENT_ON_LAUNCHES = 5e-5


def quantized_dtype(
    options: Options,
    problem: Problem,
    visible: Block | None,
    sequences: int | None,
    backend: Backend,
) -> torch.dtype | None:
    """FP8, int8, or None to leave q, k and v as they are. `sequences` is for packed input."""
    if problem.fp8:
        return FP8
    if not (options.quantize and visible):
        return None
    if options.quantize == "always" or options.mesh:
        return torch.int8
    if not isinstance(backend, MergingBackend):  # Named, it shows what int8 does to the result.
        return torch.int8 if "quantize" in problem.features else None
    pairs = int(fewest_pairs(problem, visible, sequences) * (1 - options.sparsity))
    return (
        torch.int8 if _int8_gains(problem, pairs) and backend.reads(torch.int8, problem) else None
    )


def fewest_pairs(problem: Problem, visible: Block, sequences: int | None) -> int:
    """Visible pairs of a query and a key. Packed sequences have the fewest if they are equal."""
    if sequences is None:
        return visible.area
    return min(visible.area, problem.queries * problem.keys // (2 * max(sequences, 1)))


def _int8_gains(problem: Problem, pairs: int) -> bool:
    """Whether `hopper` saves more time on int8 than quantizing takes."""
    rows = problem.queries * problem.heads + problem.keys * problem.kv_heads
    saved = pairs * problem.heads * _SAVED_FOR_EACH_FMA - rows * _SPENT_ON_EACH_ELEMENT
    return saved * problem.batch * problem.head_size > _SPENT_ON_LAUNCHES
