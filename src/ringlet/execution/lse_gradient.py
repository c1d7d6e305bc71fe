"""The LSE's gradient, on kernels that have no argument for it.

A kernel computes dS = P * (dout . v - dout . out), and the LSE adds P * dlse. A kernel reads `out`
for nothing else, so an `out` whose dot product with dout is less by dlse does both in one pass.
"""

from collections.abc import Callable

import torch
from torch import Tensor

Backward = Callable[[Tensor, Tensor, Tensor], list[Tensor]]  # from dout, out and v

# A row of dout that is all zeros gets this in one channel, which fp32 and bf16 can still divide by.
_TINY = 2.0**-100
# What up to 2**30 such rows leave in dv is under this, and is flushed to zero.
_RESIDUE = 2.0**-70


def backward_through_lse(
    backward: Backward, dout: Tensor, dlse: Tensor, out: Tensor, lse: Tensor, v: Tensor
) -> list[Tensor]:
    dlse = dlse.masked_fill(lse == -torch.inf, 0).transpose(1, 2).unsqueeze(3)
    if out.dtype == torch.float16:
        return _in_two_passes(backward, dout, dlse, out, v)
    channel = dout.abs().argmax(3, keepdim=True)
    largest = dout.gather(3, channel)
    largest.masked_fill_(largest.abs() < _TINY, _TINY)
    shifted = (out.gather(3, channel) - dlse / largest).to(out.dtype)
    gradients = backward(dout.scatter(3, channel, largest), out.scatter(3, channel, shifted), v)
    gradients[2].masked_fill_(gradients[2].abs() < _RESIDUE, 0)
    return gradients


def _in_two_passes(
    backward: Backward, dout: Tensor, dlse: Tensor, out: Tensor, v: Tensor
) -> list[Tensor]:
    """fp16 lacks the range for dlse / dout. With v = 0 and dout = (1, 0, ...), dS is P * dlse."""
    unit = torch.zeros_like(dout)
    unit[..., 0] = 1
    gradients = backward(dout, out, v)
    of_lse = backward(unit, (unit * -dlse).to(out.dtype), torch.zeros_like(v))
    for index, x in enumerate(of_lse):
        if index != 2:  # The LSE doesn't depend on v.
            gradients[index] += x
    return gradients
