"""Everything that differs between the Triton versions we support."""

import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import tma

_VERSION = tuple(int(part) for part in triton.__version__.split(".")[:2])

# On any other version the kernel has to pass a check on the user's GPU before it is used.
TESTED_ON_GPU = _VERSION == (3, 6)

if _VERSION >= (3, 8):
    aggregate = gluon.aggregate
    tma_load = tma.async_load
else:
    aggregate = triton.language.core._aggregate
    tma_load = tma.async_copy_global_to_shared

copy_async = async_copy.async_load if _VERSION >= (3, 9) else async_copy.async_copy_global_to_shared
sync_partition = gl.barrier if _VERSION >= (3, 7) else gl.thread_barrier


class BareDescriptor(NamedTuple):
    """What a compiled kernel reads from a `TensorDescriptor`, without its slow constructor."""

    base: torch.Tensor
    shape: Any
    strides: Any
    padding: str = "zero"
    round_f32_to_tf32: bool = False


# The first `kernel.run` loads the kernel. Meanwhile another thread's would return too early.
_loading = threading.Lock()


def starter(kernel: Any, device: int, programs: int) -> Callable[..., None]:
    """Like `kernel[programs, 1, 1]`, without the host time of Triton's lookups and launch hooks."""
    with _loading:
        run = kernel.run
    stream_of = triton.runtime.driver.active.get_current_stream
    fixed = (kernel.function, kernel.packed_metadata, None, None, None)
    return lambda *arguments: run(programs, 1, 1, stream_of(device), *fixed, *arguments)
