"""PyTorch's attention on Apple's GPUs. It has no LSE and no backward."""

import torch
from torch import Tensor

from ..common.memory import part, zeroed
from ..kernels.common.call import Call
from ..masks.band import Block
from .contract import Backend, why_not_value_size
from .probe import probe
from .problem import Problem

# Older versions of torch store all of a call's scores, and index them in 32 bits.
_MOST_SCORES = 2**27
# Up to 8 queries go to torch's vector kernels, some of which read out of bounds (pytorch#174861).
_FEWEST_QUERIES = 9


class TorchMps(Backend):
    name = "torch_mps"
    features = frozenset({"causal", "window", "key_mask"})

    def why_unavailable(self) -> str | None:
        return None if torch.backends.mps.is_available() else "it needs a Mac with Apple silicon"

    def why_not(self, problem: Problem) -> str | None:
        if problem.device.type != "mps":
            return f"it needs tensors on mps, and q is on {problem.device}"
        if problem.needs_lse or problem.ring_degree > 1:
            return "it gives no LSE, which a ring, sinks and return_lse need"
        return why_not_value_size(problem)

    def why_it_fails(self, problem: Problem) -> str | None:
        return probe(self, problem, "upgrade torch or macOS")

    def accepts(self, block: Block) -> bool:
        return True  # Cutting the keys would need an LSE to merge by.

    def forward(self, q: Tensor, k: Tensor, v: Tensor, call: Call) -> tuple[Tensor, Tensor]:
        batch, queries, heads, _ = q.shape
        if call.key_mask is not None:  # Padding may hold NaN.
            k, v = zeroed(k, ~call.key_mask), zeroed(v, ~call.key_mask)
        k, v = (_operand(x.repeat_interleave(heads // x.shape[2], 2)) for x in (k, v))
        out = q.new_empty(q.shape)
        step = max(_MOST_SCORES // (batch * heads * k.shape[2]), _FEWEST_QUERIES)
        for top in range(0, queries, step):
            rows = range(queries)[top : top + step]
            part(out, 1, rows).copy_(_attend(q, k, v, rows, call).transpose(1, 2))
        # Each query meets all its keys in one call, so any finite LSE will do.
        return out, q.new_zeros(batch, heads, queries, dtype=torch.float32)


def _operand(x: Tensor) -> Tensor:
    """Other strides give wrong numbers (pytorch#181133), and fp16 scores could overflow."""
    return x.transpose(1, 2).contiguous().float()


def _attend(q: Tensor, k: Tensor, v: Tensor, rows: range, call: Call) -> Tensor:
    """Those rows' output, heads first as k and v are. The last row is repeated to make enough."""
    count = max(len(rows), _FEWEST_QUERIES)
    indices = torch.arange(rows.start, rows.start + count, device=q.device).clamp_(max=rows[-1])
    first = 0 if call.lo is None else max(rows.start + call.lo, 0)
    keys = range(k.shape[2])[first : None if call.hi is None else rows.stop + call.hi]
    # torch caches a graph by shapes alone, with the first call's scale. So ours goes into q.
    q = _operand(q.index_select(1, indices)) * (call.scale * q.shape[3] ** 0.5)
    k, v = (part(x, 2, keys).contiguous() for x in (k, v))
    bias = empty = None
    if (visible := _visible(indices, keys, call)) is not None:
        empty = ~visible.any(3, keepdim=True)
        bias = q.new_zeros(visible.shape).masked_fill_(~(visible | empty), -torch.inf)
    out, _ = torch.ops.aten._scaled_dot_product_attention_math_for_mps(q, k, v, bias)
    return (out if empty is None else out.masked_fill(empty, 0))[:, :, : len(rows)]


def _visible(queries: Tensor, keys: range, call: Call) -> Tensor | None:
    """bool [batch or 1, 1, queries, keys]."""
    if call.lo is call.hi is call.key_mask is None:
        return None
    ahead = torch.arange(keys.start, keys.stop, device=queries.device) - queries[:, None]
    visible = torch.ones_like(ahead, dtype=torch.bool)[None, None]
    if call.lo is not None:
        visible &= ahead >= call.lo
    if call.hi is not None:
        visible &= ahead <= call.hi
    if call.key_mask is not None:
        visible = visible & part(call.key_mask, 1, keys)[:, None, None]
    return visible
