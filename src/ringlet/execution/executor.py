"""The one forward and backward, for every backend and strategy.

    quantize, route -> scatter heads (Ulysses) -> each step (ring): compute, merge -> gather heads

A stage that the plan doesn't need does nothing.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..common.host_time import replaced
from ..common.memory import conform, is_capturing, part, wide
from ..masks.varlen import check_offsets
from ..parallel import even_ulysses
from ..parallel.ulysses import gather_heads, scatter_heads
from . import blocks, transfers
from .in_step import in_step, put_off
from .inputs import Inputs
from .lse_gradient import backward_through_lse
from .lse_merge import Merge, Sum
from .plan import Plan
from .quantized import Dequantizer, quantize_qkv
from .routing import Routing, add_summaries, route


def forward(
    plan: Plan, inputs: Inputs, scattered: list[Tensor] | None = None
) -> tuple[Tensor, Tensor | None]:
    """This rank's output, and its LSE if that is returned or needed for backward.

    Note [Scattered tensors]
    Ulysses' backward needs q, k, v, the output and the LSE with this rank's heads, as the forward
    had them. If `scattered` is a list, it gains those five. Given to `backward`, they halve what
    that sends, at the cost of keeping a second copy of each.
    """
    if plan.has_tensor_options:
        _check_offsets(plan, inputs)
    if plan.headers:
        return in_step(plan, plan.headers[0], _forward, inputs, scattered)
    return _forward(plan, inputs, scattered)


def _forward(
    plan: Plan, inputs: Inputs, scattered: list[Tensor] | None
) -> tuple[Tensor, Tensor | None]:
    if plan.has_tensor_options:
        inputs = _with_common_seed(plan, inputs)
    q, k, v, centre = inputs[0], inputs[1], inputs[2], None
    if plan.quantized_dtype is not None:
        q, k, v, centre = quantize_qkv(plan, inputs)
    routing = route(plan, inputs, centre) if plan.options.sparsity else None
    if plan.mesh.ulysses.size == 1:
        out, lse = _attend(plan, inputs, routing, q, k, v)
    else:
        out, lse = _attend_under_ulysses(plan, inputs, routing, [q, k, v], scattered)
    if not plan.results_conform:
        out = conform(out, plan.options.memory_order, plan.out_dtype)
        lse = lse.to(wide(out.dtype)).contiguous() if plan.keeps_lse else lse
    return out, lse if plan.keeps_lse else None


def forward_packed(plan: Plan, inputs: Inputs, packed: list[Tensor]) -> list[Tensor]:
    """`forward`, from after even Ulysses' pack to before its unpack. q, k and v aren't read."""
    _check_offsets(plan, inputs)
    return in_step(plan, plan.headers[0], _forward_packed, inputs, packed)


def _forward_packed(plan: Plan, inputs: Inputs, packed: list[Tensor]) -> list[Tensor]:
    return _attend_by_groups(plan, _with_common_seed(plan, inputs), None, packed, False)[0]


def _attend(
    plan: Plan, inputs: Inputs, routing: Routing | None, q: Tensor, k: Tensor, v: Tensor
) -> tuple[Tensor, Tensor]:
    """Attention on this rank's heads, over the keys of its whole ring."""
    if routing:
        inputs = inputs._replace(keep=routing.keep)
    if plan.launcher:
        [only] = blocks.calls_of(plan, 0, inputs) if plan.has_tensor_options else plan.calls[0]
        try:
            call = only.call
            if plan.quantized_dtype:
                q, k, v, descales = Dequantizer(plan, inputs, q).operands(0, k, v)
                call = replaced(call, descales=descales)
            results = plan.launcher(q, k, v, call)
            if routing:
                add_summaries(plan, routing, q, *results)
            return results
        except Exception as error:
            put_off(plan.mesh, error)
            return _no_results(plan, q)
    heads, dequantizer = plan.heads[plan.mesh.ulysses.rank], Dequantizer(plan, inputs, q)
    offsets, sinks = dequantizer.offsets, None
    if inputs.sinks is not None:
        sinks = part(inputs.sinks, 0, heads).to(wide(plan.out_dtype))[:, None]
        sinks = sinks if offsets is None else sinks - offsets
    merge = Merge(inputs.q, (*q.shape[:3], plan.problem.value_size), sinks)
    if heads:  # If not, this rank's whole ring has none.
        for step, held in transfers.visit(plan, inputs, k, v):
            if held and (calls := blocks.calls_of(plan, step, inputs)):
                try:
                    blocks.forward(plan, calls, merge, *dequantizer.operands(step, *held))
                except Exception as error:
                    put_off(plan.mesh, error)
    out, lse = merge.result()
    if routing:
        try:
            add_summaries(plan, routing, q, out, lse)
        except Exception as error:
            put_off(plan.mesh, error)
    if plan.mesh.failure:
        return out.fill_(torch.nan), lse
    return out, lse if offsets is None else lse.add_(offsets)


