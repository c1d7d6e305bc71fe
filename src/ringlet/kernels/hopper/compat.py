"""Everything that differs between the Triton versions we support."""

import copy
import inspect
from typing import Any, NamedTuple

import torch
import triton
from triton.backends.nvidia import driver
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import tma

_VERSION = tuple(int(part) for part in triton.__version__.split(".")[:2])

# On any other version the kernel has to pass the probe on the user's GPU before it is used.
TESTED_ON_GPU = _VERSION == (3, 6)

if _VERSION >= (3, 8):
    aggregate = gluon.aggregate
    tma_load = tma.async_load
else:
    aggregate = triton.language.core._aggregate
    tma_load = tma.async_copy_global_to_shared

copy_async = async_copy.async_load if _VERSION >= (3, 9) else async_copy.async_copy_global_to_shared
sync_partition = gl.barrier if _VERSION >= (3, 7) else gl.thread_barrier


class _BareDescriptor(NamedTuple):
    """What Triton's launcher reads from a `TensorDescriptor`, without its slow constructor."""

    base: torch.Tensor
    shape: Any
    strides: Any
    padding: str = "zero"
    round_f32_to_tf32: bool = False


def encode_tensor_map(x: torch.Tensor, shape: Any, strides: Any, metadata: Any) -> list[Any]:
    """The kernel arguments that one descriptor expands to: a CUtensorMap, sizes and strides."""
    descriptor = _BareDescriptor(x, shape, strides)
    if _VERSION >= (3, 8):
        return driver.make_tensordesc_arg(descriptor, metadata, None)
    return driver.make_tensordesc_arg(descriptor, metadata)


def taking_tensor_maps(launcher: Any) -> Any:
    """A kernel's launcher, without the wrapper that encodes its descriptors on every launch."""
    launcher = copy.copy(launcher)
    launcher.launch = inspect.getclosurevars(launcher.launch).nonlocals["launcher"]
    return launcher
