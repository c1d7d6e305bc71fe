"""The prepared call: all that follows from a call's signature, worked out once and cached.

A signature is the options, and each tensor's class, dtype and device. Shapes aren't part of it, so
a new length, as in each step of decoding, costs only a shape check and the arithmetic of its plan.
"""

import functools
import logging
from typing import Any

import torch
from torch import Tensor

from ..backends import registry
from ..backends.contract import Backend
from ..backends.problem import Problem
from ..common.host_time import Memo, replaced
from ..common.memory import is_capturing
from ..execution.inputs import Inputs, Options
from ..execution.plan import Plan, make_plan, resized, shards_of
from ..execution.precision import quantized_dtype
from ..masks.band import Block, band
from ..parallel.mesh import MESHES
from ..parallel.placement import count
from ..parallel.sharding import shard_fault
from ..quantization import FP8
from .checks import Kind, Shapes, check_kinds, check_other_shapes, check_qkv_shapes


def prepare(inputs: Inputs, options: Options) -> "PreparedCall":
    return _prepared(options, *[x if x is None else (type(x), x.dtype, x.device) for x in inputs])


def shapes_of(inputs: Inputs) -> Shapes:
    return tuple([x if x is None else x.shape for x in inputs])


class PreparedCall:
    def __init__(self, options: Options, *kinds: Any) -> None:
        named = zip(Inputs._fields, kinds, strict=True)
        self._given = given = {name: Kind._make(kind) for name, kind in named if kind}
        check_kinds(given, options)
        self._options, self._mesh = options, MESHES[options.mesh]
        # A tensor subclass, or a meta tensor, may have no memory for a kernel to read.
        self.has_plain_tensors = given["q"].device.type != "meta" and all(
            kind.cls in (Tensor, torch.nn.Parameter) for kind in given.values()
        )
        self._backend_name = registry.canonical(options.backend)
        self._problems = _problems_by_band(given, options, self._backend_name)
        self._by_size_class: Memo[Any, Plan] = Memo()  # All in a class have the same backend.
        self._plans: Memo[Shapes, Plan] = Memo()

    def plan(self, shapes: Shapes) -> Plan:
        return self._plans.get(shapes) or self._make_plan(shapes)

    def describe(self, shapes: Shapes) -> tuple[Problem, Block | None]:
        """Check the shapes. Return the call's description, and a block with all that it sees."""
        options, is_packed = self._options, "cu_seqlens_q" in self._given
        check_qkv_shapes(*shapes[:3])
        (batch, queries, heads, head_size), (_, keys, kv_heads, value_size) = shapes[0], shapes[2]
        if options.mesh:
            queries, keys = sum(options.query_lengths), sum(options.key_lengths)
        if len(self._given) > 3:
            check_other_shapes(shapes, (batch, heads, queries, keys))

        if not (batch and heads):
            visible = None
        elif not is_packed:
            visible = band(queries, keys, 0 if options.top_left else keys - queries, *options.reach)
        elif options.shared_cu_seqlens:
            visible = band(queries, keys, 0, *options.reach)
        else:
            visible = band(queries, keys, 0, None, None)  # Only the device knows the diagonals.
        hidden = None
        if visible and not visible.is_full:
            hidden = "window" if visible.hides_earlier_keys else "causal"
        problem = replaced(
            self._problems[hidden],
            batch=batch,
            queries=queries,
            keys=keys,
            heads=heads,
            kv_heads=kv_heads,
            head_size=head_size,
            value_size=value_size,
        )
        return problem, visible

    def _make_plan(self, shapes: Shapes) -> Plan:
        problem, visible = self.describe(shapes)
        size_class = registry.size_class(self._backend_name, problem)
        similar = self._by_size_class.get(size_class)
        plan = similar and resized(similar, problem, visible)
        if plan is None:
            plan = self._plan_anew(shapes, problem, visible, similar.backend if similar else None)
            # No kernel can be probed during a capture, so a choice made there may not be the best.
            if similar is None and is_capturing(problem.device):
                return plan
            self._by_size_class.keep(size_class, plan)
        return self._plans.keep(shapes, plan)

    def _plan_anew(
        self, shapes: Shapes, problem: Problem, visible: Block | None, backend: Backend | None
    ) -> Plan:
        """Ranks agree after they have chosen, so that a refusal on one is raised on all."""
        options, mesh = self._options, self._mesh
        sequences = shapes[_OFFSETS] and shapes[_OFFSETS][0] - 1
        try:
            backend = backend or self._choose(problem)
            dtype = quantized_dtype(options, problem, visible, sequences, backend)
            reads_8_bits = dtype is not None and backend.reads(dtype, problem)
        except Exception as error:
            mesh.agree({}, error)
            raise
        if mesh.size > 1:
            fault = self._shard_fault(problem, shapes)
            mesh.agree(self._common_fields(problem, shapes, dtype), fault)
            mesh.connect_ring(problem.device)
        given = self._given.keys()
        return make_plan(options, mesh, problem, visible, backend, given, dtype, reads_8_bits)

    def _choose(self, problem: Problem) -> Backend:
        backend = registry.choose(self._options.backend, problem)
        if self._backend_name == "auto":
            needs = "".join(f", {feature}" for feature in sorted(problem.features))
            kind = f"{problem.dtype} on {problem.device}, head size {problem.head_size}{needs}"
            _log_once(f"auto chose {backend.name} for {kind}")
        return backend

    def _shard_fault(self, problem: Problem, shapes: Shapes) -> ValueError | None:
        mesh = self._mesh
        of_q, of_k = (count(side[mesh.rank]) for side in shards_of(self._options, problem, mesh))
        return shard_fault("q", shapes[0][1], of_q, mesh) or shard_fault(
            "k", shapes[1][1], of_k, mesh
        )

    def _common_fields(self, problem: Problem, shapes: Shapes, sent: Any) -> dict[str, Any]:
        """What the ranks must agree on. With unlike GPUs, `auto` may give them unlike backends."""
        fields = {"operation": "attention", **self._options._asdict(), **vars(problem)}
        fields |= {"device": problem.device.type, "the 8-bit dtype": sent}
        for name, shape in list(zip(Inputs._fields, shapes, strict=True))[3:]:
            fields[name] = None if shape is None else (list(shape), self._given[name].dtype)
        for local in ("mesh", "memory_order", "features"):
            del fields[local]
        return fields


