"""The backward kernel: a scheduler warp, a producer warp, and two consumer warpgroups."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from ..common.sizes import Sizes
from . import bias, dq_accumulator, tile_scheduler
from .backward_mainloop import Params, differentiate, is_cramped, load
from .epilogue import store_gradients
from .panels import joined, zero_sums
from .pipeline import follow_earlier_kernels, pipeline_from
from .registers import VECTOR
from .tile_scheduler import TileQueue
from .variant import Extras, has_bias


@gluon.jit
def _scheduler_warp(params: Params, queue: TileQueue, V: gl.constexpr) -> None:
    tile_scheduler.schedule_tiles(queue, params.scheduler, params.sizes, params.extras, False, V)


@gluon.jit
def _producer(params: Params, sources: gl.tuple, V: gl.constexpr) -> None:
    items, tiles, steps = gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(0)
    while tile_scheduler.has_work(params.scheduler, items):
        block_range = tile_scheduler.receive(params.scheduler, items)
        tile_scheduler.prefetch_before_tile(params.scheduler, block_range.steps * params.span)
        load(params, sources, block_range, tiles, steps, V)
        items += 1
        tiles += (block_range.steps > 0).to(gl.int32)
        steps += block_range.steps * params.span


@gluon.jit
def _consumer(params: Params, GROUP: gl.constexpr, V: gl.constexpr) -> None:
    items, tiles, steps = gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(0)
    while tile_scheduler.has_work(params.scheduler, items):
        block_range = tile_scheduler.receive(params.scheduler, items)
        if block_range.steps > 0:
            first, second = differentiate(params, block_range, tiles, steps, GROUP, V)
            tiles += 1
            steps += block_range.steps * params.span
        else:
            first, second = joined(zero_sums(V.width)), joined(zero_sums(V.value_width))
        store_gradients(params, block_range, (second,) if V.skips_dk else (first, second), GROUP, V)
        items += 1


@gluon.jit
def hopper_attention_backward(
    first_own: tma.tensor_descriptor,
    second_own: tma.tensor_descriptor,
    first_streamed: tma.tensor_descriptor,
    second_streamed: tma.tensor_descriptor,
    statistics: gl.tuple,
    results: gl.tuple,
    dq_accum: gl.tensor,
    span: gl.tensor,
    queue: TileQueue,
    sizes: Sizes,
    extras: Extras,
    added: tma.tensor_descriptor,  # the bias, or None
    V: gl.constexpr,
) -> None:
    own = (pipeline_from(first_own, V.width, 1, 2),)
    if not V.skips_dk:
        own += (pipeline_from(second_own, V.value_width, 1, 2),)  # type: ignore[assignment]
    params = Params(
        own,
        (
            pipeline_from(first_streamed, V.width, V.stages, 2),
            pipeline_from(second_streamed, V.value_width, 1 if is_cramped(V) else V.stages, 2),
        ),
        statistics,
        (
            gl.allocate_shared_memory(gl.float32, [V.stages, V.columns], VECTOR),
            gl.allocate_shared_memory(gl.float32, [V.stages, V.columns], VECTOR),
        ),
        results,
        dq_accumulator.open_dq(dq_accum, first_own.dtype, V) if V.adds_dq else dq_accum,
        span,
        sizes,
        extras,
        tile_scheduler.open_scheduler(V),
        bias.open_slots(added, V) if has_bias(V) else span,
    )
    sources = (first_own, second_own, first_streamed, second_streamed)
    if has_bias(V):
        sources += (added,)  # type: ignore[assignment]
    follow_earlier_kernels()
    gl.warp_specialize(
        [
            (_consumer, (params, 0, V)),
            (_consumer, (params, 1, V)),
            (_producer, (params, sources, V)),
            (_scheduler_warp, (params, queue, V)),
        ],
        [4, 1, 1],
        [240, 24, 24],
    )
