"""Reading and extending the graphs that Inductor hands to a pass."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, fx
from torch._inductor.pattern_matcher import CallFunction, is_match

aten, convert = torch.ops.aten, torch.ops.prims.convert_element_type.default


def arguments_of(node: fx.Node) -> Any:
    return node.args


def value_of(node: fx.Node) -> Tensor:
    """A stand-in with its shape, dtype and device."""
    return node.meta["val"]


def shape_of(argument: Any) -> tuple[int, ...]:
    return value_of(argument).shape if isinstance(argument, fx.Node) else ()


def suits_gpu_kernels(x: Tensor) -> bool:
    return x.is_cuda and x.dtype in (torch.bfloat16, torch.float16)


def match(pattern: CallFunction, node: fx.Node) -> dict[str, Any]:
    """The pattern's named arguments, or none."""
    found = pattern.match(node)
    # The matcher overlooks keywords, such as the `alpha` of a sum.
    return found.kwargs if is_match(found) and not any(x.kwargs for x in found.nodes) else {}


def before_reshapes(node: fx.Node) -> fx.Node:
    while node.target is aten.reshape.default:
        node = arguments_of(node)[0]
    return node


def readers(node: fx.Node) -> Iterator[fx.Node]:
    """The nodes that use its values, through any views and copies."""
    for user in node.users:
        if getattr(user.target, "is_view", False) or user.target is aten.clone.default:
            yield from readers(user)
        else:
            yield user


def call(op: Callable[..., Any], first: fx.Node | list[fx.Node], *others: Any) -> fx.Node:
    """A new node, at the graph's point of insertion."""
    graph = (first if isinstance(first, fx.Node) else first[0]).graph
    node = graph.call_function(op, (first, *others))
    node.meta["val"] = op(*fx.map_arg(node.args, value_of))
    return node
