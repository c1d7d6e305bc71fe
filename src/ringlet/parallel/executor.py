"""The one forward and backward for every backend and strategy.

    scatter heads (Ulysses)  ->  for each block of keys (ring): compute, merge  ->  gather heads

A degree of 1 makes its stage do nothing.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..memory import conform, is_capturing, take, wide
from ..packing import check_offsets
from ..problem import Inputs, Options, output_dtype, specs_of
from . import lean, rotation
from .exchange import gather_heads, pack, scatter_heads, unpack
from .narrow import Reader, narrowed
from .partials import Merge, Sum
from .pieces import Pieces
from .setup import Setup, prepare


def forward(inputs: Inputs, options: Options) -> tuple[Tensor, Tensor | None]:
    """This rank's output, and its LSE if that is returned or needed for backward."""
    setup = prepare(specs_of(inputs), options)
    q, k, v = inputs[:3]
    dtype = output_dtype(q)
    lse: Any
    needs_lse = options.return_lse or options.requires_grad
    if setup.only_call is not None:
        out, lse = setup.backend.forward(q, k, v, setup.only_call)
    else:
        if setup.groups:
            packed = lean.pack(inputs[:3], setup.team.ulysses.size, len(setup.groups))
            received, lse_by_group = attend_packed(setup, inputs, packed)
            out = lean.unpack(received, v.shape[3], options.memory_order)
            lse = torch.cat(lse_by_group, 1) if needs_lse else None
        else:
            _check_packing(setup, inputs)
            if setup.narrow:
                q, k, v = narrowed(setup, inputs)
            [q], [k, v] = _scatter(setup, [q], [k, v])
            out, lse = _attend(setup, inputs, q, k, v)
            [out], _ = _gather(setup, [out], [], dtype)
        if needs_lse:
            [by_token], _ = _gather(setup, [_by_token(lse)], [], wide(dtype))
            lse = by_token.squeeze(3).transpose(1, 2)
    lse = lse.to(wide(dtype)).contiguous() if needs_lse else None
    return conform(out, options.memory_order, dtype), lse


def attend_packed(
    setup: Setup, inputs: Inputs, packed: list[Tensor]
) -> tuple[list[Tensor], list[Tensor]]:
    """Each group's output as it arrives, and its LSE before any exchange. Only `packed` is read."""
    _check_packing(setup, inputs)
    link, pool, problem = setup.team.ulysses, setup.plan.query_pool, setup.problem
    ranks, tokens, batch, features = packed[0].shape
    heads, kv_heads = (len(x[link.rank]) for x in (setup.groups[0].heads, setup.groups[0].kv_heads))
    shapes = [(heads, problem.head_size), (kv_heads, problem.head_size)]
    shapes.append((kv_heads, problem.value_size))

    def start(x: Tensor, sent: list[int], received: list[int]) -> Callable[[], Tensor]:
        row = batch * x.shape[-1]
        arguments = x.flatten(), [n * row for n in sent], [n * row for n in received]
        if len(packed) > 1:
            return link.start_all_to_all(*arguments)
        result = link.all_to_all(*arguments)  # On the compute stream, it spares two handovers.
        return lambda: result

    arrivals = [start(x, [tokens] * ranks, pool.counts) for x in packed]
    returns, lse_by_group = [], []
    for group in setup.groups:
        buffer = arrivals.pop(0)().view(sum(pool.counts), batch, features)
        out, lse = _attend(group, inputs, *unpack(take(buffer, 0, pool.arrange), shapes))
        out = take(pack([out], output_dtype(inputs.q)), 0, pool.restore)
        returns.append(start(out, pool.counts, [tokens] * ranks))
        lse_by_group.append(lse)
    shape = ranks, tokens, batch, heads * problem.value_size
    return [finish().view(shape) for finish in returns], lse_by_group


