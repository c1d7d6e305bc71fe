"""The plan of a call at its lengths: which kernel calls this rank makes, and with what options.

One device has a plan of one step. A ring has a step for each of its ranks.
"""

import dataclasses
from collections.abc import Collection
from typing import NamedTuple

import torch

from ..backends.contract import Backend, HeadsFirstLauncher, Launcher, MergingBackend, accepted_by
from ..backends.problem import Problem
from ..common.host_time import replaced
from ..kernels.common.call import Call
from ..masks.band import Block
from ..parallel.agreement import Header
from ..parallel.mesh import Mesh
from ..parallel.placement import Runs, runs_by_rank, split_heads
from ..parallel.schedule import LocalBlock, Schedule, make_schedule
from ..parallel.ulysses import is_copied
from ..quantization import FP8, KEY_RUN
from . import overlap
from .inputs import Options, output_dtype

_PER_TOKEN = frozenset({"mask", "block_mask", "packed", "dropout"})  # They read global positions.
_DEFAULT_CALL = Call(scale=1.0)


class BlockCall(NamedTuple):
    """One kernel call, on these rows of the q and the k at hand."""

    queries: range
    keys: range
    call: Call  # without the tensors among its options, which change from run to run
    is_table: bool  # see Note [Block table]


@dataclasses.dataclass
class Plan:
    options: Options
    problem: Problem  # Under Note [Open key length], its keys and the schedule's are an example.
    mesh: Mesh
    backend: Backend
    schedule: Schedule
    calls: list[list[BlockCall]]  # for each step of the schedule
    heads: list[range]  # of each Ulysses rank
    kv_heads: list[range]
    own_keys: Runs  # this rank's, before any exchange
    scale: float
    out_dtype: torch.dtype
    quantized_dtype: torch.dtype | None  # FP8 or int8, if q, k and v travel in 8 bits
    backend_reads_8_bits: bool
    has_tensor_options: bool  # a mask, packing or dropout, to be cut to each block
    is_one_block: bool  # one kernel call has all of this rank's queries and keys
    launcher: Launcher | None  # of that call, if nothing is merged with it and it isn't in int8
    heads_first_launcher: HeadsFirstLauncher | None  # if that call's output is all there is to do
    results_conform: bool  # the launcher's have the dtype and the memory order that are wanted
    keeps_lse: bool
    needs_autograd_function: bool
    may_have_empty_rows: bool
    sums_gradients: bool  # of several ranks, so they should leave the kernel in fp32
    spare_sms_in_ring: int
    head_groups: list["Plan"] = dataclasses.field(default_factory=list)  # of even Ulysses
    has_read_offsets: bool = False
    # If there are several ranks: of the forward, the backward, and that from scattered tensors
    headers: tuple[Header, ...] = ()


def shards_of(options: Options, problem: Problem, mesh: Mesh) -> tuple[tuple[Runs, ...], ...]:
    """Every rank's queries, and every rank's keys."""
    return (
        runs_by_rank(options.query_lengths or (problem.queries,), options.query_order, mesh.size),
        runs_by_rank(options.key_lengths or (problem.keys,), options.key_order, mesh.size),
    )


