"""`flash_attn.cute.interface`. Its arguments move between betas, so these take them by name."""

import torch

from tests.standins.core import FlashCall


def _call(
    q,
    k,
    v,
    causal=False,
    window_size_left=None,
    window_size_right=None,
    cu_seqlens_q=None,
    cu_seqlens_k=None,
    max_seqlen_q=None,
    max_seqlen_k=None,
):
    left, right = window_size_left, window_size_right
    if None not in (left, right) and max(left, right) < 0:  # A lone -1 is a real bound.
        left = right = None
    lengths = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    return FlashCall(q, k, v, left, 0 if causal else right, *lengths)


def _flash_attn_fwd(q, k, v, *, softmax_scale=None, softcap=None, return_lse=False, **mask):
    scale = softmax_scale or q.shape[-1] ** -0.5
    out, lse = _call(q, k, v, **mask).forward(q, k, v, scale, softcap, -torch.inf)
    return out.to(q.dtype), lse if return_lse else None, None, None, None


def _flash_attn_bwd(
    q, k, v, out, dout, lse, *, softmax_scale=None, softcap=0.0, deterministic=False, **mask
):
    scale = softmax_scale or q.shape[-1] ** -0.5
    return _call(q, k, v, **mask).backward(dout, q, k, v, out, lse, scale, softcap)