def _attend(setup: Setup, inputs: Inputs, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    merge = Merge(inputs.q, (*q.shape[:3], setup.problem.value_size))
    reader = Reader(setup, inputs, q)
    pieces = Pieces(setup, inputs, reader.q, offsets=reader.offsets)
    if setup.heads[setup.team.ulysses.rank]:  # If not, this rank's whole ring has none.
        for step, block in rotation.visit(setup.team, setup.plan, k, v):
            if step.pieces:
                pieces.forward(step, merge, *reader.read(step, block[0], block[1]))
        pieces.finish(merge)
    return merge.result()


def backward(
    dout: Tensor, dlse: Tensor | None, out: Tensor, lse: Tensor, inputs: Inputs, options: Options
) -> list[Tensor]:
    """The gradients of q, k and v, and this rank's share of the mask's if it needs one."""
    setup = prepare(specs_of(inputs), options)
    dtype = inputs.q.dtype
    if setup.only_call is not None and dlse is None:  # Then no row is empty.
        dq_dk_dv = setup.backend.backward(dout, *inputs[:3], out, lse, setup.only_call)
        return _as_results(dq_dk_dv, options, dtype)
    # Exchanging q, k and v again costs bytes, but spares keeping a second copy of each layer's.
    [q, dout, out], [k, v] = _scatter(setup, [inputs.q, dout, out], [inputs.k, inputs.v])
    statistics = [lse.nan_to_num(torch.nan, torch.inf, neginf=torch.inf)]
    if dlse is not None:
        statistics.append(dlse.masked_fill(lse == -torch.inf, 0))
    rows = [dout, out, *_scatter(setup, [_by_token(x) for x in statistics], [])[0]]

    mask, mask_grad = inputs.mask, None
    if mask is not None and options.mask_requires_grad:
        mask_grad = mask.new_zeros(mask.shape, dtype=wide(dtype))
    pieces, dq = Pieces(setup, inputs, q, mask_grad), Sum(q, q.shape)
    partial = setup.team.size > 1 or dlse is not None
    dk_dv = [k, v]  # right as they are for a rank with no heads
    if q.shape[2]:
        dk_dv = rotation.visit_for_gradients(
            setup.team,
            setup.plan,
            k,
            v,
            lambda step, k, v: pieces.backward(step, k, v, rows, dq, partial),
        )
    [dq_local], dk_dv = _gather(setup, [dq.total()], dk_dv, dtype)
    gradients = _as_results([dq_local, *dk_dv], options, dtype)
    if mask is not None and mask_grad is not None:
        gradients.append(mask_grad.to(mask.dtype))
    return gradients


def _as_results(gradients: Sequence[Tensor], options: Options, dtype: torch.dtype) -> list[Tensor]:
    """A custom op's results may not share memory, as dk and dv do after a ring."""
    conformed = [conform(x, options.memory_order, dtype) for x in gradients]
    return [x.clone() if x.storage_offset() else x for x in conformed]


def _by_token(statistic: Tensor) -> Tensor:
    return statistic.transpose(1, 2).unsqueeze(3)


Sides = tuple[list[Tensor], list[Tensor]]  # tensors shaped like q, and tensors shaped like k


def _scatter(setup: Setup, like_q: list[Tensor], like_k: list[Tensor]) -> Sides:
    return _exchange(setup, like_q, like_k, scatter_heads)


def _gather(setup: Setup, like_q: list[Tensor], like_k: list[Tensor], dtype: torch.dtype) -> Sides:
    move = functools.partial(gather_heads, memory_order=setup.options.memory_order, dtype=dtype)
    return _exchange(setup, like_q, like_k, move)


def _exchange(
    setup: Setup, like_q: list[Tensor], like_k: list[Tensor], move: Callable[..., list[Tensor]]
) -> Sides:
    link, plan = setup.team.ulysses, setup.plan
    if link.size == 1:
        return like_q, like_k
    heads, kv_heads = [setup.heads] * len(like_q), [setup.kv_heads] * len(like_k)
    if like_k and plan.query_pool != plan.key_pool:
        moved = move(link, plan.query_pool, like_q, heads)
        return moved, move(link, plan.key_pool, like_k, kv_heads)
    moved = move(link, plan.query_pool, like_q + like_k, heads + kv_heads)
    return moved[: len(like_q)], moved[len(like_q) :]


def _check_packing(setup: Setup, inputs: Inputs) -> None:
    if inputs.cu_seqlens_q is None or inputs.cu_seqlens_k is None:
        return
    q, problem = inputs.q, setup.problem
    may_read = q.is_cpu or not (setup.has_run or is_capturing(q.device))
    check_offsets("cu_seqlens_q", inputs.cu_seqlens_q, problem.queries, may_read)
    if not (setup.options.shared_cu_seqlens and problem.keys >= problem.queries):
        check_offsets("cu_seqlens_k", inputs.cu_seqlens_k, problem.keys, may_read)
    setup.has_run = True