def _no_results(plan: Plan, q: Tensor) -> tuple[Tensor, Tensor]:
    out = q.new_full((*q.shape[:3], plan.problem.value_size), torch.nan, dtype=plan.out_dtype)
    return out, out[..., 0].transpose(1, 2).to(wide(out.dtype))


def _attend_under_ulysses(
    plan: Plan,
    inputs: Inputs,
    routing: Routing | None,
    qkv: list[Tensor],
    scattered: list[Tensor] | None,
) -> tuple[Tensor, Any]:
    keeps = scattered is not None
    if plan.head_groups:
        packed = even_ulysses.pack(qkv, plan.mesh.ulysses.size, len(plan.head_groups))
        received, by_group = _attend_by_groups(plan, inputs, routing, packed, keeps)
        out = even_ulysses.unpack(received, qkv[2].shape[3], plan.options.memory_order)
        *of_heads, lse_by_group = zip(*by_group, strict=True)
        own = [x[0] if len(x) == 1 else torch.cat(x, 2) for x in of_heads]
        lse: Any = torch.cat(lse_by_group, 1) if plan.keeps_lse else None
    else:
        own = _scatter(plan, qkv[:1], qkv[1:])
        out, lse = _attend(plan, inputs, routing, *own)
        own = [*own, out] if keeps else []
        [out] = _gather(plan, [out], [], plan.out_dtype)
    if scattered is not None:  # As they would be if they were sent again
        scattered += [*own[:3], own[3].to(plan.out_dtype), lse.to(wide(plan.out_dtype))]
    if not plan.keeps_lse:
        return out, None
    return out, _by_head(_gather(plan, [_by_token(lse)], [], wide(plan.out_dtype))[0])


def _attend_by_groups(
    plan: Plan, inputs: Inputs, routing: Routing | None, packed: list[Tensor], keeps: bool
) -> tuple[list[Tensor], list[list[Tensor]]]:
    """Each group's output as it arrives, and its LSE before any exchange.

    If it `keeps` them, the group's q, k, v and output come before that LSE.
    """
    problem, first, by_group = plan.problem, plan.head_groups[0], []
    heads, kv_heads = len(first.heads[0]), len(first.kv_heads[0])
    shapes = [(heads, problem.head_size), (kv_heads, problem.head_size)]
    shapes.append((kv_heads, problem.value_size))

    def attend(group: int, qkv: list[Tensor]) -> Tensor:
        own = plan.head_groups[group]
        out, lse = _attend(own, inputs, routing and routing.of_heads(own), *qkv)
        by_group.append([*qkv, out, lse] if keeps else [lse])
        return out

    pool = plan.schedule.query_pool
    return even_ulysses.pipeline(plan.mesh.ulysses, pool, packed, shapes, attend), by_group


def backward(
    plan: Plan,
    dout: Tensor,
    dlse: Tensor | None,
    out: Tensor,
    lse: Tensor,
    inputs: Inputs,
    scattered: Sequence[Tensor] = (),
) -> list[Tensor]:
    """The gradients of q, k and v, and this rank's share of the mask's if it needs one."""
    if plan.headers:
        header = plan.headers[2 if scattered else 1]
        return in_step(plan, header, _backward, dout, dlse, out, lse, inputs, scattered)
    return _backward(plan, dout, dlse, out, lse, inputs, scattered)


def _backward(
    plan: Plan,
    dout: Tensor,
    dlse: Tensor | None,
    out: Tensor,
    lse: Tensor,
    inputs: Inputs,
    scattered: Sequence[Tensor] = (),
) -> list[Tensor]:
    if dlse is not None:

        def without_dlse(dout: Tensor, out: Tensor, v: Tensor) -> list[Tensor]:
            return _backward(plan, dout, None, out, lse, inputs._replace(v=v))

        return backward_through_lse(without_dlse, dout, dlse, out, lse, inputs.v)

    inputs, (q, k, v, mask), mask_grad = _with_common_seed(plan, inputs), inputs[:4], None
    if mask is not None and plan.options.mask_requires_grad:
        mask_grad = mask.new_zeros(mask.shape, dtype=wide(q.dtype))
    if scattered:  # See Note [Scattered tensors].
        (q, k, v, out, lse), [dout] = scattered, _scatter(plan, [dout], [])
    elif plan.mesh.ulysses.size > 1:
        q, dout, out, k, v = _scatter(plan, [q, dout, out], [k, v])
        lse = _by_head(_scatter(plan, [_by_token(lse)], [])[0])
    if plan.may_have_empty_rows:  # Backends take +inf for those, which makes their weights 0.
        lse = lse.nan_to_num(torch.nan, torch.inf, neginf=torch.inf)
    gradients = _differentiate(plan, inputs, [dout, q, out, lse], k, v, mask_grad)
    if plan.mesh.ulysses.size > 1:
        gradients = _gather(plan, gradients[:1], gradients[1:], plan.out_dtype)
    results = [conform(x, plan.options.memory_order, plan.out_dtype) for x in gradients]
    return results if mask is None or mask_grad is None else [*results, mask_grad.to(mask.dtype)]


