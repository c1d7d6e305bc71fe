"""The conversions as Triton kernels. Each reads its tensor once."""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents

from . import formats

_TAIL, _SMALLEST, _SIGNS = map(tl.constexpr, (formats.TAIL, formats.SMALLEST, formats.SIGNS))
_ROUNDER = tl.constexpr(1.5 * 2**23)  # Added to a small number, it leaves that in the lowest bits.
_TILE = 8192  # elements
_MOST_ROWS, _PROGRAMS = 512, 200


@triton.jit
def _rotation(WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """`conversions._rotation`, times the root of `BLOCK`."""
    rows, columns = tl.arange(0, WIDTH)[:, None], tl.arange(0, WIDTH)[None, :]
    shared = rows & columns & (BLOCK - 1)
    parity = 0x6996 >> ((shared ^ (shared >> 4)) & 15)
    signs = tl.where((parity ^ (_SIGNS >> (rows % 31))) & 1 == 0, 1.0, -1.0)
    return tl.where((rows ^ columns) < BLOCK, signs, 0.0)


@triton.jit
def _largest_in_group(x: tl.tensor) -> tl.tensor:
    """For a column with a value for each of a run of keys. See Note [Groups of keys]."""
    by_lane = x.reshape(x.shape[0] // 8, 4, 2)
    largest = tl.max(tl.max(by_lane, 2, keep_dims=True), 0, keep_dims=True)
    return largest.broadcast_to(by_lane.shape).reshape(x.shape)


@triton.jit(do_not_specialize=["tokens", "heads", "group", "tiles"])
def quantize_rows(
    x: tl.tensor,
    strides: tl.tuple,
    centre: tl.tensor,
    shown: tl.tensor,
    quantized: tl.tensor,
    tokens: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    tiles: tl.tensor,
    ROLE: tl.constexpr,
    GROUPED: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    PADDED: tl.constexpr = (SIZE + 15) // 16 * 16
    BLOCK: tl.constexpr = SIZE & -SIZE if ROLE == "q" or ROLE == "k" else 1
    program, parts = tl.program_id(0).to(tl.int64), tl.cdiv(tokens, ROWS * tiles)
    head, top, batch = program % heads, program // heads % parts, program // heads // parts
    columns, words = tl.arange(0, WIDTH)[None, :], tl.arange(0, 4)[None, :]
    x += batch * strides[0] + head * strides[2]
    if ROLE == "q" or ROLE == "k":
        rotation = _rotation(WIDTH, BLOCK).to(x.dtype.element_ty)
    middle = tl.zeros([1, WIDTH], tl.float32)
    if centre is not None:  # It is rotated too, so that x goes straight to the tensor cores.
        centre += (batch * heads + head) // group * SIZE
        copies = tl.load(centre + columns, columns < SIZE, 0.0).broadcast_to(16, WIDTH)
        middle = tl.max(tl.dot(copies, rotation), 0, keep_dims=True)
    for tile in range(tiles):
        rows = ((top * tiles + tile) * ROWS + tl.arange(0, ROWS))[:, None]
        real = rows < tokens
        if shown is not None:
            real &= tl.load(shown + batch * tokens + rows, real, 0) != 0
        row_at = x + rows * strides[1]
        values = tl.load(row_at + columns.to(tl.int64) * strides[3], real & (columns < SIZE), 0)
        if ROLE == "q" or ROLE == "k":
            values = tl.dot(values, rotation)
        values, offsets = values.to(tl.float32), 0.0
        if ROLE == "q":
            offsets = tl.sum(values * middle, 1, keep_dims=True) / BLOCK
        elif ROLE == "k":
            values = tl.where(real, values - middle, 0.0)
        elif ROLE == "int8":
            values *= tl.load((row_at + SIZE).to(tl.pointer_type(tl.float32)), real, 0.0)

        # A maximum skips NaN, so a row that isn't finite is known by its norm.
        norms = tl.sqrt(tl.sum(values * values, 1, keep_dims=True) / BLOCK)
        largest = tl.maximum(tl.max(tl.abs(values), 1, keep_dims=True), _SMALLEST)
        largest = tl.where(norms == norms, largest, float("inf"))
        norms = tl.where(norms == norms, norms, float("inf"))
        if GROUPED:
            largest, norms = _largest_in_group(largest), _largest_in_group(norms)
        rounded = (values * (127 / largest) + _ROUNDER).to(tl.int32, bitcast=True).to(tl.int8)
        at = quantized + ((batch * tokens + rows) * heads + head) * (PADDED + _TAIL)
        tl.store(at + columns, rounded, (rows < tokens) & (columns < PADDED))
        factors = tl.where(largest < float("inf"), largest * (BLOCK**-0.5 / 127), float("nan"))
        tail = tl.where(words == 1, norms, tl.where(words == 2, offsets, 0.0))
        tail = tl.where(words == 0, factors, tail)
        tl.store((at + PADDED).to(tl.pointer_type(tl.float32)) + words, tail, rows < tokens)


def quantize(
    x: Tensor,
    role: str,
    centre: Tensor | None,
    shown: Tensor | None,
    grouped: bool,
    quantized: Tensor,
) -> Tensor:
    """Fill `quantized`. The role "int8" is for the values of int8 rows, which are regrouped."""
    batch, tokens, heads, size = x.shape
    width, group = _width(size), 1 if centre is None else heads // centre.shape[1]
    rows = formats.KEY_RUN if grouped else min(_TILE // width, 128)
    # A program makes its rotation once, so it takes several tiles if that leaves enough programs.
    spare = batch * heads * tokens // (rows * _PROGRAMS) if role in ("q", "k") else 1
    tiles, large = max(min(spare, _MOST_ROWS // rows), 1), rows * width > _TILE
    shown = None if shown is None else shown.expand(batch, tokens).contiguous()
    with torch.cuda.device(x.get_device()):
        quantize_rows[batch * heads * -(-tokens // (rows * tiles)),](
            *(x, x.stride(), centre, shown, quantized, tokens, heads, group, tiles),
            *(role, grouped, size, width, rows),
            num_warps=8 if large else 4,
            num_stages=2 if large or width == 256 else 3,
            maxnreg=128 if large else None,  # so that two programs fit an SM
        )
    return quantized


@triton.jit(do_not_specialize=["rows", "tokens", "heads"])
def descale_rows(
    x: tl.tensor,
    strides: tl.tuple,
    factors: tl.tensor,
    factor_strides: tl.tuple,
    out: tl.tensor,
    rows: tl.tensor,
    tokens: tl.tensor,
    heads: tl.tensor,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    STARTS_NEXT: tl.constexpr,  # the next kernel early, if that allows dependent launch
) -> None:
    if STARTS_NEXT:
        gdc_launch_dependents()
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    batch, token = (row // heads // tokens).to(tl.int64), (row // heads % tokens).to(tl.int64)
    head, columns = (row % heads).to(tl.int64), tl.arange(0, WIDTH)[None, :].to(tl.int64)
    wanted = (row < rows) & (columns < SIZE)
    x += batch * strides[0] + token * strides[1] + head * strides[2] + columns * strides[3]
    factors += batch * factor_strides[0] + token * factor_strides[1] + head * factor_strides[2]
    values = tl.load(x, wanted).to(tl.float32) * tl.load(factors, row < rows)
    tl.store(out + row.to(tl.int64) * SIZE + columns, values, wanted)


def descale(x: Tensor, factors: Tensor, dtype: torch.dtype) -> Tensor:
    out, (_, tokens, heads, size) = x.new_empty(x.shape, dtype=dtype), x.shape
    rows, at_once = x.numel() // size, max(_TILE // 2 // _width(size), 1)
    with torch.cuda.device(x.get_device()):
        descale_rows[-(-rows // at_once),](
            *(x, x.stride(), factors, factors.stride(), out),
            *(rows, tokens, heads, size, _width(size), at_once, _is_hopper(x.device)),
        )
    return out


@functools.cache
def _is_hopper(device: torch.device) -> bool:
    return torch.cuda.get_device_capability(device) == (9, 0)


def _width(size: int) -> int:
    return max(1 << (size - 1).bit_length(), 16)
