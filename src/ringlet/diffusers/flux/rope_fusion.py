"""Finding FLUX's way from projections to attention in a graph, and making it one kernel.

    bias  ->  RMS norm of each head  ->  join the streams  ->  RoPE  ->  pack for Ulysses

Inductor takes up to a dozen kernels for this, and writes RoPE's swapped pairs to memory.
Only RoPE has to be there. Whatever isn't recognised stays as it is.
"""

import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch._inductor.pattern_matcher import MULTIPLE, CallFunction, Ignored, KeywordArg
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from ...compiler import fx_nodes
from ...compiler.fx_nodes import (
    arguments_of,
    aten,
    before_reshapes,
    convert,
    match,
    shape_of,
    value_of,
)
from . import rope_op  # noqa: F401  That registers the op.


def _rope_pattern() -> CallFunction:
    def times(x: Any, name: str) -> CallFunction:
        angles = CallFunction(aten.unsqueeze.default, KeywordArg(name), 0)
        wide = CallFunction(convert, x, torch.float32)
        return CallFunction(aten.mul.Tensor, wide, CallFunction(aten.unsqueeze.default, angles, 2))

    pairs = CallFunction(aten.reshape.default, KeywordArg("x"), [*(Ignored() for _ in range(4)), 2])
    halves = CallFunction(aten.unbind.int, pairs, -1, _users=2)
    even, odd = (CallFunction(operator.getitem, halves, n) for n in range(2))
    swapped = [CallFunction(aten.neg.default, odd), even]
    swapped = [CallFunction(aten.unsqueeze.default, x, 4) for x in swapped]
    joined = CallFunction(aten.cat.default, swapped, -1)
    turned = CallFunction(aten.reshape.default, joined, [KeywordArg(name) for name in "bthd"])
    total = CallFunction(aten.add.Tensor, times(KeywordArg("x"), "cos"), times(turned, "sin"))
    return CallFunction(convert, total, Ignored())


def _norm_pattern() -> CallFunction:
    wide = CallFunction(convert, KeywordArg("x"), torch.float32, _users=2)
    mean = CallFunction(aten.mean.dim, CallFunction(aten.pow.Tensor_Scalar, wide, 2), [3], True)
    scale = CallFunction(aten.rsqrt.default, CallFunction(aten.add.Scalar, mean, KeywordArg("eps")))
    unit = CallFunction(aten.mul.Tensor, wide, scale)
    weighted = CallFunction(aten.mul.Tensor, unit, KeywordArg("weight"))
    return CallFunction(convert, weighted, Ignored())


_ROPE, _NORM = _rope_pattern(), _norm_pattern()
_BIASED = CallFunction(aten.add.Tensor, KeywordArg("x"), KeywordArg("bias"))
_PART_OF_PACK = CallFunction(  # as `even_ulysses.pack` writes it
    aten.select.int,
    CallFunction(aten.permute.default, KeywordArg("x"), [2, 1, 0, 3, 4], _users=MULTIPLE),
    3,
    KeywordArg("group"),
)


class _Stream(NamedTuple):
    """A run of the tokens of q, k or v."""

    x: fx.Node
    bias: fx.Node | None
    weight: fx.Node | None
    eps: float


def fuse_pack(cat: fx.Node) -> None:
    """If q and k get the same RoPE, and v has their shape and their streams."""
    found = [match(_PART_OF_PACK, part) for part in arguments_of(cat)[0]]
    if not all(found):
        return
    sources = [before_reshapes(part["x"]) for part in found]
    q, k = map(_match_rope, sources[:2])
    if not (q and k) or (q["cos"], q["sin"]) != (k["cos"], k["sin"]):
        return
    like, (batch, tokens, ranks, groups, _) = value_of(sources[0]), shape_of(found[0]["x"])
    if (
        any(shape_of(part["x"]) != shape_of(found[0]["x"]) for part in found)
        # A reshape after RoPE may have changed what counts as a token or a head.
        or shape_of(sources[1]) != like.shape
        or like.shape[:2] != (batch, tokens)
        or like.shape[2] % (ranks * groups)
    ):
        return
    runs = [_runs(x, like) for x in (q["x"], k["x"], sources[2])]
    if all(_counts(own) == _counts(runs[0]) for own in runs):
        _replace(cat, runs, q, like, [ranks, groups, found[0]["group"]])


def fuse_rope(node: fx.Node) -> None:
    if found := _match_rope(node):
        _replace(node, [_runs(found["x"], value_of(node))], found, value_of(node), None)


def _match_rope(node: fx.Node) -> dict[str, Any]:
    if not (found := match(_ROPE, node)):
        return {}
    out, x, cos, sin = map(value_of, (node, found["x"], found["cos"], found["sin"]))
    shape = tuple(fx.map_arg([found[name] for name in "bthd"], value_of))
    fits = (
        # A symbolic size can be compared, unless it follows from a tensor's values.
        not has_free_unbacked_symbols([out, x, cos, sin])
        and x.shape == out.shape == shape
        and cos.shape == sin.shape == shape[1::2]
        and x.dtype == out.dtype
        and shape[3] % 2 == 0
        and x.numel() > 0
    )
    return found if fits and fx_nodes.suits_gpu_kernels(x) else {}


def _runs(node: fx.Node, like: Tensor) -> list[fx.Node]:
    """The runs of tokens that were joined to make it."""
    if node.target is aten.cat.default and node.args[1:] == (1,):
        parts = arguments_of(node)[0]
        if shape_of(node) == like.shape and {value_of(x).dtype for x in parts} == {like.dtype}:
            return parts
    return [node]


def _counts(runs: list[fx.Node]) -> list[int]:
    return [value_of(x).numel() for x in runs]


def _stream(node: fx.Node, like: Tensor) -> _Stream:
    weight, eps = None, 0.0
    if norm := match(_NORM, node):
        x, size = value_of(norm["x"]), like.shape[3:]
        by_head = x.shape == value_of(node).shape and x.shape[3:] == size and x.dtype == like.dtype
        if by_head and shape_of(norm["weight"]) == size and isinstance(norm["eps"], float):
            node, weight, eps = norm["x"], norm["weight"], norm["eps"]
    if biased := match(_BIASED, total := before_reshapes(node)):
        by_feature = (
            shape_of(biased["bias"]) == shape_of(total)[-1:] == (like.shape[2] * like.shape[3],)
        )
        if by_feature and shape_of(biased["x"]) == shape_of(total):
            return _Stream(biased["x"], biased["bias"], weight, eps)
    return _Stream(node, None, weight, eps)


def _replace(
    node: fx.Node,
    operands: list[list[fx.Node]],
    angles: dict[str, Any],
    like: Tensor,
    pack: list[int] | None,
) -> None:
    streams = [_stream(x, like) for runs in operands for x in runs]
    sizes = [angles[name] for name in "bthd"], pack, like.dtype
    node.target = torch.ops.ringlet.rope.default
    node.args = *map(list, zip(*streams, strict=True)), angles["cos"], angles["sin"], *sizes
