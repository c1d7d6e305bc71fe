"""The conversions, in plain PyTorch. On NVIDIA GPUs each is one launch of `fused` instead."""

import functools
import importlib
import importlib.util
from typing import Any

import torch
from torch import Tensor

TAIL = 16  # bytes
KEY_RUN = 128  # see Note [Groups of keys]
SMALLEST = 1e-30  # that a row's largest value counts as, so that no factor is 0
SIGNS = 0x4D1B93E5  # flipped before rotating, so that a constant row is spread out too


@functools.cache
def _fused(device: torch.device, reads_fp8: bool = False) -> Any:
    nvidia = device.type == "cuda" and torch.version.cuda and importlib.util.find_spec("triton")
    if nvidia and torch.cuda.get_device_capability(device) >= ((8, 9) if reads_fp8 else (8, 0)):
        return importlib.import_module(".fused", __package__)
    return None


def _rotation(size: int, device: torch.device) -> Tensor:
    """Orthogonal, with Hadamard blocks along its diagonal that are as large as `size` allows."""
    block, index = size & -size, torch.arange(size, device=device)
    shared = index[:, None] & index & block - 1
    flips = sum((shared >> bit for bit in range(block.bit_length())), SIGNS >> index[:, None] % 31)
    return (1 - 2 * (flips & 1)) * (index[:, None] // block == index // block) * block**-0.5


def encode(
    x: Tensor,
    role: str,
    centre: Tensor | None = None,
    shown: Tensor | None = None,
    grouped: bool = False,
) -> Tensor:
    """The code of "q", "k" or "v".

    `centre` is that of the keys, in their dtype, as [batch, K/V heads, size]. Rows become 0 where
    `shown`, bool [batch, tokens], is false. `grouped` is only for what `hopper` takes.
    """
    size = x.shape[3]
    shape = *x.shape[:3], -(-size // 16) * 16 + TAIL
    if x.numel() and x.element_size() == 2 and size <= 256 and (fused := _fused(x.device)):
        code = x.new_empty(shape, dtype=torch.int8)
        return fused.encode(x, role, centre, shown, grouped, code)
    x, code = x.float(), x.new_zeros(shape, dtype=torch.int8)
    if not x.numel():
        return code
    tail = _tail(code)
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
    code[..., :size] = (x / tail[..., :1]).round_().nan_to_num_()  # The factor keeps any NaN.
    return code


def regroup(code: Tensor) -> Tensor:
    """See Note [Groups of keys]. It needs a GPU."""
    fresh = code.new_empty(code.shape)
    return _fused(code.device).encode(code[..., :-TAIL], "code", None, None, True, fresh)


def _tail(code: Tensor) -> Tensor:
    return code[..., -TAIL:].view(torch.float32)


def offsets(code: Tensor) -> Tensor:
    """Each query's product with the keys' centre, as [batch, heads, queries]."""
    return _tail(code)[..., 2].transpose(1, 2)


def decode(code: Tensor, size: int, dtype: torch.dtype) -> Tensor:
    """q and k stay rotated, and k centred."""
    return times(code[..., :size], _tail(code)[..., 0], dtype)


def times(x: Tensor, factors: Tensor, dtype: torch.dtype) -> Tensor:
    """Each 8-bit row times its factor. `factors` is fp32, and broadcasts to the rows."""
    if x.numel() and (fused := _fused(x.device, x.is_floating_point())):
        return fused.times(x, factors.expand(x.shape[:3]), dtype)
    return (x.float() * factors[..., None]).to(dtype)
