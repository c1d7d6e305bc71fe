"""Our pass for Inductor. It replaces the choices that are slow in a transformer's block."""

from pathlib import Path
from typing import Any

import torch
from torch import fx
from torch._inductor import ir
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files
from torch._inductor.lowering import register_lowering

from . import products, rotary_fusion
from .nodes import arguments_of, aten, convert, readers, value_of


class Rewrites(CustomGraphPass):
    def __call__(self, graph: fx.Graph) -> None:
        for target, rewrite in [
            (convert, products.fuse_gelu),
            (aten.addmm.default, products.move_bias),
            (aten.cat.default, _rewrite_pack),
            (convert, rotary_fusion.fuse_rotation),
        ]:
            for node in graph.find_nodes(op="call_function", target=target):
                rewrite(node)
            graph.eliminate_dead_code()

    def uuid(self) -> Any:
        return get_hash_for_files(tuple(sorted(map(str, Path(__file__).parent.glob("*.py")))))


def _rewrite_pack(cat: fx.Node) -> None:
    """If it is that of `lean.pack`, and not, say, of a mask."""
    if (
        cat.args[1:] == (3,)
        and len({value_of(part).dtype for part in arguments_of(cat)[0]}) == 1
        and any(x.target is torch.ops.ringlet.attention_packed.default for x in readers(cat))
    ):
        cat.target = torch.ops.ringlet.cat_in_parts.default
        rotary_fusion.fuse_pack(cat)


@torch.library.custom_op("ringlet::cat_in_parts", mutates_args=())
def _cat_in_parts(parts: list[torch.Tensor], dim: int) -> torch.Tensor:
    """The pack of q, k and v. As one kernel, each element would pay for the rotations of all."""
    return torch.cat(parts, dim)


_cat_in_parts.register_fake(torch.cat)


@register_lowering(torch.ops.ringlet.cat_in_parts, type_promotion_kind=None)
def _(parts: list[Any], dim: int) -> Any:
    return ir.TensorBox(ir.ConcatKernel.create(parts, dim))
