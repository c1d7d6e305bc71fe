"""Everything that differs between the Triton versions we support."""

import inspect
from collections.abc import Callable
from typing import Any

import triton
from triton.backends.nvidia import driver
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import tma

_VERSION = tuple(int(part) for part in triton.__version__.split(".")[:2])

# On any other version the kernel has to pass the probe on the user's GPU before it is used. That
# includes 3.8, which has run only beside torch 2.11, and not the torch that brings it.
TESTED_ON_GPU = _VERSION == (3, 6)

# Later versions take more registers, and would spill in the loops that have none to spare.
FITS_EARLY_DV = gl.constexpr(_VERSION < (3, 7))  # at width 64
FITS_LEAN_STEPS = FITS_THREE_GROUPS_ON_PANELS = _VERSION < (3, 9)
# The probe doesn't reach the variant with two programs on an SM. These versions have run its tests.
MAY_PAIR = _VERSION in ((3, 6), (3, 8))

if _VERSION >= (3, 8):
    aggregate = gluon.aggregate
    tma_load = tma.async_load
else:
    aggregate = triton.language.core._aggregate
    tma_load = tma.async_copy_global_to_shared

copy_async = async_copy.async_load if _VERSION >= (3, 9) else async_copy.async_copy_global_to_shared
sync_partition = gl.barrier if _VERSION >= (3, 7) else gl.thread_barrier


_HIDES_UNIFORMITY = gl.constexpr(_VERSION >= (3, 7))


@gluon.jit
def uniform(x: gl.tensor) -> gl.tensor:
    """A reduction's result. If ptxas can't see that lanes agree, a loop on it grows by a sixth."""
    if _HIDES_UNIFORMITY:
        largest: gl.constexpr = "redux.sync.max.s32 $0, $1, -1;"
        x = gl.inline_asm_elementwise(largest, "=r,r", [x], gl.int32, False, 1)
    return x


def tensor_map_encoder(metadata: Any) -> Callable[[int, Any, Any], Any]:
    """From an address, sizes and strides to the CUtensorMap of one of a kernel's descriptors."""
    utils = triton.runtime.driver.active.utils
    encode = utils.fill_tma_descriptor_tiled if _VERSION >= (3, 7) else utils.fill_tma_descriptor
    swizzle, itemsize, block = metadata["swizzle"], metadata["elem_size"], metadata["block_size"]
    dtype = driver.TMA_DTYPE_DEVICE_TO_HOST[metadata["elem_type"]]
    return lambda address, sizes, strides: encode(
        address, swizzle, itemsize, dtype, block, sizes, strides, 0
    )


def direct_launch(kernel: Any, device: int) -> Callable[..., None]:
    """Triton's C launcher for a kernel, without the Python round it, which takes longer than it.

    It takes the grid's size and the arguments. A descriptor is a CUtensorMap, sizes and strides.
    """
    run, stream_of = kernel.run, triton.runtime.driver.active.get_current_stream
    if run.global_scratch_size or run.profile_scratch_size:
        raise RuntimeError(
            "Triton's instrumentation is on, which backend='hopper' can't run under. Switch it "
            "off, or use backend='triton'."
        )
    launch = run.launch
    if inspect.isfunction(launch):  # the wrapper that encodes descriptors
        launch = inspect.getclosurevars(launch).nonlocals["launcher"]
    function, pdl, metadata = kernel.function, run.launch_pdl, kernel.packed_metadata
    if _VERSION < (3, 7):
        fixed: tuple[Any, ...] = function, False, pdl, None, None, metadata, None, None, None
        return lambda programs, *values: launch(programs, 1, 1, stream_of(device), *fixed, *values)
    fixed = function, False, pdl, metadata, *[None] * 5, run.arg_annotations, run.kernel_signature
    return lambda programs, *values: launch(programs, 1, 1, stream_of(device), *fixed, values)
