"""The description of a call by which backends judge whether they can run it."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True, kw_only=True)
class Problem:
    """A whole call, before any sharding. `features` names what it needs beyond plain attention."""

    device: torch.device
    dtype: torch.dtype  # for FP8 input, what it would be dequantized to
    batch: int
    queries: int
    keys: int
    heads: int
    kv_heads: int
    head_size: int
    value_size: int
    features: frozenset[str]
    fp8: bool = False  # the input
    additive_mask: bool = False
    mask_dtype: torch.dtype | None = None
    packed_band: str | None = None  # "causal" or "window", if packed sequences have one
    packed_alike: bool = False  # queries and keys share their offsets
    needs_lse: bool = True  # to return, or to merge by
    ring_degree: int = 1
    rotate_method: str = "ring"
    # The backward follows in eager mode, on one device, from the output's gradient alone. The host
    # then waits for any Python in it.
    eager_training: bool = False
