"""PyTorch's memory-efficient kernel: the one of its GPU kernels that takes fp32, or old GPUs."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from ..common.memory import aligned, wide
from ..kernels.common.call import Call
from .bias import DENSE_MASKS, BiasBackend
from .contract import (
    heads_first,
    is_rocm,
    why_no_gpu,
    why_not_deterministic,
    why_not_gpu,
    why_not_head_size,
)
from .probe import probe_with_lse
from .problem import Problem


class TorchEfficient(BiasBackend):
    name = "torch_efficient"
    tested_on = "an H100"
    features = DENSE_MASKS | {"causal", "mask_grad", "deterministic", "backward"}
    key_multiple = 16  # The rows of a bias must be aligned.

    def why_unavailable(self) -> str | None:
        return why_no_gpu()

    def why_not(self, problem: Problem) -> str | None:
        if problem.head_size % 8 or problem.value_size % 8:
            sizes = f"{problem.head_size} and {problem.value_size}"
            return f"it takes head sizes that are multiples of 8, not {sizes}"
        if is_rocm() and (reason := why_not_head_size(problem, 256)):
            return reason  # There it is the same kernel as `torch_flash`.
        dtypes = (torch.float16, torch.bfloat16, torch.float32)
        return (
            why_not_gpu(problem, dtypes, oldest=(5, 0))
            or why_not_deterministic(problem)
            or self.why_not_mask(problem)
        )

    def why_it_fails(self, problem: Problem) -> str | None:
        if is_rocm() or _is_before_ampere(problem.device) or problem.features & DENSE_MASKS:
            return probe_with_lse(self, problem, "a newer torch may run it")
        return None

    def kernel_forward(self, q: Tensor, k: Tensor, v: Tensor, call: Call) -> tuple[Tensor, Tensor]:
        if q.dtype == torch.bfloat16 and _is_before_ampere(q.device):
            q, k, v = q.float(), k.float(), v.float()
        out, lse, *_ = torch.ops.aten._scaled_dot_product_efficient_attention(
            *_arguments(q, k, v, call), True, 0.0, call.causal, scale=call.scale
        )
        return out.transpose(1, 2), lse[:, :, : q.shape[1]]

    def kernel_backward(
        self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, call: Call
    ) -> Sequence[Tensor]:
        if q.dtype == torch.bfloat16 and _is_before_ampere(q.device):
            dout, q, k, v, out = (x.float() for x in (dout, q, k, v, out))
        # NVIDIA's kernel reads the LSE in whole runs of 32, and assumes that `out` is contiguous.
        queries, run = q.shape[1], 1 if is_rocm() else 32
        padded = lse.new_full((*lse.shape[:2], queries + -queries % run), torch.inf)
        padded[:, :, :queries] = lse
        dout, out = heads_first(aligned(dout.contiguous()), aligned(out.contiguous()))
        no_seed = torch.zeros((), dtype=torch.int64, device="cpu")
        gradients = torch.ops.aten._scaled_dot_product_efficient_attention_backward(
            dout, *_arguments(q, k, v, call), out, padded, no_seed, no_seed, 0.0,
            [True, True, True, call.mask_grad is not None], call.causal, scale=call.scale,
        )  # fmt: skip
        dq, dk, dv = heads_first(*gradients[:3])
        if k.shape[2] != q.shape[2]:
            dk, dv = (
                x.unflatten(2, (k.shape[2], -1)).sum(3, dtype=wide(x.dtype)) for x in (dk, dv)
            )
        return (dq, dk, dv) if call.mask_grad is None else (dq, dk, dv, gradients[3])


@functools.cache
def _is_before_ampere(device: torch.device) -> bool:
    """Those GPUs have no bf16 kernel, so bf16 runs in fp32."""
    return torch.cuda.get_device_capability(device) < (8, 0)


def _arguments(q: Tensor, k: Tensor, v: Tensor, call: Call) -> list[Tensor | None]:
    """q, k, v and the bias."""
    if (group := q.shape[2] // k.shape[2]) > 1:  # The kernel has no GQA.
        k, v = k.repeat_interleave(group, 2), v.repeat_interleave(group, 2)
    q, k, v = heads_first(*map(aligned, (q, k, v)))
    bias = None if call.mask is None else aligned(call.mask.to(q.dtype)).expand(*q.shape[:3], -1)
    return [q, k, v, bias]
