"""The FlashAttention 2 that ships inside PyTorch."""

import operator
from typing import Any

import torch
from torch import Tensor

from ..common.memory import aligned, conform_heads_first
from ..kernels.common.call import Call
from ..masks.band import Block
from .contract import (
    Backend,
    Gradients,
    HeadsFirstLauncher,
    is_rocm,
    why_no_gpu,
    why_not_deterministic,
    why_not_gpu,
    why_not_head_size,
    window_of,
)
from .probe import probe_with_lse
from .problem import Problem

_forward = torch.ops.aten._flash_attention_forward.default
_forward_heads_first = torch._scaled_dot_product_flash_attention


class TorchFlash(Backend):
    name = "torch_flash"
    tested_on = "an H100"
    features = frozenset({"causal", "window", "deterministic", "backward"})
    has_autograd = True

    def why_unavailable(self) -> str | None:
        if reason := why_no_gpu():
            return reason
        built = torch.backends.cuda.is_flash_attention_available()
        return (
            None if built else "install a torch built with FlashAttention, as those for Linux are"
        )

    def why_not(self, problem: Problem) -> str | None:
        if is_rocm() and "window" in problem.features:
            return "it doesn't support window on ROCm"
        return (
            why_not_gpu(problem, (torch.float16, torch.bfloat16))
            or why_not_head_size(problem, 256)
            or why_not_deterministic(problem)
        )

    def why_it_fails(self, problem: Problem) -> str | None:
        if is_rocm() or _may_lack_shared_memory(problem):
            return probe_with_lse(self, problem, "a newer torch may run it")
        return None

    def accepts(self, block: Block) -> bool:
        if is_rocm():  # Some builds align a band top-left, which only a square doesn't show.
            return super().accepts(block)
        # The kernel silently drops a right window that is as long as the keys.
        diagonal = block.keys.stop - block.queries.stop
        return block.hi - diagonal < len(block.keys)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, call: Call) -> tuple[Tensor, Tensor]:
        positional, named = _options(q, k, call)
        results = _forward(aligned(q), aligned(k), aligned(v), *positional, False, **named)
        return results[0], results[1]

    def heads_first_launcher(self, problem: Problem, call: Call) -> HeadsFirstLauncher | None:
        if call.lo is not None or call.hi not in (None, problem.keys - problem.queries):
            return None  # This op takes no window.
        scale, order, is_causal = call.scale, call.memory_order, call.hi is not None
        needs_no_copy = None  # the last strides with which neither input nor output did

        def launch(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            nonlocal needs_no_copy
            strides = q.stride(), k.stride(), v.stride()
            if strides == needs_no_copy and not (q.data_ptr() | k.data_ptr() | v.data_ptr()) & 15:
                return _forward_heads_first(q, k, v, 0.0, is_causal, scale=scale)[0]
            given = aligned(q), aligned(k), aligned(v)
            out = _forward_heads_first(*given, 0.0, is_causal, scale=scale)[0]
            result = conform_heads_first(out, order)
            if result.stride() == out.stride() and all(map(operator.is_, given, (q, k, v))):
                needs_no_copy = strides
            return result

        return launch

    def backward(
        self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, call: Call
    ) -> Gradients:
        (positional, named), no_seed = _options(q, k, call), q.new_empty(2, dtype=torch.uint64)
        dq, dk, dv = torch.ops.aten._flash_attention_backward.default(
            *map(aligned, (dout, q, k, v, out)),
            lse.contiguous(),
            *positional,
            no_seed,
            no_seed,
            **named,
        )
        return dq, dk, dv


def _may_lack_shared_memory(problem: Problem) -> bool:
    """torch keeps these calls from the kernel, though newer FlashAttention 2 can run them."""
    if "backward" not in problem.features or not 192 < problem.head_size <= 224:
        return False
    capability = torch.cuda.get_device_capability(problem.device)
    return (8, 6) <= capability <= (8, 9) or capability[0] == 12


def _options(q: Tensor, k: Tensor, call: Call) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """No offsets, the lengths, no dropout and `is_causal`; and then those that go by name."""
    left, right = window_of(q, k, call)
    is_causal, named = left is None and right == 0, {"scale": call.scale}
    if not (is_causal or left is right is None):
        named["window_size_left"] = -1 if left is None else left
        named["window_size_right"] = -1 if right is None else right
    return (None, None, q.shape[1], k.shape[1], 0.0, is_causal), named
