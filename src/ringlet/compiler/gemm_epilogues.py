"""Moving elementwise work into or out of a linear layer's GEMM, to where it costs least."""

import torch
from torch import Tensor, _addmm_activation, fx
from torch._inductor.pattern_matcher import CallFunction, Ignored, KeywordArg

from . import fx_nodes
from .fx_nodes import arguments_of, aten, call, convert, match, readers, value_of

LOST_ITS_BIAS = "ringlet_lost_its_bias"  # in the `meta` of a GEMM's node


def _gelu_pattern() -> CallFunction:
    """The approximation by tanh, which is cuBLAS's too."""
    mul, add = aten.mul.Tensor, aten.add.Tensor
    x = CallFunction(convert, KeywordArg("x"), torch.float32, _users=4)
    cube = CallFunction(mul, CallFunction(mul, x, x), x)
    inner = CallFunction(add, x, CallFunction(mul, cube, 0.044715))
    tanh = CallFunction(aten.tanh.default, CallFunction(mul, inner, 0.7978845608028654))
    gelu = CallFunction(mul, CallFunction(mul, x, 0.5), CallFunction(add, tanh, 1))
    return CallFunction(convert, gelu, Ignored())


GELU = _gelu_pattern()


@torch.library.custom_op("ringlet::linear_gelu", mutates_args=())
def _linear_gelu(bias: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    """Inductor would take torch's own op apart again."""
    return _addmm_activation(bias, x, weight, use_gelu=True)


@_linear_gelu.register_fake
def _(bias: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    return x.new_empty((x.shape[0], weight.shape[1]))


def fuse_gelu(node: fx.Node) -> None:
    """Move a GELU into the epilogue of the GEMM before it, if nothing else reads that GEMM."""
    if not (found := match(GELU, node)):
        return
    gemm = found["x"]
    while gemm.target is aten.reshape.default and len(gemm.users) == 1:
        gemm = gemm.args[0]
    if gemm.target is aten.addmm.default and len(gemm.users) == 1 and not gemm.kwargs:
        out = value_of(gemm)
        if fx_nodes.suits_gpu_kernels(out) and out.dtype == value_of(node).dtype:
            gemm.target = torch.ops.ringlet.linear_gelu.default
            node.replace_all_uses_with(found["x"])


def move_bias(linear: fx.Node) -> None:
    """With a bias, cuBLAS can take 1.5 times as long on a few hundred rows.

    The reader adds it in fp32, so the GEMM's result is still rounded only once.
    """
    if linear.kwargs or not all(map(is_generated, readers(linear))):
        return
    bias, x, weight = arguments_of(linear)
    with linear.graph.inserting_before(linear):
        gemm = call(aten.mm.default, x, weight)
    gemm.meta[LOST_ITS_BIAS] = True
    linear.target, linear.args = aten.add.Tensor, (gemm, bias)


def is_generated(node: fx.Node) -> bool:
    """Whether Inductor writes its kernel, which can then add a bias at no cost."""
    tags = set(getattr(node.target, "tags", ()))
    return node.target is aten.cat.default or bool(
        tags & {torch.Tag.pointwise, torch.Tag.reduction}
    )
