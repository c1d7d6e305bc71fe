"""V in FP8, for decoding, whose time is that of reading the cache.

The tensor cores can't transpose 8-bit tiles, and FP8 weights would be coarse. So the one warpgroup
converts each tile to fp16, which takes one instruction for two values and is exact. The descale is
left to the epilogue. Two slots take turns: one is written while a GEMM still reads the other.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from .compat import sync_partition
from .pipeline import Pipeline, release_named

# Neighbouring lanes take neighbouring rows, which the swizzle puts in different banks.
_BY_ROW = gl.constexpr(gl.BlockedLayout([1, 16], [8, 4], [4, 1], [0, 1]))


@gluon.jit
def open_slots(V: gl.constexpr) -> gl.shared_memory_descriptor:
    gl.static_assert(V.groups == 1, "Several warpgroups would have to wait for each other.")
    shape: gl.constexpr = [2, V.columns, V.value_width]
    return gl.allocate_shared_memory(gl.float16, shape, gl.NVMMASharedLayout(128, 16))


@gluon.jit
def tile(slots: gl.shared_memory_descriptor, number: gl.tensor) -> gl.shared_memory_descriptor:
    return slots.index(number & 1)


@gluon.jit
def convert(
    loaded: Pipeline, slots: gl.shared_memory_descriptor, number: gl.tensor, V: gl.constexpr
) -> None:
    """This releases the FP8 tile."""
    tile(slots, number).store(loaded.tiles(number)[0].load(_BY_ROW).to(gl.float16))
    fence_async_shared()
    sync_partition()
    release_named(loaded, number, 1, V)
