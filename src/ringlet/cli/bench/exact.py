"""The float64 answer that contestants are compared with: that of the first head."""

import torch
from torch import Tensor

from .workloads import Workload

_ROWS = 1024


def first_head(x: Tensor) -> Tensor:
    return x.detach()[0, :, 0].double()


def exact_answer(workload: Workload, tensors: list[Tensor]) -> Tensor:
    """The output, or for backward, the three gradients end to end."""
    q, k, v, dout = map(first_head, tensors)
    q, k, v = (x.requires_grad_(workload.backward) for x in (q, k, v))
    key_mask = workload.options(q.device).get("key_mask")
    positions, rows = torch.arange(len(q), device=q.device), []
    for queries in positions.split(_ROWS):
        behind = queries[:, None] - positions
        hidden = behind < (0 if workload.causal or workload.window is not None else -len(q))
        if workload.window is not None:
            hidden |= behind > workload.window
        if key_mask is not None:
            hidden |= ~key_mask[0]
        scores = q[queries] @ k.T * q.shape[1] ** -0.5
        out = scores.masked_fill(hidden, -torch.inf).softmax(1) @ v
        if workload.backward:
            out.backward(dout[queries])
        rows.append(out.detach())
    return torch.cat([x.grad for x in (q, k, v) if x.grad is not None] or rows)
