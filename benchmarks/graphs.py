"""Timing a call as a compiled model would run it."""

from collections.abc import Callable

import torch


def replayed(call: Callable[[], object], device: torch.device) -> Callable[[], object]:
    """On a GPU it runs from a CUDA graph."""
    if device.type != "cuda":
        return call
    graph = torch.cuda.CUDAGraph()
    call()
    with torch.cuda.graph(graph):
        call()
    return graph.replay
