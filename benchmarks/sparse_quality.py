"""The router's error on real activations, beside that of plain top-k, which drops what it skips.

python -m benchmarks.sparse_quality FILE.pt ...   # from `benchmarks.activations`

Top-k is given the router's number of blocks, and then as many as it computes in the router's time.
On a GPU that is the time of a CUDA graph, as in a compiled model.
"""

import functools
import math
import sys
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

import ringlet
from benchmarks.activations import MODELS, PATCHES
from benchmarks.graphs import replayed
from ringlet.cli.bench.wall_time import race
from ringlet.diffusers.sparsity.tiles import Grid, tile_order
from ringlet.kernels.summaries import block_sums
from ringlet.masks.router import BLOCK

SPARSITIES = 0.5, 0.7, 0.8, 0.9


def top_k(qkv: list[Tensor], causal: bool, count: int, keeps_first: bool = False) -> Tensor:
    """Each block of queries attends to the `count` blocks whose mean key best fits its mean."""
    # It sums with the router's kernel, and so doesn't lose time to a slower one.
    q, k = (block_sums(x, 0, None, False).float().transpose(1, 2) for x in qkv[:2])
    k[:, :, -1] *= BLOCK / (qkv[1].shape[1] % BLOCK or BLOCK)
    scores = q @ k.repeat_interleave(q.shape[1] // k.shape[1], 1).mT
    if causal:  # Without its own block, a query could be left with no key.
        scores += scores.new_full(scores.shape[2:], -torch.inf).triu(1)
        scores.diagonal(dim1=2, dim2=3).fill_(torch.inf)
    if keeps_first:
        scores[..., 0] = torch.inf
    keep = torch.zeros_like(scores, dtype=torch.bool).scatter_(3, scores.topk(count)[1], True)
    return ringlet.attention(*qkv, mask=ringlet.BlockSparseMask(keep, BLOCK), causal=causal)


def error_of(out: Tensor, exact: Tensor) -> float:
    """Relative, as the mean over layers and heads."""
    return ((out - exact).norm(dim=(1, 3)) / exact.norm(dim=(1, 3))).mean().item()


def seconds_of(calls: dict[str, Callable[[], object]], device: torch.device) -> dict[str, float]:
    return race({name: replayed(call, device) for name, call in calls.items()}, device, rounds=3)


def report(name: str, qkv: list[Tensor], causal: bool) -> None:
    device, blocks = qkv[0].device, math.ceil(qkv[0].shape[1] / BLOCK)
    exact = ringlet.attention(*[x.float() for x in qkv], causal=causal)
    diagonal = ringlet.BlockSparseMask(torch.eye(blocks, dtype=torch.bool, device=device))
    backend = ringlet.explain(*qkv, mask=diagonal, causal=causal).backend
    dense = functools.partial(ringlet.attention, *qkv, causal=causal)
    for sparsity in SPARSITIES:
        share = 1 - (math.sqrt(sparsity) if causal else sparsity)
        count = max(math.ceil(share * qkv[0].shape[1] / BLOCK - 1e-9), 1)
        more = min(count + max(blocks // 8, 2), blocks)
        routed = functools.partial(dense, sparsity=sparsity, backend=backend)
        calls = {str(n): functools.partial(top_k, qkv, causal, n) for n in (count, more)}
        found = {"router": routed(), "top-k": calls[str(count)]()}
        seconds = seconds_of(calls | {"router": routed, "dense": dense}, device)
        each = max(seconds[str(more)] - seconds[str(count)], 1e-9) / (more - count)
        extra = math.ceil(max(seconds["router"] - seconds[str(count)], 0) / each)
        in_time = min(count + extra, blocks)
        found[f"top-k with {in_time}"] = top_k(qkv, causal, in_time)
        if causal:
            found["with the first block among those"] = top_k(qkv, causal, in_time, True)
        errors = ", ".join(f"{what} {error_of(out, exact):.3f}" for what, out in found.items())
        gain = seconds["dense"] / seconds["router"]
        print(
            f"{name}, sparsity {sparsity}, {count} of {blocks} blocks, {gain:.2f} x dense: {errors}"
        )


def main(files: list[str]) -> None:
    device, dtype = (
        ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    )
    for file in files:
        saved = torch.load(file)
        qkv = [saved[name].to(device, dtype) for name in "qkv"]
        report(file, qkv, saved["causal"])
        if qkv[0].shape[1] == MODELS["dinov2"][1]:
            order = F.pad(tile_order(Grid(1, *PATCHES, offset=1)) + 1, (1, 0))
            report(f"{file} in tiles", [x[:, order] for x in qkv], causal=False)


if __name__ == "__main__":
    main(sys.argv[1:])
