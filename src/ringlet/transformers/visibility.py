"""transformers' causal masks, as a description and not as a dense tensor."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.masking_utils import sdpa_mask

from ..common.memory import is_capturing
from ..dispatch.custom_ops import is_traced

# The decoders whose layers mix tokens only in attention, and tell it their window.
FAMILIES = (
    "gemma",
    "gemma2",
    "gemma3_text",
    "gpt_oss",
    "llama",
    "mistral",
    "mixtral",
    "qwen2",
    "qwen3",
    "qwen3_moe",
)


class Causal:
    """A causal mask. `documents` are running totals over the batch's rows, laid end to end."""

    ndim = 4  # `generate` may hand a mask back, and takes one of four dimensions as ready.

    def __init__(self, key_mask: Tensor | None = None, documents: Tensor | None = None) -> None:
        self.key_mask, self.documents = key_mask, documents


@torch.compiler.disable
def documents_of(continues: Tensor) -> Tensor | None:
    """From [batch, tokens - 1], true where a token is in the document of the one before it."""
    if continues.all():
        return None
    starts = torch.cat([continues.new_zeros(len(continues), 1), continues], 1).logical_not()
    return torch.cat([starts.flatten(), starts.new_ones(1)]).nonzero().flatten().int()


def describe_mask(**request: Any) -> Any:
    """A `Causal` where that says it all. Otherwise, the mask that torch's attention would get."""
    padding, queries, keys = request["attention_mask"], request["q_length"], request["kv_length"]
    if isinstance(padding, Causal):
        return padding
    offset, first_key = request.get("q_offset", 0), request.get("kv_offset", 0)
    # A static cache has room for keys to come, so its last query isn't at its last key.
    aligned = not isinstance(offset, Tensor) and offset + queries == first_key + keys
    if aligned and getattr(request.get("config"), "model_type", None) in FAMILIES:
        if request.get("allow_is_causal_skip"):
            if padding is None or padding.shape[1] == first_key + keys:
                return Causal(None if padding is None else _key_mask(padding[:, first_key:]))
        elif padding is None and offset == 0 and queries > 1 and not request.get("use_vmap"):
            sizes = request["batch_size"], queries, request["device"]
            if packed := _packed(request["mask_function"], *sizes):
                return packed
    return sdpa_mask(**request)


def _key_mask(padding: Tensor) -> Tensor | None:
    """None if it hides nothing. One wait for the device here spares each layer a slower call."""
    is_unreadable = is_traced() or padding.is_meta or is_capturing(padding.device)
    return padding if is_unreadable or not padding.all() else None


@torch.compiler.disable
def _packed(sees: Callable[..., Tensor], batch: int, tokens: int, device: Any) -> Causal | None:
    """Read documents off the diagonals beside the main one, unless some token sees ahead."""
    rows = torch.arange(batch, device=device)[:, None]
    later = torch.arange(1, tokens, device=device).expand(batch, -1)
    if sees(rows, 0, later - 1, later).any():
        return None
    return Causal(documents=documents_of(sees(rows, 0, later, later - 1)))
