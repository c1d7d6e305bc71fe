"""Making a graph for any size look, to the other rewrites, like one for a fixed size."""

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from .fx_nodes import arguments_of


def read_size_early(size: fx.Node) -> None:
    """Take a size from the first tensor that has it, which is usually an input.

    A GEMM or a RoPE whose size is read would seem to have one more reader, and wouldn't be fused.
    """
    for node in size.graph.nodes:
        if node is arguments_of(size)[0]:
            return
        value = node.meta.get("val")
        for dim, n in enumerate(value.shape if isinstance(value, Tensor) else ()):
            if isinstance(n, torch.SymInt) and statically_known_true(n == size.meta["val"]):
                size.args = node, dim
                return
