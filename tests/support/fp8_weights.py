"""FP8 weights on a CPU, where torchao refuses them and older torch has no row-wise FP8 GEMM."""

import contextlib
import functools
import warnings
from unittest import mock

import torch

from ringlet.diffusers import fp8_weights


def _scaled_mm(a, b, scale_a, scale_b, bias=None, scale_result=None, out_dtype=None, *_, **__):
    """In float64, so that a row's result doesn't depend on how many there are."""
    out = (a.double() * scale_a) @ (b.double() * scale_b)
    return (out if bias is None else out + bias).to(out_dtype)


@functools.cache
def _register_gemm():
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        library.impl("_scaled_mm", _scaled_mm, "CPU")
    return library  # The kernel lasts as long as this does.


@contextlib.contextmanager
def fp8_anywhere():
    _register_gemm()
    with (
        mock.patch.object(fp8_weights, "_why_not_device", lambda _: None),
        mock.patch("torchao.quantization.quant_api._check_hardware_support"),
    ):
        yield


def quantized(model):
    is_on_gpu = model.device.type == "cuda"
    with contextlib.nullcontext() if is_on_gpu else fp8_anywhere():
        fp8_weights.quantize_weights(model)
    return model
