"""Moving elementwise work into or out of a linear layer's product, to where it costs least."""

import torch
from torch import Tensor, fx
from torch._inductor.pattern_matcher import CallFunction, Ignored, KeywordArg

from . import nodes
from .nodes import arguments_of, aten, convert, match, readers, shape_of, value_of


def _gelu_pattern() -> CallFunction:
    """The approximation by tanh, which is cuBLAS's too."""
    mul, add = aten.mul.Tensor, aten.add.Tensor
    x = CallFunction(convert, KeywordArg("x"), torch.float32, _users=4)
    cube = CallFunction(mul, CallFunction(mul, x, x), x)
    inner = CallFunction(add, x, CallFunction(mul, cube, 0.044715))
    tanh = CallFunction(aten.tanh.default, CallFunction(mul, inner, 0.7978845608028654))
    gelu = CallFunction(mul, CallFunction(mul, x, 0.5), CallFunction(add, tanh, 1))
    return CallFunction(convert, gelu, Ignored())


_GELU = _gelu_pattern()
_JOINED = CallFunction(
    aten.reshape.default,
    CallFunction(aten.cat.default, [KeywordArg("left"), KeywordArg("right")], KeywordArg("dim")),
    [Ignored(), Ignored()],
)


@torch.library.custom_op("ringlet::linear_gelu", mutates_args=())
def _linear_gelu(bias: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    """Inductor would take torch's own op apart again."""
    return torch._addmm_activation(bias, x, weight, use_gelu=True)


@_linear_gelu.register_fake
def _(bias: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    return x.new_empty((x.shape[0], weight.shape[1]))


def fuse_gelu(node: fx.Node) -> None:
    """Leave a GELU to the product before it, if nothing else reads that."""
    if not (found := match(_GELU, node)):
        return
    product = found["x"]
    while product.target is aten.reshape.default and len(product.users) == 1:
        product = product.args[0]
    if product.target is aten.addmm.default and len(product.users) == 1 and not product.kwargs:
        out = value_of(product)
        if nodes.suits_gpu_kernels(out) and out.dtype == value_of(node).dtype:
            product.target = torch.ops.ringlet.linear_gelu.default
            node.replace_all_uses_with(found["x"])


def move_bias(linear: fx.Node) -> None:
    """With a bias, cuBLAS can take 1.5 times as long on a few hundred rows.

    The reader adds it in fp32, so the product is still rounded only once.
    """
    if linear.kwargs or not all(map(_is_generated, readers(linear))):
        return
    bias, x, weight = arguments_of(linear)
    with linear.graph.inserting_before(linear):
        product = _product_by_parts(x, weight) or _call(aten.mm.default, x, weight)
    linear.target, linear.args = aten.add.Tensor, (product, bias)


def _is_generated(node: fx.Node) -> bool:
    """Whether Inductor writes its kernel, which can then add a bias at no cost."""
    tags = set(getattr(node.target, "tags", ()))
    return node.target is aten.cat.default or bool(
        tags & {torch.Tag.pointwise, torch.Tag.reduction}
    )


def _product_by_parts(x: fx.Node, weight: fx.Node) -> fx.Node | None:
    """FLUX joins its MLP's GELU to attention's output. Once that is fused, the join only copies."""
    if not (found := match(_JOINED, x)):
        return None
    parts = found["left"], found["right"]
    widths = [shape_of(part)[-1] for part in parts]
    if not (
        nodes.before_reshapes(parts[1]).target is torch.ops.ringlet.linear_gelu.default
        and found["dim"] in (-1, len(shape_of(parts[1])) - 1)
        and sum(widths) == shape_of(x)[1]
        and all(value_of(part).dtype == torch.bfloat16 for part in parts)  # fp16 might overflow.
    ):
        return None
    products = [
        _call(
            aten.mm.default,
            _call(aten.reshape.default, part, [-1, width]),
            _call(aten.slice.Tensor, weight, 0, start, start + width),
        )
        for part, width, start in zip(parts, widths, (0, widths[0]), strict=True)
    ]
    return _call(aten.add.Tensor, *products)


def _call(op: torch._ops.OpOverload, first: fx.Node, *others: fx.node.Argument) -> fx.Node:
    node = first.graph.call_function(op, (first, *others))
    node.meta["val"] = op(*fx.map_arg(node.args, value_of))
    return node
