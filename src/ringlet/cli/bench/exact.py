"""The float64 answer that implementations are compared with."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .workloads import Workload

_ROWS = 1024


def error_meter(workload: Workload, tensors: list[Tensor]) -> Callable[[list[Tensor]], float]:
    """From a implementation's results to their relative error.

    On noise the first head stands for all. A file's heads differ, so its forward's error is that of
    a whole batch entry, averaged over the entries.
    """
    if workload.backward or not workload.file:
        exact = _exact_answer(workload, tensors).flatten()
        return lambda found: (
            (torch.cat([_first_head(x).flatten() for x in found]) - exact).norm() / exact.norm()
        ).item()
    (batch, _, heads, _), answers = tensors[0].shape, []
    for entry, head in itertools.product(range(batch), range(heads)):
        own = [x[entry, :, head * x.shape[2] // heads][None, :, None] for x in tensors]
        answers.append(_exact_answer(workload, own))
    whole = torch.stack(answers).unflatten(0, (batch, heads)).transpose(1, 2).flatten(1)
    return lambda found: (
        ((found[0].flatten(1) - whole).norm(dim=1) / whole.norm(dim=1)).mean().item()
    )


def _first_head(x: Tensor) -> Tensor:
    return x.detach()[0, :, 0].double()


def _exact_answer(workload: Workload, tensors: list[Tensor]) -> Tensor:
    """The first head's output, or for backward, the three gradients end to end."""
    # The gradients of the first K and V come from all the heads that share them.
    group = tensors[0].shape[2] // tensors[1].shape[2] if workload.backward else 1
    q, dout = (x[0, :, :group].transpose(0, 1).double() for x in (tensors[0], tensors[3]))
    k, v = map(_first_head, tensors[1:3])
    q, k, v = (x.requires_grad_(workload.backward) for x in (q, k, v))
    options, rows = workload.options(q.device, tensors[0].dtype), []
    key_mask = options.get("key_mask")
    mask: Any = options.get("mask")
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
        if workload.kept:
            rows_of, columns_of = queries // mask.sizes[0], keys // mask.sizes[1]
            hidden |= ~mask.keep[0, 0, rows_of][:, columns_of]
        elif workload.mask == "bool":
            hidden |= ~mask[0, 0, queries]
        elif workload.mask:
            scores = scores + mask[0, 0].expand(q.shape[1], -1)[queries]
        out = scores.masked_fill(hidden, -torch.inf).softmax(2) @ v
        if workload.backward:
            out.backward(dout[:, queries])
        rows.append(out.detach()[0])
    if q.grad is None or k.grad is None or v.grad is None:
        return torch.cat(rows)
    return torch.cat([x.flatten() for x in (q.grad[0], k.grad, v.grad)])
