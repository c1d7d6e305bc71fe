"""torch's GPU kernels, registered for the CPU under their real schemas, with their known faults."""

import contextlib
import math

import torch

from tests.standins import core


def _swapped(*tensors):
    return [x.transpose(1, 2) for x in tensors]


def _top_left(queries, keys, is_causal):
    return core.band(queries, keys, None, queries - keys if is_causal else None)


def _added(bias, q, k):
    """A bias as the GPU kernels read it. Their softmax is in base 2, where finfo.min overflows."""
    assert bias.dtype == q.dtype, "cuDNN would misread it: pytorch#191612"
    assert bias.shape[3] == k.shape[1] and bias.stride(3) == 1 and bias.data_ptr() % 16 == 0
    assert all(stride % 8 == 0 for stride in bias.stride()[:3])
    return bias.float().masked_fill((bias.float() * math.log2(math.e)).isneginf(), -math.inf)


class Kernels:
    """Those of one machine. `calls` names each that has run."""

    def __init__(self, capability, rocm, cudnn):
        self._capability, self._rocm, self._cudnn = capability, rocm, cudnn
        self.calls, self.lse_base, self.lacks_shared_memory = [], math.e, False
        self.reads_bias = lambda bias: bias
        self._mps_scales = {}

    @contextlib.contextmanager
    def registered(self):
        ops = {
            "_scaled_dot_product_cudnn_attention": self.cudnn,
            "_scaled_dot_product_cudnn_attention_backward": self.cudnn_backward,
            "_scaled_dot_product_efficient_attention": self.efficient,
            "_scaled_dot_product_efficient_attention_backward": self.efficient_backward,
            "_flash_attention_forward": self.flash,
            "_flash_attention_backward": self.flash_backward,
            "_scaled_dot_product_attention_math_for_mps": self.mps,
        }
        with torch.library._scoped_library("aten", "IMPL") as library:
            for name, kernel in ops.items():
                library.impl(name, kernel, "CPU")
            yield self

    def _read(self, bias, q, k):
        return 0.0 if bias is None else self.reads_bias(_added(bias, q, k))

    def _cudnn_error(self, q):
        """pytorch#193893, as a factor on the results."""
        versions = [*range(91900, 92401), *range(92402, 92501)]
        is_wrong = q.shape[1] == 1 and self._capability[0] in (10, 11) and self._cudnn in versions
        return 1.5 if is_wrong else 1

    def cudnn(self, q, k, v, bias, with_lse, dropout=0.0, is_causal=False, *, scale):
        self.calls.append("cudnn")
        q, k, v = _swapped(q, k, v)
        assert k.shape[1] > 1
        visible = _top_left(q.shape[1], k.shape[1], is_causal)
        out, lse = core.forward(q, k, v, visible, scale, bias=self._read(bias, q, k))
        is_empty = lse == -math.inf  # Nothing is promised for such a row.
        out[is_empty.mT], lse[is_empty] = math.nan, math.nan
        out = (out * self._cudnn_error(q)).to(q.dtype).transpose(1, 2)
        return out, lse[..., None], None, None, 0, 0, None, None, None

    def cudnn_backward(self, dout, q, k, v, out, lse, *others, scale):
        _, _, bias, _, _, queries, keys, _, is_causal = others
        saved = _swapped(dout, q, k, v, out)
        assert (queries, keys) == (q.shape[2], k.shape[2]) and lse.shape == (*q.shape[:3], 1)
        visible, added = _top_left(queries, keys, is_causal), self._read(bias, *saved[1:3])
        found = core.backward(*saved, lse[..., 0], visible, scale, bias=added)[:3]
        if bias is not None and keys % 128 == 64:  # pytorch#196678
            found[0][lse[..., 0].mT < -88.7] = math.nan
        return tuple(x * self._cudnn_error(saved[1]) for x in _swapped(*found))

    def _efficient_lse_length(self, q, k, bias):
        assert bias is None or bias.shape == (*q.shape[:3], k.shape[2]), "attn_bias: wrong shape"
        assert q.dtype != torch.bfloat16 or self._capability >= (8, 0), "no kernel found to launch"
        assert q.shape[1] == k.shape[1]
        return q.shape[2] + (0 if self._rocm else -q.shape[2] % 32)

    def efficient(self, q, k, v, bias, with_lse, dropout=0.0, is_causal=False, *, scale):
        self.calls.append("torch_efficient")
        padding = self._efficient_lse_length(q, k, bias) - q.shape[2]
        visible = _top_left(q.shape[2], k.shape[2], is_causal)
        added = self._read(bias, *_swapped(q, k))
        out, lse = core.forward(*_swapped(q, k, v), visible, scale, bias=added)
        lse[lse == -math.inf] = 0
        lse = torch.nn.functional.pad(lse / math.log(self.lse_base), (0, padding), value=math.inf)
        return out.to(q.dtype).transpose(1, 2), lse, None, None

    def efficient_backward(self, dout, q, k, v, bias, out, lse, *others, scale):
        assert lse.shape[2] == self._efficient_lse_length(q, k, bias) and out.dtype == q.dtype
        visible = _top_left(q.shape[2], k.shape[2], is_causal=others[4:] == (True,))
        saved = *_swapped(dout, q, k, v, out), lse[:, :, : q.shape[2]]
        *found, d_bias = core.backward(*saved, visible, scale, bias=self._read(bias, *saved[1:3]))
        # Tiles above the diagonal are never written.
        return *_swapped(*found), d_bias.where(visible, math.nan) if others[3][3] else None

    def _flash_band(self, q, k, is_causal):
        assert self._capability >= (8, 0) and q.element_size() == 2
        if self._rocm:
            return _top_left(q.shape[1], k.shape[1], is_causal)
        return core.band(q.shape[1], k.shape[1], None, 0 if is_causal else None)

    def flash(self, q, k, v, cu_q, cu_k, max_q, max_k, dropout, is_causal, debug, *, scale):
        self.calls.append("torch_flash")
        out, lse = core.forward(q, k, v, self._flash_band(q, k, is_causal), scale)
        return out.to(q.dtype), lse / math.log(self.lse_base), *torch.empty(3, 0).clone()

    def flash_backward(self, dout, q, k, v, out, lse, *others, scale):
        if self.lacks_shared_memory:
            raise RuntimeError("CUDA error: invalid argument")
        visible = self._flash_band(q, k, is_causal=others[5])
        return tuple(core.backward(dout, q, k, v, out, lse, visible, scale))

    def mps(self, q, k, v, mask=None, *, scale=None):
        """The general path of torch 2.11: it adds even a bool mask, and keeps the first scale."""
        self.calls.append("torch_mps")
        assert q.shape[2] > 8, "The vector kernels read out of bounds."
        assert all(x.is_contiguous() for x in (q, k, v)) and q.shape[1] == k.shape[1]
        scale = self._mps_scales.setdefault((q.shape, k.shape), scale or q.shape[3] ** -0.5)
        weights = (q @ k.mT * scale + (0 if mask is None else mask)).softmax(3)
        return weights @ v, weights
