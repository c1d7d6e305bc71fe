"""The shell for `torch.compile`, other tracers and tensor subclasses: the call as a custom op.

The whole call is one op, collectives included. The compiler then never traces planning or backend
selection, and one graph serves every length.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from ..common import memory
from ..common.derivatives import refuse_second_derivative
from ..execution import executor
from ..execution.inputs import Inputs, Options, output_dtype
from ..execution.overlap import head_groups
from ..execution.plan import Plan
from ..parallel import even_ulysses
from ..parallel.mesh import MESHES
from .default_backend import backend_of_block, histories
from .gradients import input_gradients, save
from .prepared import prepare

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


def is_traced() -> bool:
    """Whether something records or intercepts torch's ops, and so wouldn't see a bare kernel."""
    return (
        torch.compiler.is_compiling()
        or is_in_torch_dispatch_mode()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
    )


def attend(inputs: Inputs, options: Options) -> tuple[Tensor, Tensor | None]:
    """Even Ulysses packs and unpacks outside the op, where the compiler can fuse that."""
    (q, k, v, *others), groups = inputs, 0
    infers = options.mesh and not options.keeps_lse and q.dtype == k.dtype == v.dtype
    if infers and not options.sparsity and torch.compiler.is_compiling():
        groups = _groups_to_pack(q, k, v, options)
    if not groups:
        return _attention_op(*inputs, *options)
    sizes = [q.shape[2], k.shape[2], q.shape[3], k.shape[3], v.shape[3]]
    packed = even_ulysses.pack([q, k, v], MESHES[options.mesh].ulysses.size, groups)
    received = _packed_op(packed, sizes, *others, *options)
    return even_ulysses.unpack(received, sizes[4], options.memory_order), None


def _groups_to_pack(q: Tensor, k: Tensor, v: Tensor, options: Options) -> int:
    """The best number follows from the sizes, and a graph for any size mustn't depend on it.

    Such a graph packs one group, which the op divides if the plan has more.
    """
    from torch.fx.experimental.symbolic_shapes import has_static_value  # It imports SymPy.

    mesh, shapes = MESHES[options.mesh], [q.shape, k.shape, v.shape]
    if all([has_static_value(n) for n in (q.shape[0], *options.query_lengths)]):
        return head_groups(mesh, shapes, q.dtype, options)
    if (
        options.query_lengths != options.key_lengths
        or not q.shape[:2] == k.shape[:2] == v.shape[:2]
    ):
        return 0
    one_token = options._replace(query_lengths=(1,), key_lengths=(1,))
    return min(head_groups(mesh, [(1, 1, *x[2:]) for x in shapes], q.dtype, one_token), 1)


def backward_op(
    dout: Tensor, dlse: Tensor | None, out: Tensor, lse: Tensor, inputs: Inputs, options: Options
) -> list[Tensor]:
    return _attention_backward_op(dout, dlse, out, lse, *inputs, *options)


def _regroup(arguments: tuple[Any, ...]) -> tuple[Inputs, Options]:
    options = (tuple(x) if isinstance(x, list) else x for x in arguments[_INPUTS:])
    return Inputs._make(arguments[:_INPUTS]), Options._make(options)


def _planned(arguments: tuple[Any, ...]) -> tuple[Plan, Inputs]:
    inputs, options = _regroup(arguments)
    if histories and options.backend == "auto" and torch._C._current_graph_task_id() != -1:
        # The compiler has read the default of the backward's thread: see Note [Recomputation].
        options = options._replace(backend=backend_of_block() or "auto")
    try:
        return prepare(inputs, options).plan(inputs), inputs
    except Exception as error:
        MESHES[options.mesh].refuse(error)
        raise


def _no_lse(q: Tensor) -> Tensor:
    return q.new_empty(0, dtype=memory.wide(q.dtype))


@torch.library.custom_op(
    "ringlet::attention", mutates_args=(), schema=f"({_ARGUMENTS}) -> (Tensor, Tensor)"
)
def _attention_op(*arguments: Any) -> tuple[Tensor, Tensor]:
    out, lse = executor.forward(*_planned(arguments))
    return out, _no_lse(out) if lse is None else lse


@torch.library.custom_op(
    "ringlet::attention_backward",
    mutates_args=(),
    schema=f"(Tensor dout, Tensor? dlse, Tensor out, Tensor lse, {_ARGUMENTS}) -> Tensor[]",
)
def _attention_backward_op(
    dout: Tensor, dlse: Tensor | None, out: Tensor, lse: Tensor, *arguments: Any
) -> list[Tensor]:
    plan, inputs = _planned(arguments)
    gradients = executor.backward(plan, dout, dlse, out, lse, inputs)
    # An op's results may not share memory, as dk and dv do after a ring.
    return [x.clone() if x.storage_offset() else x for x in gradients]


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
    plan, inputs = _planned((*stand_ins, *arguments))
    if (groups := len(plan.head_groups)) == len(packed):
        return executor.forward_packed(plan, inputs, packed)
    [whole] = packed
    widths = [count // len(whole) * size for count, size in shapes]
    packed = even_ulysses.in_groups(whole, widths, groups)
    return [torch.cat(executor.forward_packed(plan, inputs, packed), 3)]


@_packed_op.register_fake
def _(packed: list[Tensor], sizes: list[int], *arguments: Any) -> list[Tensor]:
    features = sizes[0] // len(packed[0]) // len(packed) * sizes[4]
    return [x.new_empty((*x.shape[:3], features)) for x in packed]


@_attention_op.register_fake
def _(*arguments: Any) -> tuple[Tensor, Tensor]:
    (q, _, v, *_), options = _regroup(arguments)
    batch, queries, heads, _ = q.shape
    out = memory.empty(
        q, (batch, queries, heads, v.shape[3]), options.memory_order, output_dtype(q.dtype)
    )
    if options.keeps_lse:
        return out, q.new_empty((batch, heads, queries), dtype=memory.wide(q.dtype))
    return out, _no_lse(q)


@_attention_backward_op.register_fake
def _(dout: Tensor, dlse: Tensor | None, out: Tensor, lse: Tensor, *arguments: Any) -> list[Tensor]:
    (q, k, v, mask, *_), options = _regroup(arguments)
    gradients = [memory.empty(x, x.shape, options.memory_order, x.dtype) for x in (q, k, v)]
    if mask is not None and options.mask_requires_grad:
        gradients.append(mask.new_empty(mask.shape))
    return gradients


def _one_by_one(op: Any, info: Any, dims: Any, *arguments: Any) -> Any:
    """The rule for `vmap`. torch's own loop warns, and takes no op that returns a list."""

    def slice_of(index: int) -> list[Any]:
        pairs = zip(arguments, dims, strict=True)
        return [x.select(dim, index) if isinstance(dim, int) else x for x, dim in pairs]

    results = [op(*slice_of(index)) for index in range(info.batch_size)]
    stacked = type(results[0])(map(torch.stack, zip(*results, strict=True)))
    return stacked, type(stacked)([0] * len(stacked))


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    save(ctx, _regroup(inputs)[1], inputs[:_INPUTS], output)


def _differentiate(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Any, ...]:
    return *input_gradients(ctx, dout, dlse, backward_op), *[None] * len(Options._fields)


_attention_op.register_autograd(_differentiate, setup_context=_save)
_attention_backward_op.register_autograd(refuse_second_derivative)
for _op in (_attention_op, _attention_backward_op):
    _op.register_vmap(functools.partial(_one_by_one, _op))
