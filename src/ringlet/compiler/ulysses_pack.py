"""Having Inductor write even Ulysses' pack of q, k and v with a kernel for each of the three."""

from typing import Any

import torch
from torch import fx
from torch._inductor.ir import ConcatKernel, TensorBox
from torch._inductor.lowering import register_lowering

from .fx_nodes import arguments_of, readers, value_of

_concatenate = ConcatKernel.create


def pack_in_parts(cat: fx.Node) -> None:
    """If it is that of `even_ulysses.pack`, and not, say, of a mask."""
    if (
        cat.args[1:] == (3,)
        and len({value_of(part).dtype for part in arguments_of(cat)[0]}) == 1
        and any(x.target is torch.ops.ringlet.attention_packed.default for x in readers(cat))
    ):
        cat.target = torch.ops.ringlet.cat_in_parts.default


@torch.library.custom_op("ringlet::cat_in_parts", mutates_args=())
def _cat_in_parts(parts: list[torch.Tensor], dim: int) -> torch.Tensor:
    """As one kernel, each element would pay for the RoPE of both q and k."""
    return torch.cat(parts, dim)


_cat_in_parts.register_fake(torch.cat)


@register_lowering(torch.ops.ringlet.cat_in_parts, type_promotion_kind=None)
def _(parts: list[Any], dim: int) -> Any:
    return TensorBox(_concatenate(parts, dim))
