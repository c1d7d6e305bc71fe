"""Inductor's choices that are slow around attention, and what replaces them."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import fx
from torch._inductor import ir
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files
from torch._inductor.lowering import register_lowering

from . import fusion, rotary

aten = torch.ops.aten


class Rewrites(CustomGraphPass):
    def __call__(self, graph: fx.Graph) -> None:
        for node in graph.find_nodes(op="call_function", target=aten.addmm.default):
            if not node.kwargs and all(map(_is_generated, _readers(node))):
                _move_bias(graph, node)
        for node in graph.find_nodes(op="call_function", target=aten.cat.default):
            if _is_pack(node):
                node.target = torch.ops.ringlet.cat_in_parts.default
                fusion.fuse_pack(node)
        for node in graph.nodes:
            fusion.fuse_rotation(node)
        graph.eliminate_dead_code()

    def uuid(self) -> Any:
        return get_hash_for_files((__file__, fusion.__file__, rotary.__file__))


def _readers(node: fx.Node) -> Iterator[fx.Node]:
    """The nodes that use its values, through any views and copies."""
    for user in node.users:
        if getattr(user.target, "is_view", False) or user.target is aten.clone.default:
            yield from _readers(user)
        else:
            yield user


def _is_generated(node: fx.Node) -> bool:
    """Whether Inductor writes its kernel, which can then add a bias at no cost."""
    tags = set(getattr(node.target, "tags", ()))
    return node.target is aten.cat.default or bool(
        tags & {torch.Tag.pointwise, torch.Tag.reduction}
    )


def _is_pack(cat: fx.Node) -> bool:
    """Whether it is that of `lean.pack`, and not, say, of a mask."""
    parts: Any = cat.args[0]
    return (
        cat.args[1:] == (3,)
        and len({part.meta["val"].dtype for part in parts}) == 1
        and any(x.target is torch.ops.ringlet.attention_packed.default for x in _readers(cat))
    )


def _move_bias(graph: fx.Graph, node: fx.Node) -> None:
    """With a bias, cuBLAS can take 1.5 times as long on a few hundred rows.

    The reader adds it in fp32, so the product is still rounded only once.
    """
    bias, *operands = node.args
    with graph.inserting_before(node):
        product = graph.call_function(aten.mm.default, tuple(operands))
    product.meta = node.meta.copy()
    node.target, node.args = aten.add.Tensor, (product, bias)


@torch.library.custom_op("ringlet::cat_in_parts", mutates_args=())
def _cat_in_parts(parts: list[torch.Tensor], dim: int) -> torch.Tensor:
    """The pack of q, k and v. As one kernel, each element would pay for the rotations of all."""
    return torch.cat(parts, dim)


_cat_in_parts.register_fake(torch.cat)


@register_lowering(torch.ops.ringlet.cat_in_parts, type_promotion_kind=None)
def _(parts: list[Any], dim: int) -> Any:
    return ir.TensorBox(ir.ConcatKernel.create(parts, dim))
