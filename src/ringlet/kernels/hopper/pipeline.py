"""How the producer warp hands tiles to the consumers, and how those share the tensor cores."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from .compat import aggregate, sync_partition, tma_load
from .panels import stored_tiles


@gluon.jit
def barriers(count: gl.constexpr, arrivals: gl.constexpr) -> gl.shared_memory_descriptor:
    allocated = gl.allocate_shared_memory(gl.int64, [count, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(count):
        mbarrier.init(allocated.index(index), count=arrivals)
    return allocated


@aggregate
class Pipeline:
    """A ring of shared-memory slots between partitions.

    Both ends number the items from 0. An item's number gives its slot and its barrier phase.
    An item may take several neighbouring slots: see Note [Panels].
    """

    slots: gl.shared_memory_descriptor
    filled: gl.shared_memory_descriptor
    freed: gl.shared_memory_descriptor

    @gluon.constexpr_function
    def __init__(
        self,
        slots: gl.shared_memory_descriptor,
        filled: gl.shared_memory_descriptor,
        freed: gl.shared_memory_descriptor,
    ) -> None:
        self.slots = slots
        self.filled = filled
        self.freed = freed

    @gluon.jit
    def index(self, number: gl.tensor) -> gl.tensor:
        # Unsigned division by a constant takes fewer instructions.
        index = (number.to(gl.uint32) % self.filled.shape[0]).to(gl.int32)
        if self.filled.shape[0] == 3:  # Or the compiler would keep a register for every address.
            index = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [index], gl.int32, True, 1)
        return index

    @gluon.jit
    def _phase(self, number: gl.tensor) -> gl.tensor:
        return (number.to(gl.uint32) // self.filled.shape[0] & 1).to(gl.int32)

    @gluon.jit
    def slot(self, number: gl.tensor) -> gl.shared_memory_descriptor:
        return self.slots.index(self.index(number))

    @gluon.jit
    def _slots_at(self, index: gl.tensor) -> gl.tuple:
        COUNT: gl.constexpr = self.slots.shape[0] // self.filled.shape[0]
        slots = ()
        for part in gl.static_range(COUNT):
            slots += (self.slots.index(index * COUNT + part),)  # type: ignore[assignment]
        return slots

    @gluon.jit
    def tiles_at(self, index: gl.tensor) -> gl.tuple:
        """What `load` fills, as matrices."""
        return [slot.reshape([slot.shape[2], slot.shape[3]]) for slot in self._slots_at(index)]

    @gluon.jit
    def tiles(self, number: gl.tensor) -> gl.tuple:
        return self.tiles_at(self.index(number))

    @gluon.jit
    def acquire(self, number: gl.tensor) -> None:
        """Wait until the readers have left the slot."""
        mbarrier.wait(self.freed.index(self.index(number)), self._phase(number) ^ 1)

    @gluon.jit
    def commit(self, number: gl.tensor) -> None:
        sync_partition()
        mbarrier.arrive(self.filled.index(self.index(number)))

    @gluon.jit
    def load(
        self,
        number: gl.tensor,
        source: tma.tensor_descriptor,
        batch: gl.tensor,
        head: gl.tensor,
        row: gl.tensor,
    ) -> None:
        """Acquire a slot, and start a TMA load. What lies outside the tensor arrives as zeros."""
        self.acquire(number)
        self.fill(number, source, batch, head, row)

    @gluon.jit
    def fill(
        self,
        number: gl.tensor,
        source: tma.tensor_descriptor,
        batch: gl.tensor,
        head: gl.tensor,
        row: gl.tensor,
    ) -> None:
        filled, slots = self.filled.index(self.index(number)), self._slots_at(self.index(number))
        mbarrier.expect(filled, source.block_type.nbytes * len(slots))
        for part in gl.static_range(len(slots)):
            tma_load(source, [batch, head, row, part * slots[0].shape[3]], filled, slots[part])

    @gluon.jit
    def wait(self, number: gl.tensor, wanted: gl.tensor = True) -> None:
        mbarrier.wait(self.filled.index(self.index(number)), self._phase(number), wanted)

    @gluon.jit
    def release(self, number: gl.tensor) -> None:
        mbarrier.arrive(self.freed.index(self.index(number)))


@gluon.jit
def open_pipeline(
    slots: gl.shared_memory_descriptor,
    writers: gl.constexpr,
    readers: gl.constexpr,
    slots_in_item: gl.constexpr = 1,
) -> Pipeline:
    """`readers` is 0 if the slots are freed some other way.

    There must then be no barrier for that. Triton would lay tiles over an unused one, and whenever
    the GPU switched to another process, the barrier's state would be written into them.
    """
    ITEMS: gl.constexpr = slots.shape[0] // slots_in_item
    filled = barriers(ITEMS, writers)
    return Pipeline(slots, filled, barriers(ITEMS, readers) if readers > 0 else filled)


@gluon.jit
def pipeline_from(
    source: tma.tensor_descriptor, width: gl.constexpr, items: gl.constexpr, readers: gl.constexpr
) -> Pipeline:
    shape: gl.constexpr = [items * stored_tiles(width)] + source.block_type.shape
    memory = gl.allocate_shared_memory(source.dtype, shape, source.layout)
    return open_pipeline(memory, 1, readers, stored_tiles(width))


# Note [Named barriers]
# A program has 16. Triton numbers its own from 0: two, and one for each further partition.
# Ours are the warpgroups' turns, and from 15 down, one for each slot of the forward's K and V.
# Releasing a slot through an mbarrier would make Triton synchronise the warpgroup before and after.
_FIRST_TURN = 6


@gluon.constexpr_function
def _slot_instruction(action: str, groups: int) -> str:
    return f"bar.{action} $1, {128 * groups + 32};"


@gluon.jit
def _at_slot(
    ACTION: gl.constexpr, pipeline: Pipeline, number: gl.tensor, SIDE: gl.constexpr, V: gl.constexpr
) -> None:
    gl.static_assert(V.groups + 2 * V.stages <= 10, "There are too few named barriers.")
    barrier = 16 - (SIDE + 1) * V.stages + pipeline.index(number)
    gl.inline_asm_elementwise(
        _slot_instruction(ACTION, V.groups), "=r,r", [barrier], gl.int32, False, 1
    )


@gluon.jit
def acquire_named(
    pipeline: Pipeline, number: gl.tensor, SIDE: gl.constexpr, V: gl.constexpr
) -> None:
    """`Pipeline.acquire`, for K (side 0) or V (side 1). Call it exactly once for each number."""
    if number >= V.stages:
        _at_slot("sync", pipeline, number, SIDE, V)


@gluon.jit
def release_named(
    pipeline: Pipeline, number: gl.tensor, SIDE: gl.constexpr, V: gl.constexpr
) -> None:
    _at_slot("arrive", pipeline, number, SIDE, V)


@gluon.jit
def follow_earlier_kernels() -> None:
    """For a kernel that may start before they end. It may touch global memory only after this."""
    both: gl.constexpr = "griddepcontrol.wait; griddepcontrol.launch_dependents;"
    gl.inline_asm_elementwise(both, "=r", [], gl.int32, False, 1)


# Note [Ping-pong]
# The warpgroups issue their GEMMs in a fixed order, so that one computes its softmax
# while another keeps the tensor cores busy. Each turn is a named barrier between two warpgroups.


@gluon.constexpr_function
def _turn_instruction(action: str, group: int) -> str:
    return f"bar.{action} {_FIRST_TURN + group}, 256;"


@gluon.jit
def wait_for_turn(group: gl.constexpr) -> None:
    gl.inline_asm_elementwise(_turn_instruction("sync", group), "=r", [], gl.int32, False, 1)


@gluon.jit
def give_turn(group: gl.constexpr) -> None:
    gl.inline_asm_elementwise(_turn_instruction("arrive", group), "=r", [], gl.int32, False, 1)
