"""The public calls."""

import inspect
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ..backends import registry
from ..backends.contract import Backend
from ..backends.problem import Problem
from ..backends.registry import Explanation
from ..common.derivatives import refuse_tangent
from ..common.memory import swap_layout
from ..execution import executor
from ..execution.inputs import Inputs, Options
from ..masks.block_sparse import BlockSparseMask
from ..parallel.sharding import Sharding
from . import custom_ops, transforms
from .arguments import Settings, as_inputs, autocast, parse_options, split_mask
from .autograd import EagerAttention
from .custom_ops import is_traced
from .kept import current
from .prepared import find_prepared_call, forget_prepared_calls, prepare

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask
else:
    BlockMask = Any  # for `typing.get_type_hints`, since that import takes seconds


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    layout: str = "bshd",
    scale: float | None = None,
    causal: bool = False,
    window: tuple[int | None, int | None] | None = None,
    key_mask: Tensor | None = None,
    mask: "Tensor | BlockSparseMask | BlockMask | None" = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    dropout_p: float = 0.0,
    seed: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    quantize: bool | str = False,
    sparsity: float = 0.0,
    exact_tokens: tuple[int, int] | None = None,
    deterministic: bool = False,
    return_lse: bool = False,
    backend: str = "auto",
    sharding: Sharding | tuple[Sharding, Sharding] | None = None,
) -> Any:
    """softmax(q k^T * scale) v. Every option is honoured or refused, never dropped.

    Args:
        q, k, v: k and v may have any divisor of q's heads, and v may have its own head size.
        layout: "bshd", "bhsd", "sbhd", or "thd" for packed sequences. The output has the same.
        scale: By default, 1 / sqrt(head size).
        causal: Aligned at the bottom right: the last query sees every key.
        window: The (left, right) keys that a query sees beside its own. None or -1 is open.
        key_mask: bool [batch, keys], True where visible.
        mask: bool (True where visible) or additive; broadcasts to [batch, heads, queries, keys].
            Or a `BlockSparseMask` or FlexAttention's `BlockMask`, whose hidden blocks cost no time.
        cu_seqlens_q, cu_seqlens_k: The running totals of packed lengths, from 0. Those of the keys
            default to the queries'. Tokens past the last total are padding.
        max_seqlen_q, max_seqlen_k: Hints. The result never depends on them.
        softcap: Scores become softcap * tanh(score / softcap), before `mask` is added.
        sinks: [heads]: one more logit in each row's softmax, whose value is 0.
        dropout_p: Rounded to 256ths, and never down to 0.
        seed: One int64 on q's device. By default it is drawn from torch's generator.
        q_descale, k_descale, v_descale: For float8_e4m3fn input, real = stored * descale. Each is
            a tensor of one element, or [batch or sequences, K/V heads]. The output is bf16.
        quantize: Approximate 8-bit attention and transfer, where that is faster. "always" is for
            trying out its error on small input.
        sparsity: Approximate about this share of the blocks of scores from summaries of their
            keys, and compute the best in full. "auto" stays dense where that is faster.
        exact_tokens: With `sparsity`, the (start, stop) of tokens that stay exact, as queries and
            as keys, such as a prompt's.
        deterministic: Repeat bit for bit, gradients included.
        return_lse: Also return the natural log-sum-exp, fp32 [batch, heads, queries].
        backend: A name from `ringlet info`, or "auto" for the fastest exact one.
        sharding: q, k and v are this rank's shards; masks stay whole. Give a pair if queries and
            keys differ in length.

    Returns:
        The output, or (output, LSE). A query that sees no key has output 0 and LSE -inf.
    """
    given = Inputs(
        q, k, v, mask, sinks, key_mask, cu_seqlens_q, cu_seqlens_k,  # type: ignore[arg-type]
        q_descale, k_descale, v_descale, seed,
    )  # fmt: skip
    block_size: tuple[int, ...] = ()
    if mask is not None and not isinstance(mask, Tensor):
        try:
            given, block_size = split_mask(given, layout, sharding, is_traced())
        except Exception as error:
            _tell_peers(sharding, error)
            raise
    settings = (
        layout, scale, bool(causal), tuple(window) if type(window) is list else window, softcap,
        dropout_p, quantize, bool(deterministic), bool(return_lse), backend,
        not max_seqlen_q is max_seqlen_k is None, block_size, sparsity,
        tuple(exact_tokens) if type(exact_tokens) is list else exact_tokens, False, "",
    )  # fmt: skip
    out, lse = run(given, settings, sharding)
    if not return_lse:
        return out
    return out, (lse.squeeze(0) if layout == "thd" else lse).float()


