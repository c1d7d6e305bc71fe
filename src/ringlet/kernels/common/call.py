"""What a kernel is told about the block that it computes."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from ...masks.block_sparse import BlockSparseMask, PartialBlocks
from ...masks.varlen import Packing
from .dropout import Dropout


class Descales(NamedTuple):
    """fp32 [batch, tokens, K/V heads]. They differ by token only if sequences are packed.

    A query sees the keys of its own sequence alone, so k's are given for each query, like q's.
    """

    q: Tensor
    k: Tensor
    v: Tensor


@dataclass(frozen=True, kw_only=True)
class Call:
    """The options of one block, with indices counted from the block's corner.

    A field that belongs to a feature keeps its default unless the backend declares that feature.
    """

    scale: float  # positive
    lo: int | None = None  # a query sees the keys with lo <= key - query <= hi; None is open
    hi: int | None = None
    softcap: float | None = None
    key_mask: Tensor | None = None  # bool [batch, keys]
    mask: Tensor | None = None  # four dimensions, of which any may be broadcast
    mask_grad: Tensor | None = None  # shaped like `mask`; backward adds to it
    block_mask: BlockSparseMask | None = None  # of these heads, in global positions; 4 dimensions
    partial_blocks: PartialBlocks | None = None  # of `block_mask`
    packing: Packing | None = None
    dropout: Dropout | None = None
    descales: Descales | None = None  # if q, k and v are FP8
    keys_are_grouped: bool = False  # if k is int8: see Note [Groups of keys]
    first_head: int = 0  # the corner's position, for `block_mask`, `packing` and `dropout`
    first_query: int = 0
    first_key: int = 0
    deterministic: bool = False
    partial: bool = False  # the results will be summed, so fp32 is welcome
    wants_lse: bool = True  # if not, any tensor may stand for it
    memory_order: str = "bshd"  # results in this order aren't copied
    spare_multiprocessors: int = 0  # SMs to leave free, for a transfer beside the kernel
    backward_follows: bool = False  # on this very call, so its kernels can be compiled now

    @property
    def causal(self) -> bool:
        """Whether the band is the lower triangle, diagonal included."""
        return self.lo is None and self.hi == 0
