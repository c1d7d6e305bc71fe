"""From an MLP's first GEMM to its second in one pass: GELU, a token's scale, and FP8."""

import triton
import triton.language as tl
from torch import Tensor

from ..kernels.common.gelu import gelu_divisor
from ..quantization import FP8_MAX

_CHUNK, _WARPS = tl.constexpr(2048), 8  # Each thread loads 16 bytes of a chunk.
_LARGEST = tl.constexpr(FP8_MAX)


@triton.jit
def _chunks(row: tl.tensor, WIDTH: tl.constexpr, GELU: tl.constexpr) -> tuple:
    chunks = ()  # type: tuple
    for left in tl.static_range(0, WIDTH, _CHUNK):
        columns = left + tl.arange(0, _CHUNK)
        x = tl.load(row + columns, columns < WIDTH, 0.0).to(tl.float32)
        if GELU:
            x = (x / gelu_divisor(x)).to(row.dtype.element_ty).to(tl.float32)
        chunks = chunks + (x,)  # noqa: RUF005  Triton can't unpack into a tuple.
    return chunks


@triton.jit
def _largest(chunks: tl.tuple, so_far: tl.tensor) -> tl.tensor:
    """A maximum skips NaN, which still reaches the GEMM through its own value."""
    for n in tl.static_range(len(chunks)):
        so_far = tl.maximum(so_far, tl.abs(chunks[n]))
    return so_far


@triton.jit
def _store(row: tl.tensor, chunks: tl.tuple, factor: tl.tensor, WIDTH: tl.constexpr) -> None:
    for n in tl.static_range(len(chunks)):
        columns = n * _CHUNK + tl.arange(0, _CHUNK)
        tl.store(row + columns, chunks[n] * factor, columns < WIDTH)  # The cast saturates.


@triton.jit
def gelu_and_quantize(
    front: tl.tensor | None,  # joined on before the GELU's result
    x: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    least: tl.float32,
    FRONT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """A program holds one token in registers, and rounds wherever torchao's eager code does."""
    token = tl.program_id(0).to(tl.int64)
    largest = tl.full([_CHUNK], least, tl.float32)
    if front is not None:
        first = _chunks(front + token * FRONT, FRONT, False)
        largest = _largest(first, largest)
    second = _chunks(x + token * WIDTH, WIDTH, True)
    scale = (tl.max(_largest(second, largest)) / _LARGEST).to(x.dtype.element_ty).to(tl.float32)
    tl.store(scales + token, scale)
    values += token * (FRONT + WIDTH)
    if front is not None:
        _store(values, first, 1 / scale, FRONT)
    _store(values + FRONT, second, 1 / scale, WIDTH)


def launch(front: Tensor | None, x: Tensor, least: float, values: Tensor, scales: Tensor) -> None:
    """All are contiguous, with a row for each token."""
    widths = values.shape[1] - x.shape[1], x.shape[1]
    gelu_and_quantize[len(x),](front, x, values, scales, least, *widths, num_warps=_WARPS)
