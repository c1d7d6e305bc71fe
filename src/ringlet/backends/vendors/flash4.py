"""FlashAttention 4. Its arguments move between betas, so options go by name."""

from typing import Any

from torch import Tensor

from ..contract import Gradients
from .flash import Flash, Request
from .sources import Package


class Flash4(Flash):
    name = "flash4"
    tested_on = "an H100"
    source = Package(
        ("flash_attn.cute.interface",),
        "run `pip install --upgrade --pre flash-attn-4`, with flash-attn 2 uninstalled",
    )

    def run_forward(self, qkv: list[Tensor], request: Request) -> Any:
        options = _options(request) | {"softcap": request.call.softcap}
        return self.module._flash_attn_fwd(*qkv, return_lse=True, **options)

    def run_backward(self, saved: list[Tensor], request: Request) -> Gradients:
        dq, dk, dv = self.module._flash_attn_bwd(
            **dict(zip(("dout", "q", "k", "v", "out", "lse"), saved, strict=True)),
            **_options(request),
            softcap=request.call.softcap or 0.0,
            deterministic=request.call.deterministic,
        )
        return dq, dk, dv


def _options(request: Request) -> dict[str, Any]:
    # Here -1 would be a real bound.
    band = request.window(open_side=None) | {"causal": request.causal}
    return request.lengths | band | {"softmax_scale": request.call.scale}
