"""The float64 answer that contestants are compared with: that of the first head."""

import torch
from torch import Tensor

from .workloads import Workload

_ROWS = 1024


def first_head(x: Tensor) -> Tensor:
    return x.detach()[0, :, 0].double()


def exact_answer(workload: Workload, tensors: list[Tensor]) -> Tensor:
    """The output, or for backward, the three gradients end to end."""
    # The gradients of the first K and V come from all the heads that share them.
    group = tensors[0].shape[2] // tensors[1].shape[2] if workload.backward else 1
    q, dout = (x[0, :, :group].transpose(0, 1).double() for x in (tensors[0], tensors[3]))
    k, v = map(first_head, tensors[1:3])
    q, k, v = (x.requires_grad_(workload.backward) for x in (q, k, v))
    key_mask, rows = workload.options(q.device).get("key_mask"), []
    keys, cuts = torch.arange(len(k), device=q.device), torch.tensor(workload.cuts, device=q.device)
    sequences = torch.bucketize(keys, cuts, right=True)
    for queries in torch.arange(q.shape[1], device=q.device).split(_ROWS):
        behind = (queries + len(k) - q.shape[1])[:, None] - keys
        hidden = (behind < 0) & (workload.causal or workload.window is not None)
        if workload.window is not None:
            hidden |= behind > workload.window
        if key_mask is not None:
            hidden |= ~key_mask[0]
        if workload.sequences:
            hidden |= sequences[queries, None] != sequences
        scores = (q[:, queries] * q.shape[2] ** -0.5) @ k.T
        out = scores.masked_fill(hidden, -torch.inf).softmax(2) @ v
        if workload.backward:
            out.backward(dout[:, queries])
        rows.append(out.detach()[0])
    if q.grad is None or k.grad is None or v.grad is None:
        return torch.cat(rows)
    return torch.cat([q.grad[0], k.grad, v.grad])
