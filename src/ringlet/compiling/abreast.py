"""Running a block's independent matrix products side by side, such as those for q, k and v.

On a rank's few tokens, one product leaves multiprocessors idle, and those of a text stream only
wait for their weights.
"""

import collections
import functools
import operator
from typing import Any

import torch
from torch import Tensor, fx
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files
from torch._inductor.pattern_matcher import stable_topological_sort

_PRODUCTS = (torch.ops.aten.addmm.default, torch.ops.aten.mm.default)
_STREAMS = 4


class GroupProducts(CustomGraphPass):
    """It doesn't look at sizes, so ranks with uneven shards keep one order of collectives."""

    def __call__(self, graph: fx.Graph) -> None:
        depths: dict[fx.Node, int] = {}  # the most products on a path to each node
        by_depth = collections.defaultdict(list)
        for node in graph.nodes:
            depths[node] = max((depths[x] for x in node.all_input_nodes), default=0)
            if node.target in _PRODUCTS and not node.kwargs:
                depths[node] += 1
                by_depth[depths[node], node.meta["val"].device].append(node)
        for group in by_depth.values():  # None of a group can depend on another.
            if len(group) > 1:
                _replace(graph, group)
        stable_topological_sort(graph)

    def uuid(self) -> Any:
        return get_hash_for_files((__file__,))


def _replace(graph: fx.Graph, group: list[fx.Node]) -> None:
    operands = zip(*[(None, *node.args)[-3:] for node in group], strict=True)
    with graph.inserting_before(group[0]):
        joint = graph.call_function(torch.ops.ringlet.products.default, tuple(map(list, operands)))
        joint.meta["val"] = [node.meta["val"] for node in group]
        parts = [graph.call_function(operator.getitem, (joint, n)) for n in range(len(group))]
    for node, part in zip(group, parts, strict=True):
        node.replace_all_uses_with(part, propagate_meta=True)
        graph.erase_node(node)


@torch.library.custom_op("ringlet::products", mutates_args=())
def _products(
    biases: list[Tensor | None], lefts: list[Tensor], rights: list[Tensor]
) -> list[Tensor]:
    outputs, device = _outputs(biases, lefts, rights), torch.get_device_module(lefts[0].device)
    own = device.current_stream(lefts[0].device)
    streams = [own, *_side_streams(lefts[0].device)][: len(outputs)]
    for stream in streams[1:]:
        stream.wait_stream(own)
    for n, (bias, left, right, out) in enumerate(zip(biases, lefts, rights, outputs, strict=True)):
        with device.stream(streams[n % len(streams)]):
            if bias is None:
                torch.mm(left, right, out=out)
            else:
                torch.addmm(bias, left, right, out=out)
    for stream in streams[1:]:
        own.wait_stream(stream)
    return outputs


@_products.register_fake
def _outputs(
    biases: list[Tensor | None], lefts: list[Tensor], rights: list[Tensor]
) -> list[Tensor]:
    return [x.new_empty((x.shape[0], y.shape[1])) for x, y in zip(lefts, rights, strict=True)]


@functools.cache
def _side_streams(device: torch.device) -> list[Any]:
    """The compiled code has made `device` the current one."""
    return [torch.get_device_module(device).Stream() for _ in range(_STREAMS - 1)]
