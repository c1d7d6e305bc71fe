"""`sageattention` 2, without its rounding to 8 bits."""

import torch

from tests.standins import core


def sageattn(
    q, k, v, tensor_layout="HND", is_causal=False, sm_scale=None, return_lse=False, **kwargs
):
    assert tensor_layout == "NHD", "The Hub build misreads the head counts of HND."
    assert q.dtype in (torch.float16, torch.bfloat16) and q.shape[3] <= 128
    assert all(x.stride(3) == 1 for x in (q, k, v))
    scale, centre = sm_scale or q.shape[3] ** -0.5, k.mean(1, keepdim=True)
    visible = torch.ones(q.shape[1], k.shape[1], dtype=torch.bool)
    visible = visible.tril() if is_causal else visible  # top-left
    out, lse = core.forward(q, k - centre, v.half(), visible, scale)
    offsets = (q * centre.repeat_interleave(q.shape[2] // k.shape[2], 2)).sum(3)  # in 16 bits
    return (out.to(q.dtype), lse + offsets.mT.float() * scale) if return_lse else out.to(q.dtype)
