"""`sageattention` 1.0.6, without its rounding to int8."""

import torch

from tests.standins import core


def sageattn(q, k, v, tensor_layout="HND", is_causal=False, sm_scale=None, smooth_k=True, **kwargs):
    assert q.shape[3] in (64, 96, 128) and all(x.stride(3) == 1 for x in (q, k, v))
    if tensor_layout == "HND":
        turned = (x.transpose(1, 2) for x in (q, k, v))
        return sageattn(*turned, "NHD", is_causal, sm_scale, smooth_k).transpose(1, 2)
    assert not is_causal or q.shape[1] == k.shape[1]
    if smooth_k:
        k -= k.mean(1, keepdim=True)
    if not is_causal:  # The real one doesn't mask the zeros that fill its last step.
        k, v = (torch.nn.functional.pad(x, (0, 0, 0, 0, 0, -k.shape[1] % 64)) for x in (k, v))
    visible = core.band(q.shape[1], k.shape[1], None, 0 if is_causal else None)
    return core.forward(q, k, v.half(), visible, sm_scale or q.shape[3] ** -0.5)[0].to(q.dtype)