def make_plan(
    options: Options,
    mesh: Mesh,
    problem: Problem,
    visible: Block | None,
    backend: Backend,
    given: Collection[str],  # the names of the `Inputs` that aren't None
    quantized_dtype: torch.dtype | None,
    backend_reads_8_bits: bool,
) -> Plan:
    features, (queries, keys) = problem.features, shards_of(options, problem, mesh)
    # A table numbers tokens as they are stored, and `keep` can follow that only in whole blocks.
    in_tables = {"packed"}
    if "block_mask" in features and "mask_mod" not in features:
        sides = zip((queries, keys), options.block_size, strict=True)
        if not any(run.start % size for side, size in sides for runs in side for run in runs):
            in_tables.add("block_mask")
    never_waits = backend.takes_tables and problem.device.type != "cpu"
    schedule = make_schedule(
        visible,
        queries,
        keys,
        mesh.ring.rank,
        mesh.ulysses.size,
        allgather=mesh.rotate_method == "allgather",
        ordered=options.deterministic,  # It keeps the order of all sums, as one device has them.
        positional=not features.isdisjoint(_PER_TOKEN),
        tables=backend.takes_tables and features.isdisjoint(_PER_TOKEN - in_tables),
        may_read_offsets="packed" in features and not never_waits,
        accepts=accepted_by(backend, problem),
    )
    heads, kv_heads = [range(problem.heads)], [range(problem.kv_heads)]
    if mesh.ulysses.size > 1:
        may_copy = not options.deterministic
        heads, kv_heads = split_heads(problem.heads, problem.kv_heads, mesh.ulysses.size, may_copy)
    own_heads = heads[mesh.ulysses.rank]

    blocks = [each.block for step in schedule.steps for each in step.blocks]
    is_one_block = (
        len(blocks) == mesh.ring.size == 1
        and bool(own_heads)
        and (len(blocks[0].queries), len(blocks[0].keys)) == (problem.queries, problem.keys)
    )
    has_sinks, has_masks = "sinks" in given, any(x in given for x in ("mask", "key_mask", "keep"))
    partial = len(blocks) > 1 or (has_sinks and not isinstance(backend, MergingBackend))
    sums_gradients = mesh.ring.size > 1 or (mesh.size > 1 and is_copied(kv_heads))
    is_direct = is_one_block and not has_sinks and quantized_dtype != torch.int8
    starts_a_run = mesh.size == len(blocks) == 1 and blocks[0].keys.start % KEY_RUN == 0
    common = replaced(
        _DEFAULT_CALL,
        scale=options.scale or problem.head_size**-0.5,
        softcap=options.softcap,
        keys_are_grouped=backend_reads_8_bits and quantized_dtype == torch.int8 and starts_a_run,
        deterministic=options.deterministic,
        first_head=own_heads.start,
        partial=partial,
        wants_lse=problem.needs_lse or not is_direct,
        memory_order="sbhd" if mesh.ulysses.size > 1 else options.memory_order,
        backward_follows=options.requires_grad
        and (partial or not sums_gradients)
        and not (quantized_dtype or options.mask_requires_grad),
    )
    calls, beside_transfer, spare = [], common, 0
    if len(schedule.steps) > 1:
        own = len(own_heads), len(kv_heads[mesh.ulysses.rank])
        spare = overlap.spare_sms_in_ring(problem, schedule, *own, options.sparsity)
        beside_transfer = replaced(common, spare_multiprocessors=spare)
    for step in schedule.steps:
        call = common if step is schedule.steps[-1] else beside_transfer
        calls.append([block_call(each, call) for each in step.blocks])

    dtype = FP8 if problem.fp8 else problem.dtype
    may_have_empty_rows = has_masks or "packed" in features or not is_one_block
    # Gradients can be left to torch's own formula for the kernel, which takes no Python.
    is_left_to_torch = backend.has_autograd and is_direct and mesh.size == 1
    is_left_to_torch &= not (options.return_lse or may_have_empty_rows)
    needs_function = options.requires_grad and not is_left_to_torch
    is_bare = is_direct and mesh.size == 1 and len(given) == 3
    is_bare &= not (options.sparsity or problem.fp8)
    bare_launcher = None
    if is_bare and not (options.return_lse or needs_function):
        bare_launcher = backend.heads_first_launcher(problem, calls[0][0].call)
    plan = Plan(
        *(options, problem, mesh, backend, schedule, calls, heads, kv_heads, keys[mesh.rank]),
        scale=common.scale,
        out_dtype=output_dtype(dtype),
        quantized_dtype=quantized_dtype,
        backend_reads_8_bits=backend_reads_8_bits,
        has_tensor_options=has_masks
        or not features.isdisjoint(_PER_TOKEN)
        or (mesh.size > 1 and any(each.is_table for step in calls for each in step)),
        is_one_block=is_one_block,
        launcher=backend.launcher_of_plan() if is_direct else None,
        heads_first_launcher=bare_launcher,
        results_conform=is_direct and mesh.size == 1 and isinstance(backend, MergingBackend),
        keeps_lse=options.keeps_lse,
        needs_autograd_function=needs_function,
        may_have_empty_rows=may_have_empty_rows,
        sums_gradients=sums_gradients,
        spare_sms_in_ring=spare,
    )
    if mesh.ulysses.size > 1:
        plan.head_groups = _head_groups(plan, dtype)
    return plan


def block_call(local: LocalBlock, common: Call) -> BlockCall:
    block, query_shift, key_shift, is_table = local
    corner = block.keys.start - block.queries.start
    call = replaced(
        common,
        lo=block.lo - corner if block.hides_earlier_keys else None,
        hi=block.hi - corner if block.hides_later_keys else None,
        first_query=block.queries.start + query_shift,
        first_key=block.keys.start + key_shift,
    )
    return BlockCall(block.queries, block.keys, call, is_table)


def _head_groups(plan: Plan, dtype: torch.dtype) -> list[Plan]:
    """The plan of each group of heads, if Ulysses is even."""
    problem, options, ulysses = plan.problem, plan.options, plan.mesh.ulysses
    like_k = problem.batch, 1, problem.kv_heads
    shapes = [(problem.batch, 1, problem.heads, problem.head_size)]
    shapes += [(*like_k, problem.head_size), (*like_k, problem.value_size)]
    groups, fields, plans = overlap.head_groups(plan.mesh, shapes, dtype, options), {}, []
    if groups > 1:
        spare = overlap.spare_sms_in_ulysses(ulysses.size, shapes, dtype, options)
        fields["spare_multiprocessors"] = spare
    for group in range(groups):
        heads, kv_heads = (
            [own[group * len(own) // groups : (group + 1) * len(own) // groups] for own in side]
            for side in (plan.heads, plan.kv_heads)
        )
        fields["first_head"] = heads[ulysses.rank].start
        calls = [[x._replace(call=replaced(x.call, **fields)) for x in step] for step in plan.calls]
        launcher = plan.launcher and plan.backend.launcher_of_plan()
        plans.append(replaced(plan, heads=heads, kv_heads=kv_heads, calls=calls, launcher=launcher))
    return plans
