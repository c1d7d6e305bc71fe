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
from .kept import current, is_checkpointed

# Bytes in one call of one rank. Under checkpointing only one layer's exist, and any size will do.
_MOST_SCATTERED = 2**27


class EagerAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: Plan, *tensors: Any) -> tuple[Tensor, Tensor]:
        inputs = Inputs._make(tensors)
        scattered: list[Tensor] = []
        lse: Tensor | None
        if (kept := current.kept) is not None:
            out, lse = kept.forward(plan, inputs)
        elif plan.mesh.ulysses.size > 1 and _has_room_for_scattered(plan, inputs):
            out, lse = executor.forward(plan, inputs, scattered)
        else:
            out, lse = executor.forward(plan, inputs)
        assert lse is not None
        # Autograd forbids writing to a view that was made in here.
        results = out.detach() if out._is_view() else out, lse.detach() if lse._is_view() else lse
        ctx.plan = plan
        save(ctx, plan.options, (*tensors, *scattered), results)
        return results

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Tensor | None, ...]:
        # With `create_graph`, the op is what refuses a second derivative.
        if is_traced() or torch.is_grad_enabled() or not {type(dout), type(dlse)} <= _PLAIN:
            return None, *input_gradients(ctx, dout, dlse, lambda *x: backward_op(*x[:6]))

        if dout is not None and torch._C._functorch.is_legacy_batchedtensor(dout):
            raise UnsupportedError(
                "The gradients are batched, by is_grads_batched=True or vectorize=True. Use "
                "torch.func.jacrev, or torch.vmap of torch.func.vjp."
            )

        def backward(*arguments: Any) -> list[Tensor]:
            dout, dlse, out, lse, inputs, _, *scattered = arguments
            return executor.backward(ctx.plan, dout, dlse, out, lse, inputs, scattered)

        return None, *input_gradients(ctx, dout, dlse, backward)


def _has_room_for_scattered(plan: Plan, inputs: Inputs) -> bool:
    """See Note [Scattered tensors]. All ranks must decide alike, so free memory isn't asked."""
    problem = plan.problem
    if plan.quantized_dtype or plan.options.return_lse:  # Their backward takes other tensors.
        return False
    tokens = problem.queries * problem.heads + problem.keys * problem.kv_heads
    size = problem.batch * tokens * (problem.head_size + problem.value_size) * inputs.q.itemsize
    return size <= _MOST_SCATTERED * plan.mesh.size or is_checkpointed()


_PLAIN = {Tensor, type(None)}
