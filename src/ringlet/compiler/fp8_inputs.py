"""Quantizing the inputs of torchao's FP8 GEMMs with as few passes over memory as can be."""

import operator
from typing import Any

import torch
from torch import Tensor, fx
from torch._inductor.pattern_matcher import MULTIPLE, CallFunction, Ignored, KeywordArg

from ..quantization import FP8, FP8_MAX
from . import fx_nodes
from .fx_nodes import arguments_of, aten, before_reshapes, call, convert, match, shape_of, value_of
from .gemm_epilogues import GELU

_WIDEST = 2**15  # A token must fit in one SM's registers.


def _quantizing_pattern() -> CallFunction:
    """torchao's, with a scale for each token."""
    x = KeywordArg("x")
    largest = CallFunction(
        aten.amax.default, CallFunction(aten.abs.default, x), KeywordArg("dims"), True
    )
    largest = CallFunction(convert, largest, torch.float32)
    largest = CallFunction(aten.clamp_min.default, largest, KeywordArg("least"))
    scale = CallFunction(aten.div.Tensor, CallFunction(convert, largest, Ignored()), FP8_MAX)
    scale = CallFunction(convert, scale, torch.float32, _users=MULTIPLE)
    scaled = CallFunction(aten.div.Tensor, CallFunction(convert, x, torch.float32), scale)
    scaled = CallFunction(aten.clamp_min.default, scaled, -FP8_MAX)
    return CallFunction(convert, CallFunction(aten.clamp_max.default, scaled, FP8_MAX), FP8)


_QUANTIZED = _quantizing_pattern()


@torch.library.custom_op("ringlet::gelu_to_fp8", mutates_args=())
def _gelu_to_fp8(x: Tensor, front: Tensor | None, least: float) -> tuple[Tensor, Tensor]:
    """The values and the scales of GELU(x), after any `front` has been joined on before it."""
    from . import fp8_kernel  # It imports Triton.

    values, scales = _results(x, front, least)
    front = None if front is None else front.contiguous()
    with torch.cuda.device(x.get_device()):
        fp8_kernel.launch(front, x.contiguous(), least, values, scales)
    return values, scales


@_gelu_to_fp8.register_fake
def _results(x: Tensor, front: Tensor | None, least: float) -> tuple[Tensor, Tensor]:
    tokens, width = x.shape[0], x.shape[1] + (0 if front is None else front.shape[1])
    return x.new_empty((tokens, width), dtype=FP8), x.new_empty((tokens, 1), dtype=torch.float32)


def fuse_gelu_and_quantizing(gemm: fx.Node) -> None:
    """Inductor would compute the GELU twice: for the scale, and again for the values."""
    values, _, scales = arguments_of(gemm)[:3]
    if not (found := match(_QUANTIZED, before_reshapes(values))):
        return
    whole, last = found["x"], len(shape_of(found["x"])) - 1
    is_joined = whole.target is aten.cat.default and whole.args[1:] in ((last,), (-1,))
    *front, activated = arguments_of(whole)[0] if is_joined else [whole]
    if not (gelu := match(GELU, activated)):
        return
    parts, width = [gelu["x"], *front], shape_of(whole)[-1]
    if not (
        len(parts) <= 2
        and found["dims"] in ([last], [-1])
        and _is_scale_of(scales, before_reshapes(values))
        and type(width) is int
        and width == shape_of(values)[1] <= _WIDEST
        and all(value_of(x).dtype == torch.bfloat16 for x in (whole, activated, *parts))
        and fx_nodes.suits_gpu_kernels(value_of(whole))
    ):
        return
    with gemm.graph.inserting_before(gemm):
        rows = [call(aten.reshape.default, x, [-1, shape_of(x)[-1]]) for x in parts]
        joined = rows[1] if front else None
        both = call(torch.ops.ringlet.gelu_to_fp8.default, rows[0], joined, found["least"])
        gemm.update_arg(0, call(operator.getitem, both, 0))
        gemm.update_arg(2, call(operator.getitem, both, 1))


def _is_scale_of(scales: fx.Node, quantized: fx.Node) -> bool:
    while scales.target in (aten.reshape.default, aten.unsqueeze.default):
        scales = arguments_of(scales)[0]
    clamped = arguments_of(arguments_of(quantized)[0])[0]
    return scales is arguments_of(arguments_of(clamped)[0])[1]


def share_fp8_input(gemm: fx.Node) -> None:
    """torchao quantizes in each linear layer, though those of q, k and v read one tensor."""
    for earlier in gemm.graph.nodes:
        if earlier is gemm:
            return
        if earlier.target is gemm.target:
            for place in (0, 2):  # the values and their scales
                if _are_equal(earlier.args[place], gemm.args[place], {}):
                    gemm.update_arg(place, earlier.args[place])


def _are_equal(a: Any, b: Any, known: dict[tuple[fx.Node, fx.Node], bool]) -> bool:
    """Whether they are the same arithmetic on the same nodes."""
    if isinstance(a, (list, tuple)) and isinstance(b, (list, tuple)):
        return len(a) == len(b) and all(_are_equal(x, y, known) for x, y in zip(a, b, strict=True))
    if a is b or not (isinstance(a, fx.Node) and isinstance(b, fx.Node)):
        return type(a) is type(b) and a == b
    if (a, b) not in known:
        is_alike = a.target is b.target and _is_arithmetic(a) and a.kwargs == b.kwargs
        known[a, b] = is_alike and _are_equal(a.args, b.args, known)
    return known[a, b]


def _is_arithmetic(node: fx.Node) -> bool:
    """Not a random draw, nor new memory, nor another library's op, which may communicate."""
    op = node.target
    if not isinstance(op, torch._ops.OpOverload) or op._schema.is_mutable:
        return False
    others = aten.amax.default, aten.reshape.default, aten.sym_size.int
    is_cast = op is convert
    is_random = torch.Tag.nondeterministic_seeded in op.tags
    return not is_random and (
        op in others or is_cast or op.is_view or torch.Tag.pointwise in op.tags
    )
