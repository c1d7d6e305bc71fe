"""`flash_attn.flash_attn_interface` 2.8."""

import torch

from tests.standins.core import FlashCall


def _call(q, k, v, dropout_p, causal, left, right, *lengths):
    assert dropout_p == 0 and q.dtype != torch.float8_e4m3fn and v.shape == k.shape
    keys = lengths[3] if lengths else k.shape[1]
    # As in the real one, these rules change the meaning when queries outnumber keys.
    left, right = (-1 if side >= keys else side for side in (left, 0 if causal else right))
    right = keys if left >= 0 and right < 0 else right
    return FlashCall(q, k, v, *(None if side < 0 else side for side in (left, right)), *lengths)


def _fill(buffers, gradients):
    for buffer, gradient in zip(buffers, gradients, strict=True):
        buffer.copy_(gradient)
    return torch.empty(0)  # softmax_d


def _flash_attn_forward(
    q,
    k,
    v,
    dropout_p,
    softmax_scale,
    causal,
    window_size_left,
    window_size_right,
    softcap,
    alibi_slopes,
    return_softmax,
):
    call = _call(q, k, v, dropout_p, causal, window_size_left, window_size_right)
    assert alibi_slopes is None and not return_softmax
    out, lse = call.forward(q, k, v, softmax_scale, softcap, torch.inf)
    return out.to(q.dtype), lse, torch.empty(0), torch.empty(2)


def _flash_attn_backward(
    dout,
    q,
    k,
    v,
    out,
    softmax_lse,
    dq,
    dk,
    dv,
    dropout_p,
    softmax_scale,
    causal,
    window_size_left,
    window_size_right,
    softcap,
    alibi_slopes,
    deterministic,
    rng_state=None,
):
    call = _call(q, k, v, dropout_p, causal, window_size_left, window_size_right)
    return _fill(
        (dq, dk, dv), call.backward(dout, q, k, v, out, softmax_lse, softmax_scale, softcap)
    )


def _flash_attn_varlen_forward(
    q,
    k,
    v,
    cu_seqlens_q,
    cu_seqlens_k,
    max_seqlen_q,
    max_seqlen_k,
    dropout_p,
    softmax_scale,
    causal,
    window_size_left=-1,
    window_size_right=-1,
    softcap=0.0,
    alibi_slopes=None,
    return_softmax=False,
    block_table=None,
    leftpad_k=None,
    seqused_k=None,
    zero_tensors=False,
):
    lengths = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    call = _call(q, k, v, dropout_p, causal, window_size_left, window_size_right, *lengths)
    out, lse = call.forward(q, k, v, softmax_scale, softcap, torch.inf)
    return out.to(q.dtype), lse, torch.empty(0), torch.empty(2)


def _flash_attn_varlen_backward(
    dout,
    q,
    k,
    v,
    out,
    softmax_lse,
    dq,
    dk,
    dv,
    cu_seqlens_q,
    cu_seqlens_k,
    max_seqlen_q,
    max_seqlen_k,
    dropout_p,
    softmax_scale,
    causal,
    window_size_left,
    window_size_right,
    softcap,
    alibi_slopes,
    deterministic,
    rng_state=None,
    zero_tensors=False,
):
    lengths = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    call = _call(q, k, v, dropout_p, causal, window_size_left, window_size_right, *lengths)
    return _fill(
        (dq, dk, dv), call.backward(dout, q, k, v, out, softmax_lse, softmax_scale, softcap)
    )