_OFFSETS = Inputs._fields.index("cu_seqlens_q")
_prepared = functools.lru_cache(maxsize=1024)(PreparedCall)
forget_prepared_calls = _prepared.cache_clear


def _problems_by_band(
    given: dict[str, Kind], options: Options, backend_name: str
) -> dict[str | None, Problem]:
    """The `Problem`, but for its sizes, by what the band hides at the lengths of a call."""
    _, dtype, device = given["q"]
    is_packed, packed_band = "cu_seqlens_q" in given, None
    if is_packed and options.reach != (None, None):
        packed_band = "causal" if options.reach == (None, 0) else "window"
    needs = {
        "key_mask": "key_mask" in given,
        "mask": "mask" in given,
        "packed": is_packed,
        "softcap": options.softcap is not None,
        "dropout": options.dropout_p > 0,
        "backward": options.requires_grad,
        "mask_grad": options.mask_requires_grad,
        "deterministic": options.deterministic,
        # Across ranks any backend gains by 8-bit transfer, and `auto` may stay exact.
        "quantize": options.quantize and not options.mesh and backend_name != "auto",
    }
    features = [name for name, needed in needs.items() if needed]
    dequantized = torch.float32 if device.type == "cpu" else torch.bfloat16
    merges = "sinks" in given or (options.ring_degree > 1 and options.rotate_method == "ring")
    sizes: Any = ("batch", "queries", "keys", "heads", "kv_heads", "head_size", "value_size")
    return {
        hidden: Problem(
            device=device,
            dtype=dequantized if dtype == FP8 else dtype,
            features=frozenset(filter(None, (*features, hidden, packed_band))),
            fp8=dtype == FP8,
            additive_mask="mask" in given and given["mask"].dtype != torch.bool,
            packed_band=packed_band,
            packed_alike=is_packed and options.shared_cu_seqlens,
            needs_lse=options.keeps_lse or merges,
            ring_degree=options.ring_degree,
            rotate_method=options.rotate_method,
            **dict.fromkeys(sizes, 0),
        )
        for hidden in (None, "causal", "window")
    }


@functools.cache
def _log_once(message: str) -> None:
    logging.getLogger("ringlet").info(message)
