"""The few operations of a VAE that reach beyond a row, as they run on a shard of rows.

They are replaced as torch's functions, and not as modules. That is beneath every wrapper, so they
also serve layers that pad by themselves, and those that offloading or a LoRA has wrapped.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...dispatch.default_backend import use_backend
from ...dispatch.sdpa import TORCH_SDPA, scaled_dot_product_attention
from ...dispatch.sdpa_watchers import OwnMode
from .rows import Rows


class OnRows(OwnMode):
    """It does nothing while `rows` is None. `known.py` says which layers it is enough for."""

    def __init__(self) -> None:
        super().__init__()
        self.rows: Any = None
        self._frames = 1  # of the last convolution's result

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _REPLACEMENTS or self.rows is None:
            return func(*args, **(kwargs or {}))
        return _REPLACEMENTS[func](self, func, *args, **(kwargs or {}))

    def _pad(
        self, pad: Any, x: Tensor, sizes: Sequence[int], mode: str = "constant", value: Any = None
    ) -> Tensor:
        padded = pad(x, sizes, mode, value)
        if len(sizes) < 4 or not (sizes[2] or sizes[3]):
            return padded
        return self.rows.fill_halos(padded, sizes[2], sizes[3], mode == "circular")

    def _convolve(
        self, conv: Any, x: Tensor, weight: Tensor, bias: Any, stride: Any, padding: Any, *rest: Any
    ) -> Tensor:
        if halo := padding[-2]:
            x = self._pad(F.pad, x, (0, 0, halo, halo))
        out = conv(x, weight, bias, stride, (*padding[:-2], 0, padding[-1]), *rest)
        self._frames = out.shape[2] if out.dim() == 5 else 1
        return out

    def _group_norm(
        self, _: Any, x: Tensor, groups: int, weight: Any = None, bias: Any = None, eps: Any = 1e-5
    ) -> Tensor:
        if x.is_cuda and torch.is_autocast_enabled("cuda"):
            x = x.float()  # as autocast does
        x, (batch, channels) = x.contiguous(), x.shape[:2]
        statistics = _mean_and_variance(self.rows, x.view(batch * groups, -1))
        mean, variance = statistics.repeat_interleave(channels // groups, 1).unbind()
        weight, bias = (
            p if p is None else torch.cat([p.to(mean.dtype)] * batch) for p in (weight, bias)
        )
        # It applies given statistics in one pass, in fp32.
        out = F.batch_norm(x.view(1, batch * channels, -1), mean, variance, weight, bias, eps=eps)
        return out.view(x.shape)

    def _attend(
        self, _: Any, q: Tensor, k: Tensor, v: Tensor, attn_mask: Any = None, **options: Any
    ) -> Tensor:
        # The only mask of a known layer lets each frame see itself and the earlier ones. No kernel
        # takes a dense mask at a VAE's head size, and one call for each frame needs none.
        frames = 1 if attn_mask is None else self._frames
        k, v = self.rows.gather(torch.stack([k, v]).unflatten(-2, (frames, -1)))
        with use_backend("auto"):  # One that was chosen for the denoiser may refuse the head size.
            outs = [
                scaled_dot_product_attention(
                    queries, *(x[..., : n + 1, :, :].flatten(-3, -2) for x in (k, v)), **options
                )
                for n, queries in enumerate(q.chunk(frames, -2))
            ]
        return torch.cat(outs, -2)

    def _draw(self, randn: Any, shape: Sequence[int], **options: Any) -> Tensor:
        """LTX adds noise to each pixel. A shard takes its part of what one process would draw."""
        return self.rows.split(randn((self.rows.whole_size(shape[0]), shape[1]), **options))

    def _chunk(self, chunk: Any, x: Tensor, count: int, dim: int = 0) -> Any:
        """CogVideoX convolves a large input in parts. Ranks would disagree on their number."""
        return (x,) if x.dim() == 5 and dim == 2 else chunk(x, count, dim)


def _mean_and_variance(rows: Rows, x: Tensor) -> Tensor:
    """Of each row of `x`, over all ranks. Sums of squares would cancel where the mean is large."""
    dtype = torch.promote_types(x.dtype, torch.float32)
    own = torch.stack([x.mean(1, dtype=dtype), x.std(1, correction=0).to(dtype)])
    means, deviations = rows.gather_all(own).unbind(1)
    shares = rows.shares.to(own)
    mean = (shares * means).sum(0)
    return torch.stack([mean, (shares * deviations.hypot(means - mean).square()).sum(0)])


_REPLACEMENTS: dict[Any, Callable[..., Any]] = {
    F.pad: OnRows._pad,
    F.conv2d: OnRows._convolve,
    F.conv3d: OnRows._convolve,
    F.group_norm: OnRows._group_norm,
    TORCH_SDPA: OnRows._attend,
    torch.randn: OnRows._draw,
    torch.chunk: OnRows._chunk,
}
