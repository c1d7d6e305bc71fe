"""The arithmetic of all stand-ins. Like a real tile, it multiplies hidden values by 0."""

import itertools

import torch


def _scores(q, k, scale, softcap):
    k = k.float().repeat_interleave(q.shape[2] // k.shape[2], 2)
    scores = torch.einsum("bihd,bjhd->bhij", q.float(), k) * scale
    return softcap * (scores / softcap).tanh() if softcap else scores


def forward(q, k, v, visible, scale, softcap=0.0, bias=0.0):
    """fp32 output and LSE. An empty row has 0 and -inf."""
    scores = (_scores(q, k, scale, softcap) + bias).masked_fill(~visible, -torch.inf)
    lse = scores.logsumexp(3)
    weights = (scores - lse[..., None]).exp().where(scores != -torch.inf, 0)
    v = v.float().repeat_interleave(q.shape[2] // v.shape[2], 2)
    return torch.einsum("bhij,bjhd->bihd", weights, v), lse


def backward(dout, q, k, v, out, lse, visible, scale, softcap=0.0, bias=None):
    """From the output and LSE that it is given, whichever keys those cover.

    With a bias, the gradient of the scores comes last.
    """
    group, scores = q.shape[2] // k.shape[2], _scores(q, k, scale, softcap)
    weights = (scores + (0 if bias is None else bias) - lse[..., None]).exp().where(visible, 0)
    dout, (wide_k, wide_v) = dout.float(), (x.float().repeat_interleave(group, 2) for x in (k, v))
    delta = (dout * out).sum(3).transpose(1, 2)[..., None]
    d_scores = weights * (torch.einsum("bihd,bjhd->bhij", dout, wide_v) - delta) * scale
    if softcap:
        d_scores *= 1 - (scores / softcap) ** 2
    dq = torch.einsum("bhij,bjhd->bihd", d_scores, wide_k)
    dk, dv = (
        torch.einsum("bhij,bihd->bjhd", a, b).unflatten(2, (-1, group)).sum(3)
        for a, b in [(d_scores, q.float()), (weights, dout)]
    )
    return [x.to(q.dtype) for x in (dq, dk, dv, d_scores / scale)[: 3 if bias is None else 4]]


def band(queries, keys, left, right):
    """Aligned bottom-right. None is open."""
    ahead = torch.arange(keys) - torch.arange(queries)[:, None] - (keys - queries)
    far = queries + keys
    return (ahead >= -(far if left is None else left)) & (
        ahead <= (far if right is None else right)
    )


class FlashCall:
    """One call of the FlashAttention family, dense or packed. Padding is left unwritten."""

    def __init__(self, q, k, v, left, right, cu_q=None, cu_k=None, max_q=None, max_k=None):
        assert q.dtype == k.dtype == v.dtype and q.element_size() <= 2
        assert all(x.stride(-1) == 1 and x.shape[-1] % 8 == 0 for x in (q, k, v))
        assert q.shape[-1] <= 256 and q.shape[-2] % k.shape[-2] == 0
        self.packed = cu_q is not None
        assert q.dim() == k.dim() == v.dim() == 4 - self.packed
        self.visible = torch.zeros(q.shape[-3], k.shape[-3], dtype=torch.bool)
        self.cuts = [0, q.shape[-3]], [0, k.shape[-3]]
        if self.packed:
            assert cu_q.dtype == cu_k.dtype == torch.int32 and cu_q[0] == cu_k[0] == 0
            assert cu_q.diff().max() <= max_q and cu_k.diff().max() <= max_k
            assert cu_q[-1] <= len(q) and cu_k[-1] <= len(k)
            self.cuts = cu_q.tolist(), cu_k.tolist()
        for (a, b), (c, d) in zip(*map(itertools.pairwise, self.cuts), strict=True):
            self.visible[a:b, c:d] = band(b - a, d - c, left, right)

    def _batched(self, *tensors):
        return [x[None] if self.packed else x for x in tensors]

    def _returned(self, x, side):
        x[:, self.cuts[side][-1] :] = torch.nan
        return x[0] if self.packed else x

    def forward(self, q, k, v, scale, softcap, empty_lse):
        out, lse = forward(*self._batched(q, k, v), self.visible, scale, softcap)
        lse = lse.masked_fill(~self.visible.any(1), empty_lse)
        return self._returned(out, 0), self._returned(lse.mT, 0).mT.contiguous()

    def backward(self, dout, q, k, v, out, lse, scale, softcap):
        assert lse.dtype == torch.float32 and lse.is_contiguous()
        assert lse.shape == (*q.shape[:-3], q.shape[-2], q.shape[-3])
        assert dout.dtype == out.dtype == q.dtype and dout.stride(-1) == out.stride(-1) == 1
        found = backward(*self._batched(dout, q, k, v, out, lse), self.visible, scale, softcap)
        return [self._returned(x, side) for x, side in zip(found, (0, 1, 1), strict=True)]