def _differentiate(
    plan: Plan, inputs: Inputs, rows: list[Tensor], k: Tensor, v: Tensor, mask_grad: Tensor | None
) -> Sequence[Tensor]:
    """dq, dk and dv of this rank's heads. `rows` is dout, q, out and the LSE."""
    dout, q, out, lse = rows
    if plan.is_one_block and not plan.sums_gradients:
        call = blocks.calls_of(plan, 0, inputs, mask_grad)[0].call
        try:
            return plan.backend.backward(dout, q, k, v, out, lse, call)
        except Exception as error:
            put_off(plan.mesh, error)
            return [torch.full_like(x, torch.nan) for x in (q, k, v)]
    dq = Sum(q, q.shape)

    def of_step(step: int, k: Tensor, v: Tensor) -> list[Tensor]:
        calls = blocks.calls_of(plan, step, inputs, mask_grad)
        try:
            return blocks.backward(plan, calls, dq, rows, k, v)
        except Exception as error:
            put_off(plan.mesh, error)
            return [torch.full_like(x, torch.nan) for x in (k, v)]

    if not q.shape[2]:  # Then this rank's whole ring has no heads.
        return dq.total(), torch.zeros_like(k), torch.zeros_like(v)
    dk, dv = transfers.visit_for_gradients(plan, inputs, k, v, of_step)
    return dq.total().fill_(torch.nan) if plan.mesh.failure else dq.total(), dk, dv


def _by_token(lse: Tensor) -> Tensor:
    return lse.transpose(1, 2).unsqueeze(3)


def _by_head(lse: Tensor) -> Tensor:
    return lse.squeeze(3).transpose(1, 2)


def _scatter(plan: Plan, like_q: Sequence[Tensor], like_k: Sequence[Tensor]) -> list[Tensor]:
    return _exchange(plan, like_q, like_k, scatter_heads)


def _gather(
    plan: Plan, like_q: Sequence[Tensor], like_k: Sequence[Tensor], dtype: torch.dtype
) -> list[Tensor]:
    move = functools.partial(gather_heads, memory_order=plan.options.memory_order, dtype=dtype)
    return _exchange(plan, like_q, like_k, move)


def _exchange(
    plan: Plan,
    like_q: Sequence[Tensor],
    like_k: Sequence[Tensor],
    move: Callable[..., list[Tensor]],
) -> list[Tensor]:
    """In one all-to-all, unless queries and keys are sharded differently."""
    ulysses, (query_pool, key_pool, *_) = plan.mesh.ulysses, plan.schedule
    heads, kv_heads = [plan.heads] * len(like_q), [plan.kv_heads] * len(like_k)
    if like_k and query_pool != key_pool:
        return move(ulysses, query_pool, like_q, heads) + move(ulysses, key_pool, like_k, kv_heads)
    return move(ulysses, query_pool, [*like_q, *like_k], heads + kv_heads)


def _with_common_seed(plan: Plan, inputs: Inputs) -> Inputs:
    if inputs.seed is None or plan.mesh.size == 1:
        return inputs
    return inputs._replace(seed=plan.mesh.gather_all(inputs.seed)[0])


def _check_offsets(plan: Plan, inputs: Inputs) -> None:
    if inputs.cu_seqlens_q is None or inputs.cu_seqlens_k is None:
        return
    q, problem = inputs.q, plan.problem
    may_read = q.is_cpu or not (plan.has_read_offsets or is_capturing(q.device))
    try:
        check_offsets("cu_seqlens_q", inputs.cu_seqlens_q, problem.queries, may_read)
        if not (plan.options.shared_cu_seqlens and problem.keys >= problem.queries):
            check_offsets("cu_seqlens_k", inputs.cu_seqlens_k, problem.keys, may_read)
    except ValueError as error:
        plan.mesh.refuse(error)
        raise
    plan.has_read_offsets = True
