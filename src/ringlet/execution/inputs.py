"""A call's arguments, in the one form that every public call is brought into."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..quantization import FP8


class Inputs(NamedTuple):
    """A call's tensors. q, k and v are [batch, tokens, heads, size]; masks have four dimensions."""

    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None = None
    sinks: Tensor | None = None
    key_mask: Tensor | None = None
    cu_seqlens_q: Tensor | None = None
    cu_seqlens_k: Tensor | None = None
    q_descale: Tensor | None = None
    k_descale: Tensor | None = None
    v_descale: Tensor | None = None
    seed: Tensor | None = None
    keep: Tensor | None = None  # of a block mask
    partial_index: Tensor | None = None  # These two are the fields of `PartialBlocks`.
    partial_blocks: Tensor | None = None

    def transposed(self) -> "Inputs":
        """From q, k and v alone, as [batch, heads, tokens, size]."""
        return Inputs(self.q.transpose(1, 2), self.k.transpose(1, 2), self.v.transpose(1, 2))


class Options(NamedTuple):
    """The rest of a call, in types that a custom op can take."""

    scale: float | None  # positive
    causal: bool
    top_left: bool  # how `causal` is aligned
    window_left: int | None
    window_right: int | None
    block_size: tuple[int, ...]  # of `keep`, for queries and keys
    sparsity: float
    exact_tokens: tuple[int, ...]  # empty, or the start and the stop
    softcap: float | None
    dropout_p: float
    quantize: str  # "", "if it gains" or "always"
    deterministic: bool
    shared_cu_seqlens: bool  # queries and keys are packed alike
    memory_order: str  # of the output
    return_lse: bool
    requires_grad: bool
    mask_requires_grad: bool
    eager_training: bool  # see `Problem`
    backend: str
    mesh: str  # empty on one device
    ring_degree: int
    rotate_method: str
    query_lengths: tuple[int, ...]
    query_order: str
    key_lengths: tuple[int, ...]
    key_order: str

    @property
    def reach(self) -> tuple[int | None, int | None]:
        """How many keys a query sees before and after its own."""
        return self.window_left, 0 if self.causal else self.window_right

    @property
    def keeps_lse(self) -> bool:
        """Whether the LSE is a result, for the caller or for the backward."""
        return self.return_lse or self.requires_grad


def output_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.bfloat16 if dtype == FP8 else dtype
