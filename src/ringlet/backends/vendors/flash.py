"""What FlashAttention 2, 3 and 4 share: windows aligned bottom-right, and packed sequences."""

from abc import abstractmethod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...common.memory import aligned, zeroed
from ...kernels.common.call import Call
from ...masks.band import Block
from ..contract import Gradients, window_of
from ..problem import Problem
from .vendor import Vendor, on_inputs_device


class Request(NamedTuple):
    """A call in the vendors' terms."""

    call: Call
    left: int | None  # None is open
    right: int | None
    lengths: dict[str, Any]  # the four arguments that describe packed sequences, or none

    @property
    def causal(self) -> bool:
        return self.left is None and self.right == 0

    def window(self, open_side: int | None) -> dict[str, Any]:
        sides = (None, None) if self.causal else (self.left, self.right)
        left, right = (open_side if side is None else side for side in sides)
        return {"window_size_left": left, "window_size_right": right}


class Flash(Vendor):
    features = frozenset({"causal", "window", "packed", "softcap", "deterministic", "backward"})

    @abstractmethod
    def run_forward(self, qkv: list[Tensor], request: Request) -> Any:
        """A tuple that starts with the output and the LSE. Packed tensors have no batch."""

    @abstractmethod
    def run_backward(self, saved: list[Tensor], request: Request) -> Gradients:
        """`saved` is dout, q, k, v, out and the LSE."""

    def why_not(self, problem: Problem) -> str | None:
        for size in (problem.head_size, problem.value_size):
            if size % 8 or size > 256:
                return f"it takes head sizes that are multiples of 8 up to 256, not {size}"
        return super().why_not(problem) or _why_not_packed(problem)

    def accepts(self, block: Block) -> bool:
        right = block.hi - (block.keys.stop - block.queries.stop)
        if not block.hides_earlier_keys:  # Builds without windows have only the causal mask.
            return right == 0
        return right < len(block.keys)  # FlashAttention 2 silently drops a longer one.

    @on_inputs_device
    def forward(self, q: Tensor, k: Tensor, v: Tensor, call: Call) -> tuple[Tensor, Tensor]:
        if call.packing is None:
            out, lse, *_ = self.run_forward([*map(aligned, (q, k, v))], _dense(q, k, call))
            return out, lse
        request, seeing, seen = _packed(q, k, call)
        # Tiles reach into the padding, which may hold NaN. The kernels leave its results unwritten.
        k, v = zeroed(k, ~seen), zeroed(v, ~seen)
        out, lse, *_ = self.run_forward([aligned(x[0]) for x in (q, k, v)], request)
        return zeroed(out[None], ~seeing), lse.where(seeing, -torch.inf)[None]

    @on_inputs_device
    def backward(
        self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, call: Call
    ) -> Gradients:
        if call.packing is None:
            saved = [*map(aligned, (dout, q, k, v, out)), lse.contiguous()]
            return self.run_backward(saved, _dense(q, k, call))
        request, seeing, seen = _packed(q, k, call)
        pairs = zip((dout, q, k, v, out), (seeing, seeing, seen, seen, seeing), strict=True)
        saved = [*(aligned(zeroed(x, ~real)[0]) for x, real in pairs), lse[0].contiguous()]
        dq, dk, dv = self.run_backward(saved, request)
        return zeroed(dq[None], ~seeing), zeroed(dk[None], ~seen), zeroed(dv[None], ~seen)


def buffers_for(saved: list[Tensor]) -> dict[str, Tensor]:
    return {
        name: x.new_empty(x.shape) for name, x in zip(("dq", "dk", "dv"), saved[1:], strict=False)
    }


def _why_not_packed(problem: Problem) -> str | None:
    """The kernels align a band with each sequence's end, and a block may cut a sequence short."""
    if "packed" not in problem.features or problem.packed_band is None:
        return None
    if problem.packed_alike and problem.queries != problem.keys:
        return "with causal or a window it needs cu_seqlens_k, if q and k differ in length"
    if problem.ring_degree > 1 and (problem.packed_band != "causal" or not problem.packed_alike):
        return (
            "in a ring it can't combine packed sequences with a window, or with causal and a "
            "cu_seqlens_k of their own; use Ulysses"
        )
    return None


def _dense(q: Tensor, k: Tensor, call: Call) -> Request:
    return Request(call, *window_of(q, k, call), {})


def _packed(q: Tensor, k: Tensor, call: Call) -> tuple[Request, Tensor, Tensor]:
    """The request, and as bool [1, tokens], which queries see a key and which keys are seen."""
    packing, queries, keys = call.packing, q.shape[1], k.shape[1]
    assert packing is not None
    longest = max(queries, keys)  # for keys too, so that no right window is dropped
    lengths = {
        "cu_seqlens_q": (packing.cu_seqlens_q - call.first_query).clamp_(0, queries).int(),
        "cu_seqlens_k": (packing.cu_seqlens_k - call.first_key).clamp_(0, keys).int(),
        "max_seqlen_q": queries,
        "max_seqlen_k": longest,
    }
    of_queries = (packing.key_bounds(call.first_query, queries) - call.first_key).clamp_(0, keys)
    of_keys = (packing.query_bounds(call.first_key, keys) - call.first_query).clamp_(0, queries)
    request = Request(call, packing.left, packing.right, lengths)
    return request, of_queries.diff(dim=0) > 0, of_keys.diff(dim=0) > 0
