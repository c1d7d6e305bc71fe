"""`flash_attn_3.flash_attn_interface`, as of August 2026."""

import torch

from tests.standins.core import FlashCall

DISABLED = set()  # as in a cut-down build: "local" or "backward"


def _call(q, k, v, causal, left, right, *lengths):
    left, right = (None if side < 0 else side for side in (left, 0 if causal else right))
    if "local" in DISABLED and (left is not None or right):
        raise RuntimeError("This flash attention build does not support local attention.")
    sizes = q.shape[-1], v.shape[-1]
    if sizes[0] != sizes[1] and not (
        sizes[0] <= 64 or (128 < sizes[0] <= 192 and 96 < sizes[1] <= 128)
    ):
        raise RuntimeError("If V headdim is different from Q/K dim, we only support some.")
    return FlashCall(q, k, v, left, right, *lengths)


def _real(x, descale, kv_heads, cuts):
    if descale is None:
        return x.float()
    entries = len(x) if cuts is None else len(cuts) - 1
    assert descale.shape == (entries, kv_heads) and descale.dtype == torch.float32
    descale = descale.repeat_interleave(x.shape[-2] // kv_heads, 1)[..., None]
    if cuts is None:
        return x.float() * descale[:, None]
    return x.float() * descale[torch.bucketize(torch.arange(len(x)), cuts[1:-1], right=True)]


def _flash_attn_forward(
    q,
    k,
    v,
    k_new=None,
    v_new=None,
    qv=None,
    out_=None,
    cu_seqlens_q=None,
    cu_seqlens_k=None,
    cu_seqlens_k_new=None,
    seqused_q=None,
    seqused_k=None,
    max_seqlen_q=None,
    max_seqlen_k=None,
    page_table=None,
    kv_batch_idx=None,
    leftpad_k=None,
    rotary_cos=None,
    rotary_sin=None,
    seqlens_rotary=None,
    q_descale=None,
    k_descale=None,
    v_descale=None,
    softmax_scale=None,
    causal=False,
    window_size_left=-1,
    window_size_right=-1,
    attention_chunk=0,
    softcap=0.0,
    rotary_interleaved=True,
    scheduler_metadata=None,
    num_splits=1,
    pack_gqa=None,
    sm_margin=0,
):
    lengths = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    call = _call(q, k, v, causal, window_size_left, window_size_right, *lengths)
    dtype, scale = q.dtype, softmax_scale or q.shape[-1] ** -0.5
    if dtype == torch.float8_e4m3fn:  # With any other dtype, descales are silently ignored.
        assert q.shape[-1] % 16 == 0
        dtype, heads = torch.bfloat16, k.shape[-2]
        q = _real(q, q_descale, heads, cu_seqlens_q)
        k, v = _real(k, k_descale, heads, cu_seqlens_k), _real(v, v_descale, heads, cu_seqlens_k)
    out, lse = call.forward(q, k, v, scale, softcap, -torch.inf)
    return out.to(dtype), lse, torch.empty(0), torch.empty(0)


def _flash_attn_backward(
    dout,
    q,
    k,
    v,
    out,
    softmax_lse,
    cu_seqlens_q=None,
    cu_seqlens_k=None,
    sequed_q=None,
    sequed_k=None,
    max_seqlen_q=None,
    max_seqlen_k=None,
    dq=None,
    dk=None,
    dv=None,
    softmax_scale=None,
    is_causal=False,
    window_size_left=-1,
    window_size_right=-1,
    softcap=0.0,
    deterministic=False,
    sm_margin=0,
):
    if "backward" in DISABLED:
        raise RuntimeError("This flash attention build does not support backward.")
    lengths = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    call = _call(q, k, v, is_causal, window_size_left, window_size_right, *lengths)
    scale = softmax_scale or q.shape[-1] ** -0.5
    gradients = call.backward(dout, q, k, v, out, softmax_lse, scale, softcap)
    for buffer, gradient in zip((dq, dk, dv), gradients, strict=True):
        if buffer is not None:
            buffer.copy_(gradient)
    return torch.empty(0)  # softmax_d
