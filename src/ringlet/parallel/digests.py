"""Small summaries of tensors, by which ranks compare them. Each depends on the elements' order."""

import torch
import torch.nn.functional as F
from torch import Tensor

_ODD = 0x9E3779B97F4A7C15 - 2**64  # Multiplying by it spreads an index over all 64 bits.
_DIRECTIONS = 8  # With so many, 1 in 100,000 pairs of unrelated rows seem alike.
_LARGEST = 1e12  # Sums of squares of such numbers stay finite.


def checksum(x: Tensor, words_in_a_run: int = 1) -> Tensor:
    """One int64 from the bits of `x`. Longer runs are quicker, but blind to the order in a run."""
    x = x.resolve_conj().squeeze()  # One expanded element counts as contiguous, with stride 0.
    data, run = x.contiguous().view(-1).view(torch.uint8), 8 * words_in_a_run
    if len(data) % run or data.storage_offset() % 8:
        data = F.pad(data, (0, run - len(data) % run))
    sums = data.view(torch.int64).view(-1, words_in_a_run).sum(1)
    weights = torch.arange(1, len(sums) + 1, device=x.device).mul_(_ODD)
    return weights.mul_(weights).bitwise_or_(1).mul_(sums).sum()


def sketch(x: Tensor) -> tuple[Tensor, Tensor]:
    """The sum of the rows, and each row along a few fixed directions, which keeps distances."""
    x = torch.view_as_real(x.resolve_conj()).flatten(-2) if x.is_complex() and x.dim() else x
    rows = torch.atleast_2d(x).flatten(0, -2).float().nan_to_num(0, _LARGEST, -_LARGEST)
    count = rows.shape[1] * _DIRECTIONS
    directions = torch.arange(1, count + 1, device=x.device, dtype=rows.dtype).square_().sin_()
    with torch.autocast(x.device.type, enabled=False):
        return rows.sum(0, keepdim=True), rows @ directions.view(-1, _DIRECTIONS)
