"""Everything that differs between the Triton versions we support."""

from typing import Any, NamedTuple

import torch
import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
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

sync_partition = gl.barrier if _VERSION >= (3, 7) else gl.thread_barrier


class BareDescriptor(NamedTuple):
    """What a compiled kernel reads from a `TensorDescriptor`, without its slow constructor."""

    base: torch.Tensor
    shape: Any
    strides: Any
    padding: str = "zero"
    round_f32_to_tf32: bool = False
