"""FlashAttention 3."""

from typing import Any

import torch
from torch import Tensor

from ...quantization import FP8
from ..contract import Gradients
from ..problem import Problem
from .flash import Flash, Request, buffers_for
from .sources import Package


class Flash3(Flash):
    name = "flash3"
    tested_on = "an H100: forward, without windows"
    source = Package(
        ("flash_attn_3.flash_attn_interface", "flash_attn_interface"),
        "build the `hopper` folder of the current github.com/Dao-AILab/flash-attention, with no "
        "FLASH_ATTENTION_DISABLE variable set",
    )

    def why_not(self, problem: Problem) -> str | None:
        if (reason := super().why_not(problem)) or _generation(problem) <= 9:
            return reason
        return f"it has no build for GPUs after Hopper, such as {problem.device}"

    def reads(self, dtype: torch.dtype, problem: Problem) -> bool:
        fits = problem.head_size == problem.value_size and problem.head_size % 16 == 0
        return problem.fp8 and dtype == FP8 and fits and _generation(problem) == 9

    def error_bound(self, problem: Problem) -> float:
        return 0.05 if self.reads(FP8, problem) else 0.0  # It rounds the weights to e4m3.

    def run_forward(self, qkv: list[Tensor], request: Request) -> Any:
        options = _options(request) | _descales(request)
        return self.module._flash_attn_forward(*qkv, causal=request.causal, **options)

    def run_backward(self, saved: list[Tensor], request: Request) -> Gradients:
        into = buffers_for(saved)
        options = _options(request) | {"deterministic": request.call.deterministic}
        self.module._flash_attn_backward(*saved, **into, is_causal=request.causal, **options)
        return into["dq"], into["dk"], into["dv"]


def _generation(problem: Problem) -> int:
    on_gpu = problem.device.type == "cuda"
    return torch.cuda.get_device_capability(problem.device)[0] if on_gpu else 9


def _options(request: Request) -> dict[str, Any]:
    scores = {"softmax_scale": request.call.scale, "softcap": request.call.softcap or 0.0}
    return request.lengths | request.window(open_side=-1) | scores


def _descales(request: Request) -> dict[str, Tensor]:
    """[batch or sequences, K/V heads], from those of each sequence's first token."""
    if (descales := request.call.descales) is None:
        return {}
    found = {}
    for name, side, x in zip("qkv", "qqk", descales, strict=True):
        if request.lengths:
            found[name] = x[0, request.lengths[f"cu_seqlens_{side}"][:-1].clamp(max=x.shape[1] - 1)]
        else:
            found[name] = x[:, 0]
    # The kernel needs a positive factor on the scores. NaN shows that it wasn't.
    found["q"], found["k"] = found["q"] * found["k"].sign(), found["k"].abs()
    found["v"] = found["v"].where(found["q"] > 0, torch.nan)
    return {f"{name}_descale": x for name, x in found.items()}
