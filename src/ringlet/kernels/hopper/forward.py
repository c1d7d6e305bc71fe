"""The forward kernel: a producer warp loads tiles, and each consumer warpgroup has 64 queries.

With no option, all tiles cost the same, and every warp follows a static `StreamK` schedule.
Otherwise a scheduler warp takes them from a `TileQueue`.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from ..common.sizes import Sizes
from . import bias, forward_dynamic, forward_static, fp8_values, scaling, tile_scheduler
from .global_memory import GlobalTensor
from .mainloop import Params, has_room_for_q
from .pipeline import barriers, follow_earlier_kernels, give_turn, pipeline_from
from .registers import ROWS, VECTOR
from .softmax import FIXED, RUNNING
from .stream_k import StreamK
from .tile_scheduler import TileQueue
from .variant import Extras, has_bias, is_scaled


@gluon.jit
def _consumer(params: Params, order: gl.tuple, GROUP: gl.constexpr, V: gl.constexpr) -> None:
    MODE: gl.constexpr = FIXED if params.v_in_16_bits.dtype == gl.bfloat16 else RUNNING
    if GROUP == V.groups - 1 and V.groups > 1:
        give_turn(0)
    if V.plain:
        forward_static.consumer(params, order[0], order[1], GROUP, MODE, V)
    else:
        forward_dynamic.consumer(params, GROUP, MODE, V)


@gluon.jit
def _producer(params: Params, order: gl.tuple, sources: gl.tuple, V: gl.constexpr) -> None:
    if V.plain:
        forward_static.producer(params, order[0], sources, V)
    else:
        forward_dynamic.producer(params, sources, V)


@gluon.jit
def _scheduler_warp(params: Params, queue: TileQueue, V: gl.constexpr) -> None:
    if not V.plain:
        forward_dynamic.scheduler_warp(params, queue, V)


@gluon.jit
def hopper_attention_forward(
    q: tma.tensor_descriptor,
    k: tma.tensor_descriptor,
    v: tma.tensor_descriptor,
    out: GlobalTensor,
    lse: gl.tensor,
    earlier_lse: gl.tuple,
    workspace: gl.tensor,
    order: gl.tuple,  # the other fields of a StreamK or a TileQueue
    sizes: Sizes,
    extras: Extras,
    factors: gl.tuple,  # the first three fields of `scaling.Factors`, or none
    added: tma.tensor_descriptor,  # the bias, or None
    V: gl.constexpr,
) -> None:
    # The next tile's queries load early, into a second slot unless this one is free or none fits.
    IN_REGISTERS: gl.constexpr = v.dtype == gl.bfloat16 and has_room_for_q(V)
    IS_FULL: gl.constexpr = V.width > 128 or (V.width == 64 and V.bias == "full")
    Q_SLOTS: gl.constexpr = 1 if IN_REGISTERS or IS_FULL else 2
    q_pipelines = ()
    for _ in gl.static_range(gl.constexpr(V.groups)):
        q_pipelines += (pipeline_from(q, V.width, Q_SLOTS, 1),)  # type: ignore[assignment]
    keys = pipeline_from(k, V.width, V.stages, 0)
    values = pipeline_from(v, V.value_width, V.stages, 0)
    params = Params(
        q_pipelines,
        keys,
        values,
        out,
        lse,
        earlier_lse,
        sizes,
        extras,
        gl.allocate_shared_memory(gl.int32, [V.groups, ROWS], VECTOR),
        barriers(1, V.groups),
        workspace if V.plain else tile_scheduler.open_scheduler(V),
        scaling.open_factors(factors, V) if is_scaled(V) else workspace,
        bias.open_slots(added, V) if has_bias(V) else workspace,
        fp8_values.open_slots(V) if V.fp8_values else values.slots,
    )
    sources = (q, k, v, added) if has_bias(V) else (q, k, v)
    if V.plain:
        order = (StreamK(*order), workspace.to(gl.pointer_type(gl.float32)))
    else:
        order = (TileQueue(workspace, *order),)
    follow_earlier_kernels()
    if V.groups == 1:
        REGISTERS: gl.constexpr = 40 if V.paired else 72
        gl.warp_specialize(
            [
                (_consumer, (params, order, 0, V)),
                (_producer, (params, order, sources, V)),
                (_scheduler_warp, (params, order[0], V)),
            ],
            [1, 1],
            [REGISTERS, REGISTERS],
        )
    elif V.groups == 2:
        gl.warp_specialize(
            [
                (_consumer, (params, order, 0, V)),
                (_consumer, (params, order, 1, V)),
                (_producer, (params, order, sources, V)),
                (_scheduler_warp, (params, order[0], V)),
            ],
            [4, 1, 1],
            [232, 40, 40],
        )
    else:
        gl.warp_specialize(
            [
                (_consumer, (params, order, 0, V)),
                (_consumer, (params, order, 1, V)),
                (_consumer, (params, order, 2, V)),
                (_producer, (params, order, sources, V)),
                (_scheduler_warp, (params, order[0], V)),
            ],
            [4, 4, 1, 1],
            [160, 160, 32, 32],
        )
