"""The shell for `torch.func`'s transforms, which can't use the custom op's own autograd."""

from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch

from ..common.derivatives import refuse_second_derivative
from ..execution.inputs import Inputs, Options
from . import custom_ops
from .gradients import input_gradients, save


def attend(inputs: Inputs, options: Options) -> tuple[Tensor, Tensor | None]:
    needs = Inputs._make(map(_needs_gradient, inputs))
    if not (torch.is_grad_enabled() and any(needs)):
        return custom_ops.attend(inputs, options)
    options = options._replace(requires_grad=True, mask_requires_grad=bool(needs.mask))
    return _Attention.apply(options, *inputs)


def _needs_gradient(x: Tensor | None) -> bool:
    """`vmap` hides that of the tensor which it wraps."""
    while x is not None and not x.requires_grad and _functorch.is_functorch_wrapped_tensor(x):
        x = _functorch.get_unwrapped(x)
    return x is not None and x.requires_grad


class _Attention(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(options: Options, *inputs: Any) -> Any:
        return custom_ops.attend(Inputs._make(inputs), options)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        save(ctx, inputs[0], inputs[1:], output)

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Tensor | None, ...]:
        def backward(*arguments: Any) -> list[Tensor]:
            *results, inputs, options = arguments  # A transform sees no tensor inside a tuple.
            return list(_Backward.apply(options, *results, *inputs))

        return None, *input_gradients(ctx, dout, dlse, backward)


class _Backward(torch.autograd.Function):
    generate_vmap_rule = True
    backward = staticmethod(refuse_second_derivative)

    @staticmethod
    def forward(options: Options, *tensors: Any) -> tuple[Tensor, ...]:
        dout, dlse, out, lse, *inputs = tensors
        return tuple(custom_ops.backward_op(dout, dlse, out, lse, Inputs._make(inputs), options))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass
