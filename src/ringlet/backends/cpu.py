"""PyTorch's fused CPU kernel."""

import torch
from torch import Tensor

from ..common.memory import conform_heads_first, wide
from ..kernels.common.call import Call
from .bias import DENSE_MASKS, BiasBackend
from .contract import Gradients, HeadsFirstLauncher, heads_first, why_not_value_size
from .kept_keys import KeptKeys
from .problem import Problem


class Cpu(BiasBackend):
    name = "cpu"
    tested_on = "a CPU"
    features = DENSE_MASKS | {"causal", "block_mask", "deterministic", "backward"}
    has_autograd = True
    most_bias = 2**22
    overflows = False

    def why_not(self, problem: Problem) -> str | None:
        if problem.device.type != "cpu":
            return f"it needs tensors on the CPU, and q is on {problem.device}"
        return why_not_value_size(problem) or self.why_not_mask(problem)

    def bias_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return wide(dtype)  # Beside fp64, the kernel accepts an fp32 bias too, and misreads it.

    def forward(self, q: Tensor, k: Tensor, v: Tensor, call: Call) -> tuple[Tensor, Tensor]:
        if call.block_mask is None:
            return super().forward(q, k, v, call)
        return KeptKeys(self, q, k, v, call).forward()

    def backward(
        self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, call: Call
    ) -> Gradients:
        if call.block_mask is None:
            return super().backward(dout, q, k, v, out, lse, call)
        return KeptKeys(self, q, k, v, call).backward(dout, out, lse)

    def kernel_forward(self, q: Tensor, k: Tensor, v: Tensor, call: Call) -> tuple[Tensor, Tensor]:
        q, scale = _prescale(q, call)
        out, lse = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default(
            *_arguments(q, k, v), 0.0, call.causal, attn_mask=call.mask, scale=scale
        )
        return out.transpose(1, 2), lse

    def heads_first_launcher(self, problem: Problem, call: Call) -> HeadsFirstLauncher:
        def launch(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            q, scale = _prescale(q, call)
            q, k, v = _with_dense_rows(q, k, v)
            out, _ = torch._scaled_dot_product_flash_attention_for_cpu(
                q, k, v, 0.0, call.causal, scale=scale
            )
            return conform_heads_first(out, call.memory_order)

        return launch

    def kernel_backward(
        self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, call: Call
    ) -> Gradients:
        q, scale = _prescale(q, call)
        saved = *_arguments(dout, q, k, v, out), lse
        gradients = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default(
            *saved, 0.0, call.causal, attn_mask=call.mask, scale=scale
        )
        dq, dk, dv = heads_first(*gradients)
        return dq.mul_(call.scale / scale), dk, dv


def _prescale(q: Tensor, call: Call) -> tuple[Tensor, float]:
    # The kernel's two passes round the scaled scores differently, which in fp32 doubles the error.
    return (q * call.scale, 1.0) if q.dtype == torch.float32 else (q, call.scale)


def _arguments(*tensors: Tensor) -> list[Tensor]:
    return heads_first(*_with_dense_rows(*tensors))


def _with_dense_rows(*tensors: Tensor) -> list[Tensor]:
    # With any other last stride, the kernel returns wrong numbers and no error.
    return [x if x.stride(3) == 1 else x.contiguous() for x in tensors]
