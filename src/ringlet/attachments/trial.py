"""The trial of whether a function treats each token alone."""

import functools
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from .effects import tensors_in, undone

FAILS = "fails on other numbers of tokens"


def why_not_tokenwise(function: Callable[[Tensor], Any], x: Tensor, dim: int) -> str | None:
    """None if `function` gives for shards of `x` along `dim` the shards of what it gives for `x`.

    It may return several tensors. The reason reads on from the function's name. The random state
    and whatever the function records are left as they were. Give it 8 tokens or more, all unlike.
    """
    length = x.shape[dim]
    # A short shard shows up any statistic. Hooks take a single token for a step of decoding.
    cuts = sorted({0, min(2, length), min(max(length // 3, 4), length), length})
    try:
        whole = _run(function, x)
        shards = [_run(function, x.narrow(dim, a, b - a)) for a, b in pairwise(cuts)]
    except Exception as error:
        return f"{FAILS} ({type(error).__name__}: {error})"
    agree = functools.partial(_agree, length)
    if all(len(shard) == len(whole) for shard in shards) and all(map(agree, whole, *shards)):
        return None
    return "mixes tokens, depends on their number or positions, or draws noise for each"


def _run(function: Callable[[Tensor], Any], x: Tensor) -> list[Tensor]:
    with torch.no_grad(), undone(function, x.device):
        result = function(x.clone(memory_format=torch.contiguous_format))
        return [y.clone() for y in tensors_in(result)]


def _agree(length: int, whole: Tensor, *shards: Tensor) -> bool:
    if any(shard.dim() != whole.dim() for shard in shards):
        return False
    dims = {d for shard in shards for d, size in enumerate(shard.shape) if size != whole.shape[d]}
    if not dims:  # It has no tokens.
        return all(_is_close(whole, shard) for shard in shards)
    dim = min(dims)
    if len(dims) > 1 or sum(shard.shape[dim] for shard in shards) != whole.shape[dim]:
        return False
    if _is_close(whole, torch.cat(shards, dim)):
        return True
    rows = whole.shape[dim] // length  # A router flattens the batch and the tokens.
    if rows < 2 or any(shard.shape[dim] % rows for shard in shards):
        return False
    joined = torch.cat([shard.unflatten(dim, (rows, -1)) for shard in shards], dim + 1)
    return _is_close(whole, joined.flatten(dim, dim + 1))


def _is_close(a: Tensor, b: Tensor) -> bool:
    """A GEMM may round differently for another number of rows."""
    if torch.equal(a, b) or not a.is_floating_point():
        return torch.equal(a, b)
    step = torch.finfo(a.dtype).eps
    if torch.is_autocast_enabled(a.device.type):
        step = max(step, torch.finfo(torch.get_autocast_dtype(a.device.type)).eps)
    elif (
        a.dtype == torch.float32
        and a.is_cuda
        and torch.backends.cuda.matmul.fp32_precision == "tf32"
    ):
        step = 2**-10
    a, b = (x.float().nan_to_num(0, 0, 0) for x in (a, b))
    return bool((a - b).abs().max() <= max(2 * step, 1e-5) * a.abs().max())
