"""The shell for eager autograd. It takes a small part of the host time that the custom op does."""

from typing import Any

import torch
from torch import Tensor

from ..common.errors import UnsupportedError
from ..execution import executor
from ..execution.inputs import Inputs
from ..execution.plan import Plan
from .custom_ops import backward_op, is_traced
from .gradients import input_gradients, save


class EagerAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: Plan, *tensors: Any) -> tuple[Tensor, Tensor]:
        out, lse = executor.forward(plan, Inputs._make(tensors))
        assert lse is not None
        # Autograd forbids writing to a view that was made in here.
        results = out.detach() if out._is_view() else out, lse.detach() if lse._is_view() else lse
        ctx.plan = plan
        save(ctx, plan.options, tensors, results)
        return results

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Tensor | None, ...]:
        # With `create_graph`, the op is what refuses a second derivative.
        if is_traced() or torch.is_grad_enabled() or not {type(dout), type(dlse)} <= _PLAIN:
            return None, *input_gradients(ctx, dout, dlse, backward_op)

        if dout is not None and torch._C._functorch.is_legacy_batchedtensor(dout):
            raise UnsupportedError(
                "The gradients are batched, by is_grads_batched=True or vectorize=True. Use "
                "torch.func.jacrev, or torch.vmap of torch.func.vjp."
            )

        def backward(*arguments: Any) -> list[Tensor]:
            return executor.backward(ctx.plan, *arguments[:-1])

        return None, *input_gradients(ctx, dout, dlse, backward)


_PLAIN = {Tensor, type(None)}
