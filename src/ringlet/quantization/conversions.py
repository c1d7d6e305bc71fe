"""The conversions, in plain PyTorch. On NVIDIA GPUs each is one launch of `kernels` instead."""

import functools
import importlib
from typing import Any

import torch
from torch import Tensor

from ..common.triton_setup import runs_triton
from .formats import SIGNS, SMALLEST, TAIL


@functools.cache
def _kernels(device: torch.device, reads_fp8: bool = False) -> Any:
    if runs_triton(device, (8, 9) if reads_fp8 else (8, 0)):
        return importlib.import_module(".kernels", __package__)
    return None


def _rotation(size: int, device: torch.device) -> Tensor:
    """Orthogonal, with Hadamard blocks along its diagonal that are as large as `size` allows."""
    block, index = size & -size, torch.arange(size, device=device)
    shared = index[:, None] & index & block - 1
    flips = sum((shared >> bit for bit in range(block.bit_length())), SIGNS >> index[:, None] % 31)
    return (1 - 2 * (flips & 1)) * (index[:, None] // block == index // block) * block**-0.5


def quantize(
    x: Tensor,
    role: str,
    centre: Tensor | None = None,
    shown: Tensor | None = None,
    grouped: bool = False,
) -> Tensor:
    """The int8 rows of "q", "k" or "v": see Note [Int8 rows].

    `centre` is that of the keys, in their dtype, as [batch, K/V heads, size]. Rows become 0 where
    `shown`, bool [batch, tokens], is false. `grouped` is only for what `hopper` takes.
    """
    size = x.shape[3]
    shape = *x.shape[:3], -(-size // 16) * 16 + TAIL
    if x.numel() and x.element_size() == 2 and size <= 256 and (kernels := _kernels(x.device)):
        quantized = x.new_empty(shape, dtype=torch.int8)
        return kernels.quantize(x, role, centre, shown, grouped, quantized)
    x, quantized = x.float(), x.new_zeros(shape, dtype=torch.int8)
    if not x.numel():
        return quantized
    tail = _tail(quantized)
    if centre is not None:
        centre = centre.float().repeat_interleave(x.shape[2] // centre.shape[1], 1)[:, None]
        if role == "q":
            tail[..., 2] = (x * centre).sum(3)
        else:
            x = x - centre
    if shown is not None:
        x = x.where(shown[:, :, None, None], 0)
    if role != "v":
        with torch.autocast(x.device.type, enabled=False):
            x = x @ _rotation(size, x.device).float()
    tail[..., 0] = x.abs().amax(3).clamp(min=SMALLEST) / 127
    tail[..., 1] = x.norm(dim=3).nan_to_num(torch.inf, torch.inf)
    quantized[..., :size] = (x / tail[..., :1]).round_().nan_to_num_()  # The factor keeps any NaN.
    return quantized


def regroup(quantized: Tensor) -> Tensor:
    """See Note [Groups of keys]. It needs a GPU."""
    fresh = quantized.new_empty(quantized.shape)
    return _kernels(quantized.device).quantize(
        quantized[..., :-TAIL], "int8", None, None, True, fresh
    )


def _tail(quantized: Tensor) -> Tensor:
    return quantized[..., -TAIL:].view(torch.float32)


def offsets(quantized: Tensor) -> Tensor:
    """Each query's dot product with the keys' centre, as [batch, heads, queries]."""
    return _tail(quantized)[..., 2].transpose(1, 2)


def dequantize(quantized: Tensor, size: int, dtype: torch.dtype) -> Tensor:
    """q and k stay rotated, and k centred."""
    return descale(quantized[..., :size], _tail(quantized)[..., 0], dtype)


def descale(x: Tensor, factors: Tensor, dtype: torch.dtype) -> Tensor:
    """Each 8-bit row times its factor. `factors` is fp32, and broadcasts to the rows."""
    if x.numel() and (kernels := _kernels(x.device, x.is_floating_point())):
        return kernels.descale(x, factors.expand(x.shape[:3]), dtype)
    return (x.float() * factors[..., None]).to(dtype)
