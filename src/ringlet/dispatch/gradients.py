"""What the two shells' backwards share: the saved tensors, and a gradient for each input."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ..common.derivatives import refuse_tangent
from ..execution.inputs import Inputs, Options

# From dout, dlse, out, the LSE, the inputs, the options and anything else that was saved after the
# inputs, to dq, dk, dv and perhaps the mask's.
Backward = Callable[..., list[Tensor]]


def save(ctx: Any, options: Options, inputs: Sequence[Any], results: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*results, *inputs)
    ctx.options = options
    ctx.set_materialize_grads(False)


def input_gradients(
    ctx: Any, dout: Tensor | None, dlse: Tensor | None, backward: Backward
) -> list[Tensor | None]:
    """In the order of `Inputs`."""
    if forward_ad._current_level >= 0:
        refuse_tangent("The output's gradient", dout)
        refuse_tangent("The LSE's gradient", dlse)
    out, lse, *tensors = ctx.saved_tensors
    count, options = len(Inputs._fields), ctx.options
    inputs, others = Inputs._make(tensors[:count]), tensors[count:]
    dout = torch.zeros_like(out) if dout is None else dout
    dlse = dlse if options.return_lse else None
    gradients: list[Tensor | None] = [*backward(dout, dlse, out, lse, inputs, options, *others)]
    gradients += [None] * (len(inputs) - len(gradients))
    if inputs.sinks is not None:
        # A sink is a key whose value is 0, so its score's gradient is its weight times this.
        pull = -(dout.to(lse.dtype) * out).sum(3).transpose(1, 2) + (0 if dlse is None else dlse)
        weights = (inputs.sinks[:, None] - lse).exp().where(lse > -torch.inf, 0)
        gradients[Inputs._fields.index("sinks")] = (
            (weights * pull).sum((0, 2)).to(inputs.sinks.dtype)
        )
    return gradients
