"""Running one step's blocks on a backend, with the tensors among the options cut to each block."""

from typing import Any

import torch
from torch import Tensor

from ..backends.contract import MergingBackend
from ..common.host_time import replaced
from ..common.memory import broadcast_part, is_capturing, part, take
from ..kernels.common.call import Descales
from ..kernels.common.dropout import Dropout, threshold_for
from ..masks.block_sparse import BlockSparseMask, PartialBlocks, blocks_of_runs
from ..masks.varlen import Packing, read_sequences
from .inputs import Inputs
from .lse_merge import Merge, Sum
from .plan import BlockCall, Plan, block_call


def calls_of(
    plan: Plan, step: int, inputs: Inputs, mask_grad: Tensor | None = None
) -> list[BlockCall]:
    """The step's kernel calls, complete with this run's masks, packing and seed.

    The router's `keep` has only the plan's own heads, where a user's has them all.
    """
    if not plan.has_tensor_options:
        return plan.calls[step]
    key_runs, heads = plan.schedule.steps[step].keys, plan.heads[plan.mesh.ulysses.rank]
    key_mask, calls = inputs.key_mask, []
    cuts_keys = plan.mesh.size > 1 or not plan.is_one_block  # See Note [Open key length].
    if key_mask is not None:
        key_mask = take(key_mask, 1, key_runs) if cuts_keys else key_mask
        key_mask = key_mask.expand(plan.problem.batch, -1) if len(key_mask) == 1 else key_mask
    for each in _listed(plan, step, inputs):
        call = each.call
        fields: dict[str, Any] = {"packing": _packing_of(plan, step, each, inputs)}
        if key_mask is not None:
            fields["key_mask"] = part(key_mask, 1, each.keys) if cuts_keys else key_mask
        if inputs.seed is not None:
            fields["dropout"] = Dropout(inputs.seed, threshold_for(plan.options.dropout_p))
        if inputs.keep is not None:
            sizes: Any = plan.options.block_size
            keep = inputs.keep if plan.options.sparsity else broadcast_part(inputs.keep, 1, heads)
            if each.is_table:
                keep = blocks_of_runs(keep, 2, plan.schedule.query_pool.runs, sizes[0])
                keep = blocks_of_runs(keep, 3, key_runs, sizes[1])
            fields["block_mask"] = BlockSparseMask(keep, sizes)
        if inputs.partial_index is not None and inputs.partial_blocks is not None:
            fields["partial_blocks"] = PartialBlocks(
                broadcast_part(inputs.partial_index, 1, heads),
                broadcast_part(inputs.partial_blocks, 2, heads),
            )
        for name, mask in (("mask", inputs.mask), ("mask_grad", mask_grad)):
            if mask is not None:
                queries = range(call.first_query, call.first_query + len(each.queries))
                keys = range(call.first_key, call.first_key + len(each.keys))
                for dim, indices in enumerate([heads, queries, keys], 1):
                    mask = broadcast_part(mask, dim, indices)
                fields[name] = mask
        calls.append(BlockCall(each.queries, each.keys, replaced(call, **fields), each.is_table))
    return calls


def _listed(plan: Plan, step: int, inputs: Inputs) -> list[BlockCall]:
    """The plan's calls, but see Note [Late blocks]."""
    planned, list_blocks = plan.calls[step], plan.schedule.steps[step].list_blocks
    if not (list_blocks and planned) or inputs.cu_seqlens_q is None or inputs.cu_seqlens_k is None:
        return planned
    keys_of = None  # A graph is replayed on other offsets, so it needs every block.
    if not is_capturing(plan.problem.device):
        keys_of = read_sequences(inputs.cu_seqlens_q, inputs.cu_seqlens_k)
    common = replaced(planned[0].call, partial=True)
    return [block_call(each, common) for each in list_blocks(keys_of)]


def whole_packing(plan: Plan, inputs: Inputs) -> Packing:
    """The call's sequences and its band, in global positions."""
    problem, offsets = plan.problem, (inputs.cu_seqlens_q, inputs.cu_seqlens_k)
    longest = problem.queries + problem.keys  # so that a window fits in int32
    left, right = (side and min(side, longest) for side in plan.options.reach)
    if offsets[0] is None or offsets[1] is None:
        # An unpacked band is one sequence. Its offsets are made on the device, for CUDA graphs.
        ends = torch.arange(2, device=problem.device, dtype=torch.int32)
        keys = problem.queries if plan.options.top_left else problem.keys
        return Packing(ends * problem.queries, ends * keys, left, right)
    return Packing(offsets[0], offsets[1], left, right)


def _packing_of(plan: Plan, step: int, block: BlockCall, inputs: Inputs) -> Packing | None:
    if inputs.cu_seqlens_q is None and not (block.is_table and plan.options.reach != (None, None)):
        return None
    whole, call = whole_packing(plan, inputs), block.call
    if block.is_table:
        query_runs, key_runs = plan.schedule.query_pool.runs, plan.schedule.steps[step].keys
        return replaced(whole, query_runs=query_runs, key_runs=key_runs)
    if not plan.problem.packed_alike:
        return whole
    # The band is then the block's too: a side that hides nothing is open.
    left, right = None if call.lo is None else whole.left, None if call.hi is None else whole.right
    return replaced(whole, left=left, right=right)


def forward(
    plan: Plan,
    calls: list[BlockCall],
    merge: Merge,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    descales: Descales | None,
) -> None:
    """Merge the blocks' results into `merge`: in the kernel's epilogue, if the backend can."""
    backend = plan.backend
    for queries, keys, call, _ in calls:
        tensors = part(q, 1, queries), part(k, 1, keys), part(v, 1, keys)
        if descales is not None:
            parts = map(part, descales, (1, 1, 1), (queries, queries, keys))
            call = replaced(call, descales=Descales._make(parts))
        if not isinstance(backend, MergingBackend):
            merge.add(queries, *backend.forward(*tensors, call))
        elif not merge.covers(queries):
            backend.forward_onto(*tensors, call, *merge.rows(queries))
        elif merge.sinks is not None:
            merge.add(queries, *backend.forward_with_sinks(*tensors, call, merge.sinks))
            merge.sinks = None
        else:
            merge.add(queries, *backend.forward(*tensors, call))


def backward(
    plan: Plan, calls: list[BlockCall], dq: Sum, rows: list[Tensor], k: Tensor, v: Tensor
) -> list[Tensor]:
    """Add to `dq`, and return the step's dk and dv. `rows` is dout, q, out and the LSE."""
    dk, dv = Sum(k, k.shape), Sum(v, v.shape)
    for queries, keys, call, _ in calls:
        dout, q, out = (part(x, 1, queries) for x in rows[:3])
        tensors = dout, q, part(k, 1, keys), part(v, 1, keys), out, part(rows[3], 2, queries)
        if plan.sums_gradients:
            # A ring sends gradients beside its last step too.
            call = replaced(call, partial=True, spare_multiprocessors=plan.spare_sms_in_ring)
        gradients = plan.backend.backward(*tensors, call)
        dq.add(queries, gradients[0])
        dk.add(keys, gradients[1])
        dv.add(keys, gradients[2])
    return [dk.total(), dv.total()]
