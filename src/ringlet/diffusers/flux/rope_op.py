"""The fused norm, RoPE and pack, as an op for compiled graphs."""

import itertools
from typing import Any

import torch
from torch import Tensor


def _result(x: Tensor, shape: list[int], pack: list[int] | None, dtype: torch.dtype) -> Tensor:
    if pack is not None:
        (batch, tokens, heads, size), (ranks, groups, _) = shape, pack
        shape = [ranks, tokens, batch, 3 * heads // ranks // groups * size]
    return x.new_empty(shape, dtype=dtype)


@torch.library.custom_op("ringlet::rope", mutates_args=(), tags=[torch.Tag.flexible_layout])
def rope(
    xs: list[Tensor],
    biases: list[Tensor | None],
    weights: list[Tensor | None],
    eps: list[float],
    cos: Tensor,
    sin: Tensor,
    shape: list[int],
    pack: list[int] | None,
    dtype: torch.dtype,
) -> Tensor:
    """A tensor of `shape`, joined from streams. The first four lists have an entry for each.

    With `pack`, which is (ranks, groups, group), they go on with those of k and v, and the result
    is that group's buffer from `even_ulysses.pack`.
    """
    from .rope_kernel import Operand, apply_rope  # It imports Triton.

    result, (batch, _, heads, size) = _result(xs[0], shape, pack, dtype), shape
    ranks, groups, group = pack or (1, 1, 0)
    by_group = ranks, groups, heads // ranks // groups, size
    if pack is None:
        places = [result.unsqueeze(2)]
    else:
        places = list(result.transpose(0, 2).unflatten(3, (3, -1, size)).unbind(3))
    lengths = [x.numel() // (batch * heads * size) for x in xs[: len(xs) // len(places)]]

    def operand(n: int, out: Tensor) -> Operand:
        x, bias = xs[n].reshape(batch, out.shape[1], *by_group)[:, :, :, group], biases[n]
        if bias is not None:
            bias = bias.view(by_group)[:, group].expand(x.shape)
        return Operand(x, bias, weights[n], eps[n], out)

    for stream, span in enumerate(itertools.pairwise([0, *itertools.accumulate(lengths)])):
        own = slice(*span)
        operands = [operand(n * len(lengths) + stream, x[:, own]) for n, x in enumerate(places)]
        apply_rope(operands, cos[own], sin[own])
    return result


@rope.register_fake
def _(xs: list[Tensor], *arguments: Any) -> Tensor:
    *_, shape, pack, dtype = arguments
    return _result(xs[0], shape, pack, dtype)
