"""The backward kernel: one warp takes tiles from a queue, and one loads them for two warpgroups."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from ..sizes import Sizes
from . import shared_dq, tickets
from .gradients import Job, differentiate, is_cramped, load, store, takes_turns
from .pipeline import channel_from, give_turn
from .registers import VECTOR, accumulator
from .tickets import Queue
from .walk import Extras


@gluon.jit
def _planner(job: Job, queue: Queue, V: gl.constexpr) -> None:
    tickets.deal(queue, job.mail, job.sizes, job.extras, False, V)


@gluon.jit
def _loader(job: Job, sources: gl.tuple, V: gl.constexpr) -> None:
    items, tiles, steps = gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(0)
    while tickets.has_work(job.mail, items):
        walk = tickets.receive(job.mail, items)
        tickets.ask_before_walk(job.mail, walk.steps * job.span)
        load(job, sources, walk, tiles, steps, V)
        items += 1
        tiles += (walk.steps > 0).to(gl.int32)
        steps += walk.steps * job.span


@gluon.jit
def _warpgroup(job: Job, GROUP: gl.constexpr, V: gl.constexpr) -> None:
    if GROUP == 1 and takes_turns(V):
        give_turn(0)
    items, tiles, steps = gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(0)
    while tickets.has_work(job.mail, items):
        walk = tickets.receive(job.mail, items)
        if walk.steps > 0:
            first, second = differentiate(job, walk, tiles, steps, GROUP, V)
            tiles += 1
            steps += walk.steps * job.span
        else:
            first, second = accumulator(V.width), accumulator(V.width)
        store(job, walk, (second,) if V.skips_dk else (first, second), GROUP, V)
        items += 1


@gluon.jit
def hopper_attention_backward(
    first_own: tma.tensor_descriptor,
    second_own: tma.tensor_descriptor,
    first_streamed: tma.tensor_descriptor,
    second_streamed: tma.tensor_descriptor,
    statistics: gl.tuple,
    results: gl.tuple,
    dq_sums: gl.tensor,
    span: gl.tensor,
    queue: Queue,
    sizes: Sizes,
    extras: Extras,
    V: gl.constexpr,
) -> None:
    own = (channel_from(first_own, 1, 2),)
    if not V.skips_dk:
        own += (channel_from(second_own, 1, 2),)  # type: ignore[assignment]
    job = Job(
        own,
        (
            channel_from(first_streamed, V.stages, 2),
            channel_from(second_streamed, 1 if is_cramped(V) else V.stages, 2),
        ),
        statistics,
        (
            gl.allocate_shared_memory(gl.float32, [V.stages, V.columns], VECTOR),
            gl.allocate_shared_memory(gl.float32, [V.stages, V.columns], VECTOR),
        ),
        results,
        shared_dq.open_dq(dq_sums, first_own.dtype, V) if V.adds_dq else dq_sums,
        span,
        sizes,
        extras,
        tickets.open_mail(V),
    )
    gl.warp_specialize(
        [
            (_warpgroup, (job, 0, V)),
            (_warpgroup, (job, 1, V)),
            (_loader, (job, (first_own, second_own, first_streamed, second_streamed), V)),
            (_planner, (job, queue, V)),
        ],
        [4, 1, 1],
        [240, 24, 24],
    )
