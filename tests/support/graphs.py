"""A stand-in for CUDA graphs on a CPU. It replays kernels on fixed memory, and no Python."""

import contextlib
from unittest import mock

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ringlet.compiler import cuda_graphs


class Recording(TorchDispatchMode):
    def __init__(self, replays):
        super().__init__()
        self._calls, self._replays = [], replays

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if not function.is_view and "empty" not in function.__name__:
            self._calls.append((function, args, kwargs or {}, result))
        return result

    def pool(self):
        return None

    def replay(self):
        self._replays.append(self)
        for function, args, kwargs, result in self._calls:
            fresh = function(*args, **kwargs)
            for old, new in zip(tree_leaves(result), tree_leaves(fresh), strict=True):
                if isinstance(new, torch.ScriptObject):
                    dist.Work.unbox(new).wait()
                elif isinstance(new, torch.Tensor) and new.data_ptr() != old.data_ptr():
                    old.copy_(new)


@contextlib.contextmanager
def graphs_on_a_cpu():
    """A list that gains each graph that is replayed. Blocks aren't compiled."""
    replays = []
    with (
        mock.patch.object(cuda_graphs, "_capturing", lambda *_: Recording(replays)),
        mock.patch.object(cuda_graphs, "_why_not_this_device", lambda _: None),
        torch.compiler.set_stance("force_eager"),
    ):
        yield replays
