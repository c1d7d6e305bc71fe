"""The positions that models give their tokens when they are passed none.

A shard can't work them out for itself, so we pass them. A trial finds which way is a model's own.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# From the tokens (ids or embeddings), a padding mask or None, the cached tokens and the config
Numbering = Callable[[Tensor, Tensor | None, int, Any], Tensor]


def in_order(tokens: Tensor, padding: Tensor | None, cached: int, config: Any) -> Tensor:
    return torch.arange(cached, cached + tokens.shape[1], device=tokens.device)[None]


def without_padding(tokens: Tensor, padding: Tensor | None, cached: int, config: Any) -> Tensor:
    """OPT's"""
    if padding is None:
        return in_order(tokens, padding, cached, config)
    return (padding.cumsum(1) * padding - 1).long()[:, cached:]


def after_pad_token(tokens: Tensor, padding: Tensor | None, cached: int, config: Any) -> Tensor:
    """RoBERTa's"""
    if tokens.is_floating_point():
        return in_order(tokens, padding, config.pad_token_id + 1, config)
    is_real = tokens != config.pad_token_id
    return (is_real.cumsum(1) + cached) * is_real + config.pad_token_id


def numberings_for(config: Any) -> list[Numbering]:
    """Those that are safe to try. On a GPU, a position beyond a table would end the process."""
    has_low_pad = getattr(config, "pad_token_id", None) in range(4)
    return [in_order, without_padding, *[after_pad_token] * has_low_pad]
