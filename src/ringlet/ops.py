"""The executor as a pair of custom ops, for autograd and `torch.compile`.

The whole call is one op, collectives included. The compiler then never traces planning or backend
selection, and one graph serves every length.
"""

from typing import Any

import torch
from torch import Tensor

from . import memory
from .parallel import executor
from .problem import Inputs, Options, output_dtype

_SCHEMA_TYPES: dict[Any, str] = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    bool: "bool",
    int: "int",
    float: "float",
    float | None: "float?",
    int | None: "SymInt?",
    str: "str",
    tuple[int, ...]: "SymInt[]",
}
_ARGUMENTS = ", ".join(
    f"{_SCHEMA_TYPES[kind]} {name}"
    for name, kind in (Inputs.__annotations__ | Options.__annotations__).items()
)
_INPUTS = len(Inputs._fields)


def _regroup(arguments: tuple[Any, ...]) -> tuple[Inputs, Options]:
    options = (tuple(x) if isinstance(x, list) else x for x in arguments[_INPUTS:])
    return Inputs._make(arguments[:_INPUTS]), Options._make(options)


def _no_lse(q: Tensor) -> Tensor:
    return q.new_empty(0, dtype=memory.wide(q.dtype))


@torch.library.custom_op(
    "ringlet::attention", mutates_args=(), schema=f"({_ARGUMENTS}) -> (Tensor, Tensor)"
)
def attention_op(*arguments: Any) -> tuple[Tensor, Tensor]:
    out, lse = executor.forward(*_regroup(arguments))
    return out, _no_lse(out) if lse is None else lse


@torch.library.custom_op(
    "ringlet::attention_backward",
    mutates_args=(),
    schema=f"(Tensor dout, Tensor? dlse, Tensor out, Tensor lse, {_ARGUMENTS}) -> Tensor[]",
)
def attention_backward_op(
    dout: Tensor, dlse: Tensor | None, out: Tensor, lse: Tensor, *arguments: Any
) -> list[Tensor]:
    return executor.backward(dout, dlse, out, lse, *_regroup(arguments))


@attention_op.register_fake
def _(*arguments: Any) -> tuple[Tensor, Tensor]:
    (q, _, v, *_), options = _regroup(arguments)
    batch, queries, heads, _ = q.shape
    out = memory.empty(
        q, (batch, queries, heads, v.shape[3]), options.memory_order, output_dtype(q)
    )
    if options.return_lse or options.requires_grad:
        return out, q.new_empty((batch, heads, queries), dtype=memory.wide(q.dtype))
    return out, _no_lse(q)


@attention_backward_op.register_fake
def _(dout: Tensor, dlse: Tensor | None, out: Tensor, lse: Tensor, *arguments: Any) -> list[Tensor]:
    (q, k, v, mask, *_), options = _regroup(arguments)
    gradients = [memory.empty(x, x.shape, options.memory_order, x.dtype) for x in (q, k, v)]
    if mask is not None and options.mask_requires_grad:
        gradients.append(mask.new_empty(mask.shape))
    return gradients


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:_INPUTS])
    ctx.options = _regroup(inputs)[1]
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Any, ...]:
    out, lse, *tensors = ctx.saved_tensors
    inputs, options = Inputs._make(tensors), ctx.options
    dout = torch.zeros_like(out) if dout is None else dout
    dlse = dlse if options.return_lse else None
    computed = attention_backward_op(dout, dlse, out, lse, *inputs, *options)
    gradients: dict[str, Tensor] = dict(zip(("q", "k", "v", "mask"), computed, strict=False))
    if inputs.sinks is not None:
        # A sink is a key whose value is 0, so its score's gradient is its weight times this.
        pull = -(dout.to(lse.dtype) * out).sum(3).transpose(1, 2) + (0 if dlse is None else dlse)
        weights = (inputs.sinks[:, None] - lse).exp().where(lse > -torch.inf, 0)
        gradients["sinks"] = (weights * pull).sum((0, 2)).to(inputs.sinks.dtype)
    return tuple(gradients.get(name) for name in Inputs._fields + Options._fields)


attention_op.register_autograd(_differentiate, setup_context=_save)
