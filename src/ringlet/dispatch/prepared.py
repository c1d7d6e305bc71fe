"""The prepared call: all that follows from a call's signature, worked out once and cached.

A signature is the options, and each tensor's class, dtype and device. Shapes aren't part of it.
They select one of its plans, and one plan serves a cache whose keys grow from call to call.
"""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from ..backends import registry
from ..backends.contract import Backend
from ..backends.problem import Problem
from ..common.host_time import Memo, replaced
from ..common.logs import inform_once
from ..common.memory import is_capturing
from ..execution.inputs import Inputs, Options
from ..execution.plan import Plan, make_plan, shards_of
from ..execution.precision import fewest_pairs, quantized_dtype
from ..execution.sparse_speed import sparsity_gains
from ..masks.band import Block, band
from ..masks.router import BLOCK
from ..parallel.mesh import MESHES
from ..parallel.placement import count
from ..parallel.sharding import shard_fault
from ..quantization import FP8
from .arguments import Settings, as_inputs, needs_only_transposing, parse_options, signature_of
from .checks import Kind, check_kinds, check_other_shapes, check_qkv_shapes

# With each go the settings for `as_inputs`, unless that can be left out, and `is_heads_first`.
_by_signature: Memo[Any, tuple["PreparedCall", Settings | None, bool]] = Memo()


def find_prepared_call(
    given: Inputs, settings: tuple[Any, ...], sharding: Any
) -> tuple["PreparedCall", Inputs, bool]:
    """For an eager call, from its arguments as they were given.

    The flag says that the inputs are still to be transposed: see Note [Heads first].
    """
    signature: Any
    try:
        found = _by_signature.get(signature := signature_of(given, settings, sharding))
    except (AttributeError, TypeError, IndexError):  # Most likely, `parse_options` will say why.
        signature = found = None
    if found:
        return found[0], as_inputs(given, found[1]) if found[1] else given, found[2]
    options = parse_options(given, named := Settings(*settings), sharding, is_eager=True)
    prepared = prepare(inputs := as_inputs(given, named), options)
    is_heads_first = prepared.has_plain_tensors and needs_only_transposing(given, named)
    inputs = given if is_heads_first else inputs
    if signature:
        _by_signature.keep(
            signature, (prepared, None if inputs is given else named, is_heads_first)
        )
    return prepared, inputs, is_heads_first


def prepare(inputs: Inputs, options: Options) -> "PreparedCall":
    """The same from arguments that have been parsed, as the custom op gets them."""
    return _prepared(options, *[x if x is None else (type(x), x.dtype, x.device) for x in inputs])


def forget_prepared_calls() -> None:
    _by_signature.clear()
    _prepared.cache_clear()


