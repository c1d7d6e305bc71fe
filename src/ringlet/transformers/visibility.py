"""transformers' causal masks, as a description and not as a dense tensor."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.masking_utils import eager_mask, sdpa_mask

from ..common.memory import is_capturing
from ..dispatch.custom_ops import is_traced

# The decoders whose layers are known to mix tokens only in attention, and to tell it their window.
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

# The attribute of a config that says which masks its model can take. See Note [Mask styles].
MASK_STYLE = "_ringlet_masks"
MASK_STYLES = ("described", "sdpa", "sdpa unless causal", "eager")  # each safer than the last


class Causal:
    """A causal mask. `documents` are running totals over the batch's rows, laid end to end."""

    ndim = 4  # `generate` may hand a mask back, and takes one of four dimensions as ready.

    def __init__(self, key_mask: Tensor | None = None, documents: Tensor | None = None) -> None:
        self.key_mask, self.documents = key_mask, documents

    def contiguous(self) -> "Causal":
        """With a static cache, `generate` in transformers 5.20 calls this on any mask."""
        return self


class Bidirectional(Causal):
    """The same for a parallel encoder, whose tokens see ahead too."""


@torch.compiler.disable
def documents_of(continues: Tensor) -> Tensor | None:
    """From [batch, tokens - 1], true where a token is in the document of the one before it."""
    if continues.all():
        return None
    starts = torch.cat([continues.new_zeros(len(continues), 1), continues], 1).logical_not()
    return torch.cat([starts.flatten(), starts.new_ones(1)]).nonzero().flatten().int()


def describe_mask(**request: Any) -> Any:
    """The cheapest mask that the model is known to take.

    Note [Mask styles]
    A mask passes through the model's own code, which may edit it or attend with it.
    "described": only `attend` sees it, so it is a `Causal` wherever that says it all.
    "sdpa": the model is written for torch's masks, which are bool, or None for a causal one.
    "sdpa unless causal": the same, but it can't take None for a causal mask.
    "eager": nothing is known, so it gets the additive mask that eager attention would.
    """
    padding, queries, keys = request["attention_mask"], request["q_length"], request["kv_length"]
    if isinstance(padding, Causal):
        return padding
    config = request.get("config")
    style = getattr(config, MASK_STYLE, None)
    if style is None:  # The name was written straight into the config.
        style = "described" if getattr(config, "model_type", None) in FAMILIES else "eager"
    if style == "eager" or (style == "sdpa unless causal" and request.get("allow_is_causal_skip")):
        return _additive(request)
    offset, first_key = request.get("q_offset", 0), request.get("kv_offset", 0)
    # A static cache has room for keys to come, so its last query isn't at its last key.
    aligned = not isinstance(offset, Tensor) and offset + queries == first_key + keys
    if aligned and style == "described":
        if request.get("allow_is_causal_skip"):
            if padding is None or padding.shape[1] == first_key + keys:
                return Causal(None if padding is None else _key_mask(padding[:, first_key:]))
        elif padding is None and offset == 0 and queries > 1 and not request.get("use_vmap"):
            sizes = request["batch_size"], queries, request["device"]
            if packed := _packed(request["mask_function"], *sizes):
                return packed
    return sdpa_mask(**request)


def _additive(request: dict[str, Any]) -> Tensor | None:
    """Eager's mask, marked if it is only causal, so that kernels needn't read it."""
    if is_traced() or not request.get("allow_is_causal_skip"):
        return eager_mask(**request)
    with torch.inference_mode(False):  # Otherwise it would have no version.
        mask = eager_mask(**request)
    is_unreadable = mask is None or mask.is_meta or is_capturing(mask.device)
    if not is_unreadable and sdpa_mask(**request) is None:
        mask._ringlet_causal_at = mask._version
    return mask


def is_only_causal(mask: Tensor) -> bool:
    """Whether `_additive` marked this mask, and the model hasn't edited it since."""
    if is_traced() or (version := getattr(mask, "_ringlet_causal_at", None)) is None:
        return False
    return version == mask._version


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
