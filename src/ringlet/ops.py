"""The executor as custom ops, for autograd and `torch.compile`.

The whole call is one op, collectives included. The compiler then never traces planning or backend
selection, and one graph serves every length.
"""

from typing import Any

import torch
from torch import Tensor

from . import memory
from .parallel import executor, lean
from .parallel.team import TEAMS
from .problem import Inputs, Options, output_dtype, specs_of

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


@torch.library.custom_op(
    "ringlet::attention_packed",
    mutates_args=(),
    schema=f"(Tensor[] packed, SymInt[] sizes, {_ARGUMENTS.split(', ', 3)[3]}) -> Tensor[]",
)
def _packed_op(packed: list[Tensor], sizes: list[int], *arguments: Any) -> list[Tensor]:
    heads, kv_heads, head_size, key_size, value_size = sizes
    _, tokens, batch, _ = packed[0].shape
    shapes = (heads, head_size), (kv_heads, key_size), (kv_heads, value_size)
    stand_ins = [packed[0].new_empty(()).expand(batch, tokens, *shape) for shape in shapes]
    inputs, options = _regroup((*stand_ins, *arguments))
    return executor.attend_packed(executor.prepare(specs_of(inputs), options), inputs, packed)[0]


@_packed_op.register_fake
def _(packed: list[Tensor], sizes: list[int], *arguments: Any) -> list[Tensor]:
    features = sizes[0] // len(packed[0]) // len(packed) * sizes[4]
    return [x.new_empty((*x.shape[:3], features)) for x in packed]


def traced_ulysses(inputs: Inputs, options: Options) -> Tensor | None:
    """The output, with the pack and unpack left outside the op; or None if they can't be."""
    (q, k, v, *others), team = inputs, TEAMS[options.team]
    if options.requires_grad or options.return_lse or not q.dtype == k.dtype == v.dtype:
        return None
    if not (groups := lean.head_groups(team, [q.shape, k.shape, v.shape], q.dtype, options)):
        return None
    sizes = [q.shape[2], k.shape[2], q.shape[3], k.shape[3], v.shape[3]]
    packed = lean.pack([q, k, v], team.ulysses.size, groups)
    return lean.unpack(_packed_op(packed, sizes, *others, *options), sizes[4], options.memory_order)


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
