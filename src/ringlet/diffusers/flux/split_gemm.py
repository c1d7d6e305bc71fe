"""FLUX's single blocks concatenate attention's output and the MLP's before one last GEMM.

Once the MLP's GELU is in its own GEMM's epilogue, that concatenation only copies. Two GEMMs, each
on its part of the weight, need no copy.
"""

import torch
from torch import fx
from torch._inductor.pattern_matcher import CallFunction, Ignored, KeywordArg

from ...compiler.fx_nodes import (
    arguments_of,
    aten,
    before_reshapes,
    call,
    match,
    shape_of,
    value_of,
)
from ...compiler.gemm_epilogues import LOST_ITS_BIAS

_JOINED = CallFunction(
    aten.reshape.default,
    CallFunction(aten.cat.default, [KeywordArg("left"), KeywordArg("right")], KeywordArg("dim")),
    [Ignored(), Ignored()],
)


def split_gemm(mm: fx.Node) -> None:
    """For a GEMM whose bias has moved out, so that one kernel adds up all three terms."""
    x, weight = arguments_of(mm)
    if not (mm.meta.get(LOST_ITS_BIAS) and (found := match(_JOINED, x))):
        return
    parts = found["left"], found["right"]
    widths = [shape_of(part)[-1] for part in parts]
    if not (
        before_reshapes(parts[1]).target is torch.ops.ringlet.linear_gelu.default
        and found["dim"] in (-1, len(shape_of(parts[1])) - 1)
        and sum(widths) == shape_of(x)[1]
        and all(value_of(part).dtype == torch.bfloat16 for part in parts)  # fp16 might overflow.
    ):
        return
    with mm.graph.inserting_before(mm):
        gemms = [
            call(
                aten.mm.default,
                call(aten.reshape.default, part, [-1, width]),
                call(aten.slice.Tensor, weight, 0, start, start + width),
            )
            for part, width, start in zip(parts, widths, (0, widths[0]), strict=True)
        ]
        mm.replace_all_uses_with(call(aten.add.Tensor, *gemms))
