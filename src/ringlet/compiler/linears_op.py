"""Independent linear layers as one op, which runs them in one kernel where that is faster."""

import functools
import importlib
import logging
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ..backends.hopper import Hopper
from ..common.errors import one_line
from ..kernels.hopper.linear_schedule import Tiling, layer_of, schedule_for, time_one_by_one

MOST_ROWS = 1280  # Beyond this, each layer fills the GPU on its own.


@functools.cache
def _host() -> ModuleType:
    return importlib.import_module("..kernels.hopper.host.linear", __package__)


@functools.cache
def sms_for_kernel(device: torch.device) -> int:
    """0 if the kernel can't run there."""
    if device.type != "cuda" or torch.cuda.get_device_capability(device) != (9, 0):
        return 0
    sms = torch.cuda.get_device_properties(device).multi_processor_count
    return 0 if Hopper().why_unavailable() else sms


@torch.library.custom_op("ringlet::linears", mutates_args=(), tags=[torch.Tag.flexible_layout])
def linears(
    xs: list[Tensor], weights: list[Tensor], biases: list[Tensor | None], gelus: list[bool]
) -> list[Tensor]:
    """`x @ weight + bias` of each, and then the GELU by tanh if it has one, which needs a bias."""
    given = xs, weights, biases, gelus
    if (sms := sms_for_kernel(xs[0].device)) and all(map(_fits, xs, weights, biases)):
        layers = tuple(
            layer_of(len(x), x.shape[1], weight.shape[1], bias is not None, gelu)
            for x, weight, bias, gelu in zip(*given, strict=True)
        )
        time, tiling, _ = schedule_for(layers, sms)
        if time < time_one_by_one(layers, sms):
            with torch.cuda.device(xs[0].device):
                if _passes_probe(xs[0].device, xs[0].dtype, tiling):
                    return _host().linears(xs, weights, biases, layers, tiling)
    return list(map(_one_layer, *given))


@linears.register_fake
def _(xs: list[Tensor], weights: list[Tensor], *_: Any) -> list[Tensor]:
    return [x.new_empty(x.shape[0], w.shape[1]) for x, w in zip(xs, weights, strict=True)]


def _one_layer(x: Tensor, weight: Tensor, bias: Tensor | None, gelu: bool) -> Tensor:
    if bias is None:
        return x @ weight
    if gelu:
        return torch._addmm_activation(bias, x, weight, use_gelu=True)
    return torch.addmm(bias, x, weight)


def _fits(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """The kernel reads and writes 16 bytes at a time."""
    tensors = (x, weight) if bias is None else (x, weight, bias)
    inner: Sequence[int] = x.stride(1), weight.stride(0), *(() if bias is None else bias.stride())
    return (
        0 < len(x) <= MOST_ROWS
        and set(inner) == {1}
        and min(x.stride(0), weight.stride(1)) >= x.shape[1]  # Rows aren't broadcast.
        and not (x.stride(0) | weight.stride(1) | weight.shape[1]) % 8
        and not any(each.data_ptr() % 16 for each in tensors)
    )


@functools.cache
def _passes_probe(device: torch.device, dtype: torch.dtype, tiling: Tiling) -> bool:
    """Gluon changes from one Triton to the next, so the kernel is first compared with torch."""
    generator = torch.Generator(device).manual_seed(0)
    noise = functools.partial(torch.randn, generator=generator, device=device, dtype=dtype)
    # There are more tiles than SMs, and no size is a multiple of a tile's.
    shapes = [(450, 456, 11000, False, False), (40, 136, 3000, True, True)]
    xs, weights = [noise(x[:2]) for x in shapes], [noise(x[2], x[1]).T / 16 for x in shapes]
    biases, layers = [None, noise(3000)], tuple(layer_of(*x) for x in shapes)
    try:
        outs = _host().linears(xs, weights, biases, layers, tiling)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # A new Triton can fail in any way.
        reason = f"doesn't run ({one_line(error)[-200:]})"
    else:
        expected = map(_one_layer, xs, weights, biases, (False, True))
        close = 4 * torch.finfo(dtype).eps
        if all(x.allclose(y, close, close) for x, y in zip(outs, expected, strict=True)):
            return True
        reason = "gives wrong results"
    logging.getLogger("ringlet").warning(
        f"Linear layers run one by one, and slower, because Ringlet's kernel for them {reason} on "
        "this version of Triton. torch 2.11 brings one on which it works."
    )
    return False
