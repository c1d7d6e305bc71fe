"""Checks on a call's tensors. The prepared call runs them once, and not on every call."""

from typing import Any, NamedTuple

import torch

from ..common.errors import UnsupportedError
from ..execution.inputs import Inputs, Options
from ..quantization import FP8

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_DESCALES = ("q_descale", "k_descale", "v_descale")
_OFFSETS = (torch.int32, torch.int64), "int32 or int64"
_DTYPES: dict[str, tuple[Any, str]] = {
    "mask": ((torch.bool, *_FLOATS), "torch.bool (True where visible) or a float to add"),
    "key_mask": ((torch.bool,), "torch.bool, True where visible"),
    "keep": ((torch.bool,), "torch.bool, True for a block that is computed"),
    "cu_seqlens_q": _OFFSETS,
    "cu_seqlens_k": _OFFSETS,
    "seed": ((torch.int64,), "torch.int64"),
    **dict.fromkeys(("sinks", *_DESCALES), (_FLOATS, "a float")),
}

Shapes = tuple[Any, ...]  # that of each of the `Inputs`, or None


class Kind(NamedTuple):
    """All of a tensor that belongs to a call's signature. Its shape doesn't."""

    cls: type
    dtype: torch.dtype
    device: torch.device


def check_kinds(given: dict[str, Kind], options: Options) -> None:
    _, dtype, device = given["q"]
    for name, other in given.items():
        if other.device != device:
            raise ValueError(f"{name} is on {other.device} but q is on {device}. Move it there.")
        if name in ("k", "v") and other.dtype != dtype:
            raise TypeError(f"{name} is {other.dtype} but q is {dtype}. Cast them to one dtype.")
        if name in _DTYPES and other.dtype not in _DTYPES[name][0]:
            raise TypeError(f"{name} is {other.dtype}. It must be {_DTYPES[name][1]}.")
        if name in _DESCALES and dtype != FP8:
            raise TypeError(
                f"{name} is given, but q is {dtype}. Descales are for {FP8} input. Leave them "
                "out, and pass quantize=True for 8-bit attention on these tensors."
            )
    if dtype not in (*_FLOATS, FP8):
        raise TypeError(
            f"q is {dtype}. Cast q, k and v to (b)float16, float32, float64 or float8_e4m3fn."
        )
    if options.sparsity:
        _check_sparsity(given, options)
    if dtype == FP8 and options.quantize:
        raise ValueError(f"quantize is set, but q is {FP8} already. Leave quantize out.")
    if dtype == FP8 and options.requires_grad:
        raise UnsupportedError(
            f"q is {FP8} and an argument requires a gradient, but FP8 input has no backward. Call "
            "it under torch.no_grad(), or pass 16-bit tensors with quantize=True."
        )


def _check_sparsity(given: dict[str, Kind], options: Options) -> None:
    """A block's summary stands for all its keys alike, and so for no mask of single pairs."""
    subject = f"sparsity is {options.sparsity}"
    if "mask" in given or "keep" in given:
        raise UnsupportedError(
            f"{subject}, which can't be combined with mask. Leave one of them out, or hide keys "
            "with key_mask, causal, window or packing."
        )
    if given["q"].dtype == FP8:
        raise UnsupportedError(
            f"{subject}, which can't be combined with {FP8} input. Pass 16-bit tensors with "
            "quantize=True."
        )
    if options.dropout_p:
        raise UnsupportedError(
            f"{subject} and dropout_p is {options.dropout_p}, but a summary has no single weights "
            "to drop. Leave one of them out."
        )
    if options.requires_grad:
        raise UnsupportedError(
            f"{subject} and an argument requires a gradient, but the router has no backward. Call "
            "it under torch.no_grad(), or train with mask=ringlet.BlockSparseMask(keep)."
        )


def check_qkv_shapes(q: torch.Size, k: torch.Size, v: torch.Size) -> None:
    for what, first, ours, second, theirs in (
        ("batch size", "q", q[0], "k", k[0]),
        ("batch size", "k", k[0], "v", v[0]),
        ("length", "k", k[1], "v", v[1]),
        ("head count", "k", k[2], "v", v[2]),
        ("head size", "q", q[3], "k", k[3]),
    ):
        if ours != theirs:
            raise ValueError(
                f"{first} has {what} {ours} but {second} has {what} {theirs}. "
                "They must be equal: check the tensors and `layout`."
            )
    if q[2] != k[2] and (k[2] == 0 or q[2] % k[2]):
        raise ValueError(
            f"q has {q[2]} heads, which isn't a multiple of the {k[2]} heads of k and v. "
            "Check the tensors and `layout`."
        )
    if not (q[3] and v[3]):
        raise ValueError(f"q and v have head sizes {q[3]} and {v[3]}. Both must be at least 1.")


def check_other_shapes(
    shapes: Shapes, scores: tuple[int, int, int, int], block_size: tuple[int, ...]
) -> None:
    """`scores` is the unsharded [batch, heads, queries, keys]."""
    given = {name: x for name, x in zip(Inputs._fields, shapes, strict=True) if x is not None}
    for name, shape in list(given.items())[3:]:
        if name == "keep":
            wanted = _why_not_blocks(shape, scores, block_size)
        else:
            wanted = _why_not_shape(name, shape, given, scores)
        if wanted:
            raise ValueError(f"{name} has shape {list(shape)}. It must be {wanted}.")


def _broadcasts(shape: torch.Size, to: tuple[int, ...]) -> bool:
    return len(shape) == len(to) and all(n in (1, m) for n, m in zip(shape, to, strict=True))


def _why_not_blocks(
    shape: torch.Size, scores: tuple[int, int, int, int], block_size: tuple[int, ...]
) -> str | None:
    batch, heads, queries, keys = scores
    blocks = batch, heads, -(-queries // block_size[0]), -(-keys // block_size[1])
    if _broadcasts(shape, blocks):
        return None
    return (
        f"broadcastable to {[*blocks]}, which is [batch, heads] and the blocks of {block_size[0]} "
        f"x {block_size[1]} in the unsharded {queries} queries and {keys} keys"
    )


def _why_not_shape(
    name: str, shape: torch.Size, given: dict[str, torch.Size], scores: tuple[int, int, int, int]
) -> str | None:
    batch, heads, _, keys = scores
    if name == "key_mask" and shape not in ((batch, keys), (1, keys)):
        return f"[batch, keys] = {[batch, keys]}, over all keys even when they are sharded"
    if name == "mask" and not _broadcasts(shape, scores):
        return f"broadcastable to the unsharded [batch, heads, queries, keys] = {[*scores]}"
    if name == "sinks" and shape != (heads,):
        return f"[heads] = [{heads}]"
    if name == "seed" and shape.numel() != 1:
        return "one element"
    if name.startswith("cu_seqlens") and not (
        len(shape) == 1 and shape[0] > 0 and shape == given["cu_seqlens_q"]
    ):
        return "[sequences + 1], with as many sequences for keys as for queries"
    if name in _DESCALES and shape.numel() != 1:
        offsets = given.get("cu_seqlens_q")
        full = batch if offsets is None else offsets.numel() - 1, given["k"][2]
        if shape != full:
            rows = "batch" if offsets is None else "sequences"
            return f"one element, or [{rows}, K/V heads] = {[*full]}"
    return None
