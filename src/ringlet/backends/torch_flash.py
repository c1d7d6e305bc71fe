"""The FlashAttention 2 that ships inside PyTorch."""

from typing import Any

import torch
from torch import Tensor

from ..common.memory import aligned
from ..kernels.common.call import Call
from ..masks.band import Block
from .contract import (
    Backend,
    Gradients,
    why_no_nvidia_gpu,
    why_not_ampere,
    why_not_deterministic,
    why_not_head_size,
    window_of,
)
from .problem import Problem


class TorchFlash(Backend):
    name = "torch_flash"
    tested_on = "an H100"
    features = frozenset({"causal", "window", "deterministic", "backward"})

    def why_unavailable(self) -> str | None:
        if reason := why_no_nvidia_gpu():
            return reason
        built = torch.backends.cuda.is_flash_attention_available()
        return (
            None if built else "install a torch built with FlashAttention, as those for Linux are"
        )

    def why_not(self, problem: Problem) -> str | None:
        return (
            why_not_ampere(problem, (torch.float16, torch.bfloat16))
            or why_not_head_size(problem, 256)
            or why_not_deterministic(problem)
        )

    def accepts(self, block: Block) -> bool:
        # The kernel silently drops a right window that is as long as the keys.
        diagonal = block.keys.stop - block.queries.stop
        return block.hi - diagonal < len(block.keys)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, call: Call) -> tuple[Tensor, Tensor]:
        out, lse, *_ = torch.ops.aten._flash_attention_forward.default(
            *map(aligned, (q, k, v)), return_debug_mask=False, **_options(q, k, call)
        )
        return out, lse

    def backward(
        self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, call: Call
    ) -> Gradients:
        no_seed = q.new_empty(2, dtype=torch.uint64)
        dq, dk, dv = torch.ops.aten._flash_attention_backward.default(
            *map(aligned, (dout, q, k, v, out)),
            lse.contiguous(),
            rng_state=no_seed,
            unused=no_seed,
            **_options(q, k, call),
        )
        return dq, dk, dv


def _options(q: Tensor, k: Tensor, call: Call) -> dict[str, Any]:
    left, right = window_of(q, k, call)
    return {
        "cum_seq_q": None,
        "cum_seq_k": None,
        "max_q": q.shape[1],
        "max_k": k.shape[1],
        "dropout_p": 0.0,
        "is_causal": left is None and right == 0,
        "scale": call.scale,
        "window_size_left": -1 if left is None else left,
        "window_size_right": -1 if right is None else right,
    }
