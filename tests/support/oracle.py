"""Attention written out densely, from its definition. It shares no code with Ringlet."""

import itertools
import math

import numpy as np
import torch


def philox(key, counter, rounds):
    """Philox-4x32, on arrays of 32-bit words."""
    word, shift = np.uint64(2**32 - 1), np.uint64(32)
    c0, c1, c2, c3 = (np.asarray(x, np.uint64) for x in counter)
    for n in range(rounds):
        k0 = np.uint64((key[0] + n * 0x9E3779B9) % 2**32)
        k1 = np.uint64((key[1] + n * 0xBB67AE85) % 2**32)
        p0, p1 = c0 * np.uint64(0xD2511F53), c2 * np.uint64(0xCD9E8D57)
        c0, c1, c2, c3 = (p1 >> shift) ^ c1 ^ k0, p1 & word, (p0 >> shift) ^ c3 ^ k1, p0 & word
    return c0, c1, c2, c3


def dropout_factors(seed, p, shape):
    """The factor on each weight, by the mapping that docs/masks.md publishes."""
    threshold = 256 if p == 1 else min(max(round(p * 256), 1), 255)
    b, h, i, j = np.indices(shape)
    key = (seed % 2**32, seed % 2**64 >> 32)
    words = philox(key, (j // 16 * 4 + j // 2 % 4, i // 16 * 4 + i // 2 % 4, h, b), 7)
    word = np.choose(2 * (i % 2) + j % 2, words).astype(np.int64)
    byte = word >> 8 * (2 * (i // 8 % 2) + j // 8 % 2) & 255
    return torch.from_numpy((byte >= threshold) * (256 / max(256 - threshold, 1)))


def visibility(queries, keys, causal=False, window=None, cu_seqlens_q=None, cu_seqlens_k=None):
    left, right = (math.inf if side in (None, -1) else side for side in window or (None, None))
    right = 0 if causal else right
    rows = [0, queries] if cu_seqlens_q is None else cu_seqlens_q.tolist()
    columns = [0, keys] if cu_seqlens_q is None else rows
    columns = columns if cu_seqlens_k is None else cu_seqlens_k.tolist()
    visible = torch.zeros(queries, keys, dtype=torch.bool)
    for (top, bottom), (first, stop) in zip(*map(itertools.pairwise, (rows, columns)), strict=True):
        ahead = (torch.arange(first, stop) - stop) - (torch.arange(top, bottom) - bottom)[:, None]
        visible[top:bottom, first:stop] = (ahead >= -left) & (ahead <= right)
    return visible


def blocks_as_dense(keep, block_size, queries, keys):
    height, width = (block_size, block_size) if isinstance(block_size, int) else block_size
    blocks = math.ceil(queries / height), math.ceil(keys / width)
    keep = keep.expand(*keep.shape[:-2], *blocks)
    return keep.repeat_interleave(height, -2).repeat_interleave(width, -1)[..., :queries, :keys]


def attention(
    q,
    k,
    v,
    *,
    scale=None,
    key_mask=None,
    mask=None,
    softcap=None,
    sinks=None,
    dropout_p=0,
    seed=None,
    **geometry,
):
    """The output and LSE of [batch, tokens, heads, size] tensors, all computed in their dtype."""
    k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], 2) for x in (k, v))
    scores = torch.einsum("bihd,bjhd->bhij", q, k) * (
        q.shape[3] ** -0.5 if scale is None else scale
    )
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    visible = visibility(q.shape[1], k.shape[1], **geometry).to(q.device)
    if key_mask is not None:
        visible = visible & key_mask[:, None, None]
    if hasattr(mask, "kinds"):  # A `FlexMask`: 0 is hidden, 1 is partial and 2 is full.
        kinds = blocks_as_dense(mask.kinds, mask.block_size, q.shape[1], k.shape[1])
        mask = ((kinds == 2) | ((kinds == 1) & mask.table)).to(q.device)
    elif hasattr(mask, "block_size"):
        mask = blocks_as_dense(mask.keep, mask.block_size, q.shape[1], k.shape[1])
    if mask is not None and mask.dtype == torch.bool:
        visible = visible & mask
    elif mask is not None:
        scores = scores + mask.to(q.dtype)
    scores = scores.masked_fill(~visible, -math.inf)
    sink = scores.new_full((q.shape[2],), -math.inf) if sinks is None else sinks.to(q.dtype)
    scores = torch.cat([scores, sink[:, None, None].expand(*scores.shape[:3], 1)], 3)
    empty = (scores == -math.inf).all(3, keepdim=True)
    scores = scores.masked_fill(empty, 0)
    weights = scores.softmax(3).masked_fill(empty, 0)[..., :-1]
    if dropout_p:
        weights = weights * dropout_factors(seed.item(), dropout_p, weights.shape).to(weights)
    lse = scores.logsumexp(3).masked_fill(empty[..., 0], -math.inf)
    return torch.einsum("bhij,bjhd->bihd", weights, v), lse


def relative_error(actual, expected):
    return ((actual.to(expected) - expected).norm() / expected.norm().clamp(min=1e-300)).item()


def assert_accurate(actual, exact, plain, name="out"):
    """The accuracy rule: at most twice plain PyTorch's error, plus one rounding step."""
    assert actual.shape == exact.shape, name
    allowed = 2 * relative_error(plain, exact) + torch.finfo(plain.dtype).eps
    error = relative_error(actual, exact)
    assert error <= allowed, f"{name} is off by {error:.3g}, and {allowed:.3g} is allowed"
