"""Quantizing a tensor once for all the FP8 GEMMs that read it, as those of q, k and v do."""

from typing import Any

import torch
from torch import fx


def share_fp8_input(gemm: fx.Node) -> None:
    """torchao quantizes in each linear layer, and Inductor would write each copy to memory."""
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
    op, aten = node.target, torch.ops.aten
    if not isinstance(op, torch._ops.OpOverload) or op._schema.is_mutable:
        return False
    others = aten.amax.default, aten.reshape.default, aten.sym_size.int
    is_cast = op is torch.ops.prims.convert_element_type.default
    is_random = torch.Tag.nondeterministic_seeded in op.tags
    return not is_random and (
        op in others or is_cast or op.is_view or torch.Tag.pointwise in op.tags
    )
