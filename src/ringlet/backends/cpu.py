"""PyTorch's fused CPU kernel."""

import torch
from torch import Tensor

from ..common.memory import conform_heads_first
from ..kernels.common.call import Call
from .contract import Backend, Gradients, HeadsFirstLauncher, heads_first, why_not_value_size
from .problem import Problem


class Cpu(Backend):
    name = "cpu"
    tested_on = "a CPU"
    features = frozenset({"causal", "key_mask", "deterministic", "backward"})
    has_autograd = True

    def why_not(self, problem: Problem) -> str | None:
        if problem.device.type != "cpu":
            return f"it needs tensors on the CPU, and q is on {problem.device}"
        return why_not_value_size(problem)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, call: Call) -> tuple[Tensor, Tensor]:
        k, v, bias = _hide_keys(k, v, call)
        q, scale = _prescale(q, call)
        out, lse = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default(
            *_arguments(q, k, v), 0.0, call.causal, attn_mask=bias, scale=scale
        )
        if call.key_mask is not None:
            # The kernel gives an empty row an LSE of 0, which a row with keys can have too.
            seen = call.key_mask.cumsum(1) if call.causal else call.key_mask.sum(1, keepdim=True)
            lse = lse.masked_fill(seen[:, None] == 0, -torch.inf)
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

    def backward(
        self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, call: Call
    ) -> Gradients:
        k, v, bias = _hide_keys(k, v, call)
        q, scale = _prescale(q, call)
        gradients = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default(
            *_arguments(dout, q, k, v, out), lse, 0.0, call.causal, attn_mask=bias, scale=scale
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


def _hide_keys(k: Tensor, v: Tensor, call: Call) -> tuple[Tensor, Tensor, Tensor | None]:
    if call.key_mask is None:
        return k, v, None
    hidden = ~call.key_mask
    bias = k.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)
    # Padding may hold NaN, which adding -inf wouldn't hide.
    k, v = (x.masked_fill(hidden[:, :, None, None], 0) for x in (k, v))
    return k, v, bias[:, None, None]