class PreparedCall:
    def __init__(self, options: Options, *kinds: Any) -> None:
        named = zip(Inputs._fields, kinds, strict=True)
        self._given = given = {name: Kind._make(kind) for name, kind in named if kind}
        check_kinds(given, options)
        self.options, self._mesh = options, MESHES[options.mesh]
        # A tensor subclass, or a meta tensor, may have no memory for a kernel to read.
        self.has_plain_tensors = given["q"].device.type != "meta" and all(
            kind.cls in (Tensor, torch.nn.Parameter) for kind in given.values()
        )
        self._backend_name = registry.canonical(options.backend)
        self._problems = _problems_by_band(given, options, self._backend_name)
        self._backends: Memo[Any, Backend] = Memo()
        self._plans: Memo[Any, Plan] = Memo()
        self._has_others = len(given) > 3
        self._most_open_keys = _most_open_keys(given, options, self._backend_name)

    def plan(self, inputs: Inputs, is_heads_first: bool = False) -> Plan:
        """The plan for these shapes.

        Note [Open key length]
        If every query sees every key, the plan is one kernel call whose options hold no length. It
        then serves all keys up to the next power of two, and the kernel reads their number from k.
        """
        q_batch, queries, heads, q_size = inputs[0].shape
        k_batch, keys, k_heads, head_size = inputs[1].shape
        v_batch, values, v_heads, value_size = inputs[2].shape
        if is_heads_first:
            queries, keys, values, heads, k_heads, v_heads = (
                heads, k_heads, v_heads, queries, keys, values,
            )  # fmt: skip
        is_open, others = 0 < keys == values <= self._most_open_keys[queries == 1], None
        if self._has_others:
            is_open = is_open and (inputs[5] is None or inputs[5].shape == (k_batch, keys))
            fixed = inputs[8:11] if is_open else inputs[3:]  # the descales, or all
            others = tuple([x if x is None else x.shape for x in fixed])
        lengths = (keys - 1).bit_length() if is_open else (keys, values)
        shapes = (
            q_batch, queries, heads, q_size, lengths,
            k_batch, k_heads, head_size, v_batch, v_heads, value_size, others,
        )  # fmt: skip
        return self._plans.get(shapes) or self._make_plan(
            inputs.transposed() if is_heads_first else inputs, shapes
        )

    def describe(self, inputs: Inputs) -> tuple[Problem, Block | None]:
        """Check the shapes. Return the call's description, and a block with all that it sees."""
        options, is_packed = self.options, "cu_seqlens_q" in self._given
        shapes = tuple([x if x is None else x.shape for x in inputs])
        check_qkv_shapes(inputs.q.shape, inputs.k.shape, inputs.v.shape)
        (batch, queries, heads, head_size), (_, keys, kv_heads, value_size) = (
            inputs.q.shape,
            inputs.v.shape,
        )
        whole = sum(options.query_lengths), sum(options.key_lengths)
        if options.mesh:
            queries, keys = whole
        elif options.query_lengths and (queries, keys) != whole:
            raise ValueError(
                f"q and k have lengths {queries} and {keys}, but `sharding` gives its rank "
                f"{whole[0]} and {whole[1]}. Make the shards with `sharding.split`."
            )
        check_other_shapes(shapes, (batch, heads, queries, keys), options.block_size)
        if options.exact_tokens and options.exact_tokens[1] > max(queries, keys):
            raise ValueError(
                f"exact_tokens is {options.exact_tokens}, but there are {queries} queries and "
                f"{keys} keys. Pass positions in the whole sequence."
            )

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
        if options.sparsity and visible:
            problem = self._as_sparse(problem, fewest_pairs(problem, visible, _sequences(inputs)))
        return problem, visible

    def _as_sparse(self, dense: Problem, pairs: int) -> Problem:
        """The router's mask is a block mask. `auto` leaves the call dense where that is faster."""
        sparse = replaced(dense, features=dense.features | {"block_mask"}, needs_lse=True)
        if self._backend_name != "auto":
            return sparse
        if not sparsity_gains(dense, pairs, self.options.sparsity):
            inform_once("auto ignores sparsity in calls that are too small to gain by it")
        elif (name := registry.choose("auto", sparse).name) == "reference":
            inform_once(
                f"auto ignores sparsity on {dense.device}, where only {name} can skip blocks"
            )
        else:
            return sparse
        return dense

    def _make_plan(self, inputs: Inputs, shapes: Any) -> Plan:
        options, mesh, (problem, visible) = self.options, self._mesh, self.describe(inputs)
        if options.sparsity and "block_mask" in problem.features:
            options = options._replace(block_size=(BLOCK, BLOCK))
        elif options.sparsity:
            options = options._replace(sparsity=0.0)
        size_class = registry.size_class(self._backend_name, problem)
        known = self._backends.get(size_class)
        backend = known or self._choose(problem)
        dtype = quantized_dtype(options, problem, visible, _sequences(inputs), backend)
        reads_8_bits = dtype is not None and backend.reads(dtype, problem)
        if mesh.size > 1 and (fault := self._shard_fault(problem, inputs)):
            raise fault
        given = self._given.keys()
        plan = make_plan(options, mesh, problem, visible, backend, given, dtype, reads_8_bits)
        if mesh.size > 1:
            fields = self._common_fields(options, problem, inputs, dtype)
            operations = ["attention", "the backward of attention"]
            operations.append("the backward of attention, from tensors that its forward kept")
            plan.headers = tuple(mesh.header({"operation": x, **fields}) for x in operations)
        # No kernel can be probed during a capture, so a choice made there may not be the best.
        if known or not is_capturing(problem.device):
            self._backends.keep(size_class, backend)
            self._plans.keep(shapes, plan)
        return plan

    def _choose(self, problem: Problem) -> Backend:
        backend = registry.choose(self.options.backend, problem)
        if self._backend_name == "auto":
            needs = "".join(f", {feature}" for feature in sorted(problem.features))
            kind = f"{problem.dtype} on {problem.device}, head size {problem.head_size}{needs}"
            inform_once(f"auto chose {backend.name} for {kind}")
        return backend

    def _shard_fault(self, problem: Problem, inputs: Inputs) -> ValueError | None:
        mesh, q, k = self._mesh, inputs.q.shape[1], inputs.k.shape[1]
        of_q, of_k = (count(side[mesh.rank]) for side in shards_of(self.options, problem, mesh))
        return shard_fault("q", q, of_q, mesh) or shard_fault("k", k, of_k, mesh)

    def _common_fields(
        self, options: Options, problem: Problem, inputs: Inputs, sent: Any
    ) -> dict[str, Any]:
        """What the ranks must agree on. With unlike GPUs, `auto` may give them unlike backends."""
        fields = {**options._asdict(), **vars(problem)}
        fields |= {"device": problem.device.type, "the 8-bit dtype": sent}
        for name, x in zip(Inputs._fields[3:], inputs[3:], strict=True):
            fields[name] = None if x is None else (list(x.shape), x.dtype)
        for local in ("mesh", "memory_order", "features"):
            del fields[local]
        return fields


_prepared = functools.lru_cache(maxsize=1024)(PreparedCall)


def _sequences(inputs: Inputs) -> int | None:
    return None if inputs.cu_seqlens_q is None else len(inputs.cu_seqlens_q) - 1


def _most_open_keys(given: dict[str, Kind], options: Options, backend: str) -> tuple[float, float]:
    """Up to how many keys Note [Open key length] holds: with any queries, and with one."""
    if (
        not given.keys() <= {"q", "k", "v", "key_mask", "q_descale", "k_descale", "v_descale"}
        or options.dropout_p
        or options.query_lengths
        or options.requires_grad
        or options.quantize
        or options.sparsity
        or not registry.is_built_in(backend)  # Another may want to judge each length.
    ):
        return 0, 0
    left, right = options.reach
    if left is right is None:
        return math.inf, math.inf
    return 0, 0 if options.top_left else math.inf if left is None else left + 1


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
        "block_mask": "keep" in given,
        "mask_mod": "partial_blocks" in given,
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
            mask_dtype=given["mask"].dtype if "mask" in given else None,
            packed_band=packed_band,
            packed_alike=is_packed and options.shared_cu_seqlens,
            needs_lse=options.keeps_lse or merges,
            ring_degree=options.ring_degree,
            rotate_method=options.rotate_method,
            eager_training=options.eager_training,
            **dict.fromkeys(sizes, 0),
        )
        for hidden in (None, "causal", "window")
    }
