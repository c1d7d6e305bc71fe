"""Grouping a block's independent linear layers, when each has too few rows to fill the GPU.

A rank of a parallel model has only a few hundred tokens. The layers that can run together are those
of q, k and v, an MLP beside attention, and the same layer of the text and the image.
"""

import operator
from typing import NamedTuple

import torch
from torch import fx

from ..kernels.hopper.linear_schedule import (
    MOST_LAYERS,
    STEP,
    Layer,
    layer_of,
    schedule_for,
    time_one_by_one,
)
from . import fx_nodes
from .fx_nodes import arguments_of, aten, call, readers, shape_of, value_of
from .gemm_epilogues import is_generated
from .linears_op import MOST_ROWS, sms_for_kernel

_GEMMS = aten.mm.default, aten.addmm.default, torch.ops.ringlet.linear_gelu.default
_LEAST_ROWS, _LEAST_FEATURES = 16, 1024  # Under these are modulations and LoRA's factors.
_SUMMING = 1.5  # microseconds, to write and read one more part of a result


class _Part(NamedTuple):
    """A GEMM's node, and the input features that this part of it sums."""

    gemm: fx.Node
    start: int
    stop: int


def group_linears(output: fx.Node) -> None:
    """For the whole graph of that node."""
    waiting = [node for node in output.graph.nodes if _is_candidate(node)]
    while waiting:
        first, needed = waiting[0], _ready_nodes(waiting)
        group = [x for x in waiting if x in needed and _kind(x) == _kind(first)][:MOST_LAYERS]
        waiting = [x for x in waiting if x not in group]
        if parts := _fastest_parts(group):
            for node in sorted({x for gemm in group for x in needed[gemm]}):
                first.prepend(node)
            _replace(parts)


def _kind(gemm: fx.Node) -> tuple[torch.dtype, torch.device]:
    return value_of(gemm).dtype, value_of(gemm).device


def _is_candidate(node: fx.Node) -> bool:
    if node.target not in _GEMMS or node.kwargs:
        return False
    *bias, x, weight = arguments_of(node)
    sizes = shape_of(weight)
    return (
        fx_nodes.suits_gpu_kernels(value_of(node))
        and all(isinstance(n, int) and n >= _LEAST_FEATURES for n in sizes)
        and _LEAST_ROWS <= _usual_rows(x) <= MOST_ROWS
        and value_of(weight).stride(0) == 1  # as in a forward
        and all(shape_of(each) == sizes[1:] for each in bias)
    )


def _usual_rows(x: fx.Node) -> int:
    """In a graph for any size, those of the call that it is compiled for, without a guard."""
    rows = shape_of(x)[0]
    return (rows.node.hint or 0) if isinstance(rows, torch.SymInt) else rows


def _ready_nodes(waiting: list[fx.Node]) -> dict[fx.Node, set[fx.Node]]:
    """The GEMMs that could run in the place of the first, and the nodes that must move up for each.

    Only plain arithmetic moves, so collectives keep their order. Nothing passes a write in place.
    """
    ready: dict[fx.Node, set[fx.Node]] = {}
    movable: dict[fx.Node, set[fx.Node]] = {}
    for node in waiting[0].graph.nodes:
        if node < waiting[0]:
            continue
        if isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable:
            break
        later = [x for x in node.all_input_nodes if x >= waiting[0]]
        if all(x in movable for x in later):
            needs = {x for each in later for x in movable[each]}
            if node in waiting:
                ready[node] = needs
            elif _is_arithmetic(node):
                movable[node] = needs | {node}
    return ready


def _is_arithmetic(node: fx.Node) -> bool:
    if isinstance(op := node.target, torch._ops.OpOverload):
        is_random = torch.Tag.nondeterministic_seeded in op.tags
        return op.namespace in ("aten", "prims") and not is_random
    return getattr(op, "__module__", None) == "_operator"  # on tuples and sizes


def _fastest_parts(group: list[fx.Node]) -> list[_Part]:
    """There are none if the GEMMs are as fast on their own.

    Narrow results have few tiles. Halving their sums doubles those, and a later kernel adds up.
    """
    if not (sms := sms_for_kernel(value_of(group[0]).device)):
        return []
    whole = [_Part(gemm, 0, shape_of(gemm.args[-1])[0]) for gemm in group]
    longest, halved = max(part.stop for part in whole), []
    for part in whole:
        if part.stop == longest and _can_be_summed_later(part.gemm):
            middle = part.stop // (2 * STEP) * STEP
            halved += [part._replace(stop=middle), part._replace(start=middle)]
        else:
            halved.append(part)

    def layers(parts: list[_Part]) -> tuple[Layer, ...]:
        return tuple(
            layer_of(_usual_rows(gemm), stop - start, shape_of(gemm)[1], *_epilogue(gemm))
            for gemm, start, stop in parts
        )

    choices = [(time_one_by_one(layers(whole), sms), whole[:0])]
    for parts in (whole, halved):
        if len(parts) <= MOST_LAYERS:
            time = schedule_for(layers(parts), sms).time
            choices.append((time + _SUMMING * (parts is halved), parts))
    return min(choices, key=operator.itemgetter(0))[1]


def _epilogue(gemm: fx.Node) -> tuple[bool, bool]:
    """Whether it has a bias, and a GELU."""
    return len(gemm.args) == 3, gemm.target is torch.ops.ringlet.linear_gelu.default


def _can_be_summed_later(gemm: fx.Node) -> bool:
    return (
        gemm.target is aten.mm.default
        and value_of(gemm).dtype == torch.bfloat16  # A part might overflow fp16.
        and all(map(is_generated, readers(gemm)))
    )


def _replace(parts: list[_Part]) -> None:
    graph, xs, weights, biases, gelus = parts[0].gemm.graph, [], [], [], []
    with graph.inserting_before(parts[0].gemm):
        for gemm, start, stop in parts:
            *bias, x, weight = arguments_of(gemm)
            if stop - start < shape_of(weight)[0]:
                x = call(aten.slice.Tensor, x, 1, start, stop)
                weight = call(aten.slice.Tensor, weight, 0, start, stop)
            xs.append(x)
            weights.append(weight)
            biases.append(bias[0] if bias else None)
            gelus.append(_epilogue(gemm)[1])
        op = call(torch.ops.ringlet.linears.default, xs, weights, biases, gelus)
        sums: dict[fx.Node, fx.Node] = {}
        for index, (gemm, _, _) in enumerate(parts):
            result = call(operator.getitem, op, index)
            sums[gemm] = call(aten.add.Tensor, sums[gemm], result) if gemm in sums else result
    for gemm, total in sums.items():
        gemm.replace_all_uses_with(total)
        graph.erase_node(gemm)
