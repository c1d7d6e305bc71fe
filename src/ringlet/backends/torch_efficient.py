"""PyTorch's memory-efficient kernel: the one of its GPU kernels that takes fp32."""

import torch
from torch import Tensor

from ..common.memory import aligned, wide
from ..kernels.common.call import Call
from .contract import (
    Backend,
    Gradients,
    heads_first,
    why_no_nvidia_gpu,
    why_not_ampere,
    why_not_deterministic,
)
from .problem import Problem


class TorchEfficient(Backend):
    name = "torch_efficient"
    tested_on = "an H100"
    features = frozenset({"causal", "deterministic", "backward"})

    def why_unavailable(self) -> str | None:
        return why_no_nvidia_gpu()

    def why_not(self, problem: Problem) -> str | None:
        if problem.head_size % 8 or problem.value_size % 8:
            sizes = f"{problem.head_size} and {problem.value_size}"
            return f"it takes head sizes that are multiples of 8, not {sizes}"
        dtypes = (torch.float16, torch.bfloat16, torch.float32)
        return why_not_ampere(problem, dtypes) or why_not_deterministic(problem)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, call: Call) -> tuple[Tensor, Tensor]:
        out, lse, *_ = torch.ops.aten._scaled_dot_product_efficient_attention(
            *_arguments(q, k, v), None, True, 0.0, call.causal, scale=call.scale
        )
        return out.transpose(1, 2), lse[:, :, : q.shape[1]]

    def backward(
        self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, call: Call
    ) -> Gradients:
        queries = q.shape[1]
        # The kernel reads the LSE in whole runs of 32, and assumes that `out` is contiguous.
        padded = lse.new_full((*lse.shape[:2], queries + -queries % 32), torch.inf)
        padded[:, :, :queries] = lse
        dout, out = heads_first(aligned(dout.contiguous()), aligned(out.contiguous()))
        no_seed = torch.zeros((), dtype=torch.int64, device="cpu")
        gradients = torch.ops.aten._scaled_dot_product_efficient_attention_backward(
            dout, *_arguments(q, k, v), None, out, padded, no_seed, no_seed, 0.0,
            [True, True, True, False], call.causal, scale=call.scale,
        )  # fmt: skip
        dq, dk, dv = heads_first(*gradients[:3])
        if k.shape[2] != q.shape[2]:
            dk, dv = (
                x.unflatten(2, (k.shape[2], -1)).sum(3, dtype=wide(x.dtype)) for x in (dk, dv)
            )
        return dq, dk, dv


def _arguments(q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
    if (group := q.shape[2] // k.shape[2]) > 1:  # The kernel has no GQA.
        k, v = k.repeat_interleave(group, 2), v.repeat_interleave(group, 2)
    return heads_first(*map(aligned, (q, k, v)))
