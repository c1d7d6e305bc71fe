"""The calls of the suite. Their lengths are odd, so that shards and tiles end raggedly."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..masks.block_sparse import BlockSparseMask

TOKENS, HEADS = 211, 4


class Case(NamedTuple):
    options: dict[str, Any] = {}  # noqa: RUF012
    queries: int = TOKENS
    keys: int = TOKENS
    kv_heads: int = HEADS
    head_size: int = 64
    value_size: int | None = None
    layout: str = "bshd"
    order: str = "contiguous"
    fp8: bool = False
    lse: bool = False  # it is returned, and the loss reads it
    value_scale: float = 1.0


def noise(*shape: int, seed: int = 0) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def all_cases() -> dict[str, Case]:
    def cuts(*values: int) -> Tensor:
        return torch.tensor(values, dtype=torch.int32)

    causal, packed = {"causal": True}, {"cu_seqlens_q": cuts(0, 3, 3, 130, TOKENS - 9)}
    cross = packed | {"cu_seqlens_k": cuts(0, 40, 45, 100, TOKENS)}
    key_mask = noise(2, TOKENS) > -0.5
    key_mask[1, : TOKENS // 2] = False
    # Rows that are hidden, that begin with more than a tile of hidden keys, and that are very low.
    hard = noise(2, 1, TOKENS, 192)
    hard[:, :, 3], hard[:, :, 5, :130], hard[:, :, 7] = -torch.inf, -torch.inf, -120
    return {
        "full": Case(),
        "lse": Case(lse=True),
        "scale": Case({"scale": 0.07}),
        "heads_first": Case(layout="bhsd"),
        "tokens_first": Case(layout="sbhd"),
        "gqa": Case(kv_heads=2),
        "head_size_128": Case(head_size=128),
        "head_size_72": Case(head_size=72),
        "value_size": Case(head_size=192, value_size=128),
        "few_keys": Case(keys=9),
        "one_query": Case(queries=1),
        "large_values": Case(value_scale=4096),
        "causal": Case(causal),
        "causal_zigzag": Case(causal, order="zigzag"),
        "causal_more_keys": Case(causal, queries=70),
        "causal_more_queries": Case(causal, keys=70),
        "window": Case({"window": (90, 5)}),
        "window_open_left": Case({"window": (None, 25)}),
        "window_open_right": Case({"window": (30, None)}, keys=70),
        "key_mask": Case(causal | {"key_mask": key_mask}),
        "bool_mask": Case({"mask": noise(1, HEADS, TOKENS, TOKENS) > 0}),
        "block_mask": Case({"mask": BlockSparseMask(noise(2, HEADS, 4, 2) > 0, (64, 128))}),
        "added_mask": Case({"mask": noise(2, 1, TOKENS, TOKENS)}),
        "hard_added_mask": Case({"mask": hard}, keys=192),
        "key_bias": Case(causal | {"mask": noise(1, HEADS, 1, TOKENS), "key_mask": key_mask}),
        "packed": Case(packed, lse=True),
        "packed_causal": Case(packed | causal, order="zigzag"),
        "packed_window": Case(packed | {"window": (20, 0)}),
        "packed_cross": Case(cross | causal),
        "softcap": Case({"softcap": 1.5}),
        "sinks": Case({"sinks": noise(HEADS)}),
        "dropout": Case({"dropout_p": 0.3, "seed": torch.tensor([12345])}),
        "deterministic": Case({"deterministic": True}),
        "fp8": Case(kv_heads=2, fp8=True, lse=True),
        "fp8_causal": Case(causal, head_size=128, fp8=True, order="zigzag"),
        "fp8_packed": Case(packed | causal, fp8=True),
    }
