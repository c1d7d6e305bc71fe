"""A drop-in for `torch.nn.functional.scaled_dot_product_attention`."""

import math
from typing import Any

import torch
from torch import Tensor

from ..execution.inputs import Inputs
from .arguments import Settings, is_causal_bias
from .calls import run

# Users may put our function in its place in `torch.nn.functional`.
TORCH_SDPA = torch._C._nn.scaled_dot_product_attention


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Attention with torch's signature and meaning.

    Tensors are [..., heads, tokens, size], their leading dimensions broadcast, and `is_causal` is
    aligned at the top left. `attn_mask` may be a bias from `torch.nn.attention.bias`.
    """
    for name, x in (("query", query), ("key", key), ("value", value)):
        if not isinstance(x, Tensor):
            raise TypeError(f"{name} is a {type(x).__name__}. Pass a tensor.")
        if x.is_nested:
            raise TypeError(
                f"{name} is a nested tensor. Call ringlet.attention on its values(), with "
                "layout='thd', and its offsets() as cu_seqlens_q or cu_seqlens_k."
            )
        if x.dim() < 2:
            raise ValueError(f"{name} has shape {list(x.shape)}. It needs [..., tokens, size].")
    top_left = True
    if attn_mask is not None and type(attn_mask) is not Tensor:
        if not isinstance(attn_mask, Tensor):
            raise TypeError(f"attn_mask is a {type(attn_mask).__name__}. Pass a tensor.")
        if is_causal_bias(attn_mask):
            top_left = _is_top_left(attn_mask, query.shape[-2], key.shape[-2], is_causal)
            attn_mask, is_causal = None, True
        elif _has_own_meaning(attn_mask):
            return TORCH_SDPA(
                query, key, value, attn_mask, dropout_p, is_causal,
                scale=scale, enable_gqa=enable_gqa,
            )  # fmt: skip

    of_q, of_k, of_v, leading = query.shape, key.shape, value.shape, None
    is_usual = len(of_q) == len(of_k) == len(of_v) == 4 and of_q[0] == of_k[0] == of_v[0]
    if not (is_usual and of_k[1] == of_v[1] and _are_grouped(of_q[1], of_k[1], enable_gqa)):
        leading, (query, key, value) = _broadcast(query, key, value, enable_gqa)
        if attn_mask is not None and attn_mask.dim() > 3:
            attn_mask = _one_batch(attn_mask, leading[:-1], attn_mask.shape[-3])
    mask, key_mask = as_key_mask(attn_mask, of_k[-2])
    given = Inputs(query, key, value, mask, key_mask=key_mask)
    settings = Settings("bhsd", scale, bool(is_causal), dropout_p=dropout_p, top_left=top_left)
    out = run(given, settings)[0]
    return out if leading is None else out.reshape(*leading, *out.shape[2:])


def _is_top_left(bias: Any, queries: int, keys: int, is_causal: bool) -> bool:
    if is_causal:
        raise ValueError("attn_mask is a CausalBias, and is_causal is True. Pass only one of them.")
    if bias.variant.name == "UPPER_LEFT" or bias.seq_len_q == bias.seq_len_kv:
        return True  # torch ignores the lengths of these too.
    if (bias.seq_len_q, bias.seq_len_kv) != (queries, keys):
        raise ValueError(
            f"attn_mask is for {bias.seq_len_q} queries and {bias.seq_len_kv} keys, but there are "
            f"{queries} and {keys}. Pass causal_lower_right({queries}, {keys})."
        )
    return False


def _has_own_meaning(mask: Tensor) -> bool:
    """Whether its class takes over torch's functions, so that only torch's call can tell it."""
    handler = getattr(type(mask).__torch_function__, "__func__", None)
    return handler not in (None, Tensor.__torch_function__.__func__)  # type: ignore[attr-defined]


def _are_grouped(heads: int, kv_heads: int, enable_gqa: bool) -> bool:
    return heads == kv_heads or (enable_gqa and kv_heads > 0 and heads % kv_heads == 0)


def as_key_mask(mask: Tensor | None, keys: int) -> tuple[Tensor | None, Tensor | None]:
    """(mask, key_mask): kernels are faster with the second, so a mask that fits it becomes it."""
    if mask is None or mask.dtype != torch.bool or mask.dim() != 4:
        return mask, None
    return (None, mask[:, 0, 0]) if mask.shape[1:] == (1, 1, keys) else (mask, None)


def _broadcast(
    query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool
) -> tuple[tuple[int, ...], list[Tensor]]:
    """The output's leading dimensions, and the tensors as [batch, heads, tokens, size]."""
    tensors = [query, key, value]
    counts = [x.shape[-3] if x.dim() > 2 else 1 for x in tensors]
    heads = counts[0] if enable_gqa or counts[0] != 1 else max(counts)
    if any(n not in (1, heads) and not (enable_gqa and n and heads % n == 0) for n in counts):
        raise ValueError(
            f"query, key and value have {counts} heads. They must be equal or 1; with "
            "enable_gqa=True, those of key and value may be divisors of the query's."
        )
    batch = tuple(torch.broadcast_shapes(*(x.shape[:-3] for x in tensors)))
    kv_heads = counts[1] if counts[1] == counts[2] else heads
    wanted = [heads, kv_heads, kv_heads]
    leading = (*batch, heads) if max(x.dim() for x in tensors) > 2 else ()
    return leading, [_one_batch(x, batch, n) for x, n in zip(tensors, wanted, strict=True)]


def _one_batch(x: Tensor, batch: tuple[int, ...], heads: int) -> Tensor:
    if x.dim() > 2 and x.shape[-3] not in (1, heads):
        x = x.repeat_interleave(heads // x.shape[-3], -3)
    rest = (heads, *x.shape[-2:])
    return x.expand(*batch, *rest).reshape(math.prod(batch), *rest)
