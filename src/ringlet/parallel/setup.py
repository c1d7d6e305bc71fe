"""All that is decided once for each signature of a call: checks, backend and plan."""

import functools
import logging
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from ..backends import registry
from ..backends.contract import Backend, MergingBackend
from ..kernels.call import Call
from ..kernels.eight_bit import KEY_RUN
from ..masks import Block
from ..problem import Inputs, Options, Problem, Specs, describe
from .lean import demand, head_groups
from .placement import Runs, count, runs_by_rank, split_heads
from .plan import Piece, Plan, make_plan
from .precision import narrow_dtype
from .speeds import ATTENTION_FLOPS, spare_for
from .team import TEAMS, Team

_log = logging.getLogger("ringlet")

_PER_TOKEN = {"mask", "packed", "dropout"}  # the features that read global positions


@dataclass
class Setup:
    problem: Problem
    options: Options
    backend: Backend
    team: Team
    plan: Plan
    heads: list[range]  # of each Ulysses rank
    kv_heads: list[range]
    own_keys: Runs  # this rank's, before any exchange
    narrow: torch.dtype | None  # FP8, or int8 for codes, if q, k and v travel in 8 bits
    backend_reads_narrow: bool
    call: Call  # what all pieces have in common
    only_call: Call | None  # set if the whole thing is one kernel call on q, k and v alone
    spare_in_ring: int = 0  # the multiprocessors to leave to a block on its way
    groups: list["Setup"] = field(default_factory=list)  # of heads, for the lean exchange
    has_run: bool = field(default=False, init=False)


@functools.lru_cache(maxsize=1024)
def prepare(specs: Specs, options: Options) -> Setup:
    problem, visible = describe(specs, options)
    team = TEAMS[options.team]
    queries = runs_by_rank(
        options.query_lengths or (problem.queries,), options.query_order, team.size
    )
    keys = runs_by_rank(options.key_lengths or (problem.keys,), options.key_order, team.size)
    if team.size > 1:
        faults = [
            shard_fault(name, spec[0][1], count(runs[team.rank]), team)
            for name, spec, runs in [("q", specs[0], queries), ("k", specs[1], keys)]
        ]
        team.agree(_fields(problem, specs, options), faults[0] or faults[1])
    backend = registry.choose(options.backend, problem)
    team.connect_ring(problem.device)
    if registry.canonical(options.backend) == "auto":
        needs = "".join(f", {feature}" for feature in sorted(problem.features))
        kind = f"{problem.dtype} on {problem.device}, head size {problem.head_size}{needs}"
        _log_once(f"auto chose {backend.name} for {kind}")

    # A deterministic call keeps the order of all sums, so that Ulysses equals one device.
    plan = make_plan(
        visible,
        queries,
        keys,
        team.ring.rank,
        team.ulysses.size,
        allgather=team.rotate_method == "allgather",
        ordered=options.deterministic,
        positional=bool(problem.features & _PER_TOKEN),
        tables=backend.takes_tables and not problem.features & (_PER_TOKEN - {"packed"}),
        accepts=(lambda block: True) if _keeps_sequences_whole(problem) else backend.accepts,
    )
    heads, kv_heads = split_heads(
        problem.heads, problem.kv_heads, team.ulysses.size, may_copy=not options.deterministic
    )
    pieces = [piece for step in plan.steps for piece in step.pieces]
    has_sinks = specs[Inputs._fields.index("sinks")] is not None
    narrow = narrow_dtype(specs, options, problem, visible, backend)
    reads_narrow = narrow is not None and backend.reads(narrow, problem)
    starts_a_run = team.size == len(pieces) == 1 and pieces[0].block.keys.start % KEY_RUN == 0
    call = Call(
        scale=options.scale or problem.head_size**-0.5,
        softcap=options.softcap,
        keys_are_grouped=reads_narrow and narrow == torch.int8 and starts_a_run,
        deterministic=options.deterministic,
        first_head=heads[team.ulysses.rank].start,
        partial=len(pieces) > 1 or (has_sinks and not isinstance(backend, MergingBackend)),
        memory_order="sbhd" if team.ulysses.size > 1 else options.memory_order,
    )
    only_call = None
    if team.size == len(pieces) == 1 and not (any(specs[3:]) or narrow):
        block = pieces[0].block
        if (len(block.queries), len(block.keys)) == (problem.queries, problem.keys):
            only_call = replace(call, wants_lse=problem.needs_lse, **band_of(block))
    eight_bits = keys[team.rank], narrow, reads_narrow
    setup = Setup(
        problem, options, backend, team, plan, heads, kv_heads, *eight_bits, call, only_call
    )
    setup.spare_in_ring = _spare_in_ring(setup, pieces)
    shapes, dtype = [spec[0] for spec in specs[:3]], specs[0][1]
    groups, spare = head_groups(team, shapes, dtype, options), 0
    if groups > 1:
        seconds, size = demand(team.ulysses.size, shapes, dtype, options)
        spare = spare_for(size, seconds)
    setup.groups = [_for_group(setup, group, groups, spare) for group in range(groups)]
    return setup


def _spare_in_ring(setup: Setup, pieces: list[Piece]) -> int:
    problem, plan, place = setup.problem, setup.plan, setup.team.ulysses.rank
    if len(plan.steps) == 1:
        return 0
    width = problem.batch * (problem.head_size + problem.value_size)
    operations = 2 * sum(x.block.area for x in pieces) * len(setup.heads[place]) * width
    size = problem.keys * len(setup.kv_heads[place]) * width * problem.dtype.itemsize
    return spare_for(size, operations / ATTENTION_FLOPS)


def _for_group(setup: Setup, group: int, groups: int, spare: int) -> Setup:
    heads, kv_heads = (
        [own[group * len(own) // groups : (group + 1) * len(own) // groups] for own in side]
        for side in (setup.heads, setup.kv_heads)
    )
    first_head = heads[setup.team.ulysses.rank].start
    call = replace(setup.call, first_head=first_head, spare_multiprocessors=spare)
    return replace(setup, heads=heads, kv_heads=kv_heads, call=call)


def _keeps_sequences_whole(problem: Problem) -> bool:
    """A kernel for packed sequences aligns their bands with their ends, so those aren't cut."""
    return "packed" in problem.features and problem.ring_degree == 1


def band_of(block: Block) -> dict[str, Any]:
    """A block's `lo` and `hi`, as a `Call` states them."""
    corner = block.keys.start - block.queries.start
    return {
        "lo": block.lo - corner if block.hides_earlier_keys else None,
        "hi": block.hi - corner if block.hides_later_keys else None,
    }


def shard_fault(name: str, tokens: int, expected: int, team: Team) -> str | None:
    if tokens == expected:
        return None
    return (
        f"{name} has length {tokens}, but `sharding` gives rank {team.rank} of {team.size} a shard "
        f"of length {expected}. Make the shard with `sharding.split`."
    )


def _fields(problem: Problem, specs: Specs, options: Options) -> dict[str, Any]:
    """What the ranks must have in common."""
    fields = {"operation": "attention", **vars(problem), "device": problem.device.type}
    del fields["features"]
    for name, spec in list(zip(Inputs._fields, specs, strict=True))[3:]:
        fields[name] = spec and (list(spec[0]), spec[1])
    local = ("team", "memory_order")
    return {name: value for name, value in options._asdict().items() if name not in local} | fields


@functools.cache
def _log_once(message: str) -> None:
    _log.info(message)
