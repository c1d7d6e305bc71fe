"""How the loading warp hands tiles to the warpgroups, and how those share the tensor cores."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from .compat import aggregate, tma_load


@gluon.jit
def barriers(count: gl.constexpr, arrivals: gl.constexpr) -> gl.shared_memory_descriptor:
    allocated = gl.allocate_shared_memory(gl.int64, [count, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(count):
        mbarrier.init(allocated.index(index), count=arrivals)
    return allocated


@aggregate
class Channel:
    """A ring of shared-memory slots that carries tiles of one tensor.

    Both ends number the tiles from 0. A tile's number gives its slot and its barrier phase.
    """

    source: tma.tensor_descriptor
    slots: gl.shared_memory_descriptor
    filled: gl.shared_memory_descriptor
    freed: gl.shared_memory_descriptor

    @gluon.constexpr_function
    def __init__(
        self,
        source: tma.tensor_descriptor,
        slots: gl.shared_memory_descriptor,
        filled: gl.shared_memory_descriptor,
        freed: gl.shared_memory_descriptor,
    ) -> None:
        self.source = source
        self.slots = slots
        self.filled = filled
        self.freed = freed

    @gluon.jit
    def _slot(self, number: gl.tensor) -> gl.tensor:
        # Unsigned division by a constant takes fewer instructions.
        return (number.to(gl.uint32) % self.slots.shape[0]).to(gl.int32)

    @gluon.jit
    def _phase(self, number: gl.tensor) -> gl.tensor:
        return (number.to(gl.uint32) // self.slots.shape[0] & 1).to(gl.int32)

    @gluon.jit
    def send(self, number: gl.tensor, batch: gl.tensor, head: gl.tensor, row: gl.tensor) -> None:
        """Start loading a tile. Rows past the end of the tensor arrive as zeros."""
        slot = self._slot(number)
        mbarrier.wait(self.freed.index(slot), self._phase(number) ^ 1)
        filled = self.filled.index(slot)
        mbarrier.expect(filled, self.source.block_type.nbytes)
        tma_load(self.source, [batch, head, row, 0], filled, self.slots.index(slot))

    @gluon.jit
    def wait(self, number: gl.tensor) -> None:
        mbarrier.wait(self.filled.index(self._slot(number)), self._phase(number))

    @gluon.jit
    def tile(self, number: gl.tensor) -> gl.shared_memory_descriptor:
        slot = self.slots.index(self._slot(number))
        return slot.reshape([slot.shape[2], slot.shape[3]])

    @gluon.jit
    def release(self, number: gl.tensor) -> None:
        mbarrier.arrive(self.freed.index(self._slot(number)))


@gluon.jit
def open_channel(
    source: tma.tensor_descriptor, slots: gl.constexpr, readers: gl.constexpr
) -> Channel:
    memory = gl.allocate_shared_memory(
        source.dtype, [slots] + source.block_type.shape, source.layout
    )
    return Channel(source, memory, barriers(slots, 1), barriers(slots, readers))


# Note [Taking turns]
# The warpgroups issue their matrix products in a fixed rotation, so that one computes its softmax
# while another keeps the tensor cores busy. Each turn is a named barrier between two warpgroups.


@gluon.constexpr_function
def _turn_instruction(action: str, group: int) -> str:
    first_free_barrier = 8  # Triton numbers its own from 0: two, and one for each partition.
    return f"bar.{action} {first_free_barrier + group}, 256;"


@gluon.jit
def wait_for_turn(group: gl.constexpr) -> None:
    gl.inline_asm_elementwise(_turn_instruction("sync", group), "=r", [], gl.int32, False, 1)


@gluon.jit
def give_turn(group: gl.constexpr) -> None:
    gl.inline_asm_elementwise(_turn_instruction("arrive", group), "=r", [], gl.int32, False, 1)
