"""FlashAttention 2, from version 2.7."""

from typing import Any

from torch import Tensor

from ..contract import Gradients, why_not_value_size
from ..problem import Problem
from .flash import Flash, Request, buffers_for
from .sources import Package


class Flash2(Flash):
    name = "flash2"
    source = Package(
        ("flash_attn.flash_attn_interface",),
        "run `pip install --upgrade --no-build-isolation 'flash-attn>=2.7'`",
    )

    def why_not(self, problem: Problem) -> str | None:
        return super().why_not(problem) or why_not_value_size(problem)

    def run_forward(self, qkv: list[Tensor], request: Request) -> Any:
        return self._function("forward", request)(*qkv, **_options(request), return_softmax=False)

    def run_backward(self, saved: list[Tensor], request: Request) -> Gradients:
        into, deterministic = buffers_for(saved), request.call.deterministic
        function = self._function("backward", request)
        function(*saved, **into, **_options(request), deterministic=deterministic)
        return into["dq"], into["dk"], into["dv"]

    def _function(self, direction: str, request: Request) -> Any:
        name = f"_flash_attn_{'varlen_' if request.lengths else ''}{direction}"
        return getattr(self.module, name, None) or getattr(self.module, f"_wrapped{name}")


def _options(request: Request) -> dict[str, Any]:
    return {
        **request.lengths,
        **request.window(open_side=-1),
        "dropout_p": 0.0,
        "softmax_scale": request.call.scale,
        "causal": request.causal,
        "softcap": request.call.softcap or 0.0,
        "alibi_slopes": None,
    }