def run(given: Inputs, settings: tuple[Any, ...], sharding: Any = None) -> tuple[Tensor, Any]:
    """The way of every call: find its prepared call, and run that in the shell that it needs.

    `settings` has the fields of `Settings`. The output has the layout of the input.

    Note [Heads first]
    Models pass [batch, heads, tokens, size], and the executor reads [batch, tokens, heads, size].
    Inside a model, each transposed view costs the host several microseconds, and in training an
    autograd node too. So if the whole plan is one launch, that launch gets the tensors as they are.
    """
    if torch._C._is_any_autocast_enabled():
        given = autocast(given)
    if forward_ad._current_level >= 0:
        for name, x in zip(Inputs._fields, given, strict=True):
            refuse_tangent(name, x)
    if is_traced():
        options = parse_options(given, named := Settings(*settings), sharding, is_eager=False)
        is_transformed = (
            not torch.compiler.is_compiling() and torch._C._are_functorch_transforms_active()
        )
        shell = transforms.attend if is_transformed else custom_ops.attend
        out, lse = shell(as_inputs(given, named), options)
    else:
        try:
            prepared, inputs, is_heads_first = find_prepared_call(given, settings, sharding)
            plan = prepared.plan(inputs, is_heads_first) if prepared.has_plain_tensors else None
        except Exception as error:
            _tell_peers(sharding, error)
            raise
        # torch's own formula for a kernel's gradients couldn't reuse a result.
        keeps = plan and plan.options.requires_grad and current.kept is not None
        if plan and is_heads_first:
            if (launch := plan.heads_first_launcher) and not keeps:
                return launch(inputs[0], inputs[1], inputs[2]), None
            inputs = inputs.transposed()
        if plan is None:
            out, lse = custom_ops.attend(inputs, prepared.options)
        elif plan.needs_autograd_function or keeps:
            out, lse = EagerAttention.apply(plan, *inputs)
        else:
            out, lse = executor.forward(plan, inputs)
    if (layout := settings[0]) == "bshd":
        return out, lse
    return out.squeeze(0) if layout == "thd" else swap_layout(out, layout), lse


def _tell_peers(sharding: Any, error: Exception) -> None:
    """They would wait for this rank, and then take its next call for this one."""
    sides = sharding if isinstance(sharding, (tuple, list)) else [sharding]
    if side := next((x for x in sides if isinstance(x, Sharding)), None):
        side._mesh.refuse(error)


def explain(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Explanation:
    """The backend that `attention` would choose for these arguments, and why not each other one."""
    return registry.explain_choice(*describe(q, k, v, **options))


def describe(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> tuple[str, Problem]:
    """The backend that a call names, or "auto", and its `Problem`. It draws no random number."""
    inputs, parsed = normalize(q, k, v, **options)
    return parsed.backend, prepare(inputs, parsed).describe(inputs)[0]


def normalize(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> tuple[Inputs, Options]:
    """The arguments of `attention` as the executor and the custom op take them, but for a seed."""
    bound = inspect.signature(attention).bind(q, k, v, **options)
    bound.apply_defaults()
    named = bound.arguments
    hinted = not named["max_seqlen_q"] is named["max_seqlen_k"] is None
    given = autocast(Inputs._make(named.get(name) for name in Inputs._fields))
    given, named["block_size"] = split_mask(given, named["layout"], named["sharding"], is_traced())
    settings = Settings(
        **{x: named[x] for x in Settings._fields if x in named}, has_max_seqlen=hinted
    )
    parsed = parse_options(given, settings, named["sharding"], is_eager=True)
    draws = given.seed is None
    return as_inputs(given, settings._replace(dropout_p=0.0) if draws else settings), parsed


def register_backend(backend: Backend) -> None:
    """Make a kernel available by its name, on one device and under every parallel strategy."""
    registry.register(backend)
    forget_prepared_calls()  # It may replace an earlier backend of that name.
