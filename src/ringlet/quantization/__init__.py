"""Quantizing to 8 bits and back. Tensors are [batch, tokens, heads, size]."""

from .conversions import dequantize, descale, offsets, quantize, regroup
from .formats import FP8, FP8_MAX, KEY_RUN, TAIL

__all__ = [
    "FP8",
    "FP8_MAX",
    "KEY_RUN",
    "TAIL",
    "dequantize",
    "descale",
    "offsets",
    "quantize",
    "regroup",
]
