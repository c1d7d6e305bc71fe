"""The stack of layers that a model's tokens pass through, and what is known of it."""

from typing import Any, NamedTuple

from torch import nn

from ..common.errors import UnsupportedError
from .numbering import Numbering, in_order
from .visibility import FAMILIES

# These only put images' features in place of some tokens, and then call their language model. No
# trial on text could show that, so each has been read.
_WITH_IMAGES = ("gemma3", "qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe")
_ATTENTION_LAYERS = {"full_attention", "sliding_attention"}


class Traits(NamedTuple):
    """The defaults are those of `FAMILIES`. Any other stack's come from a trial."""

    is_causal: bool = True
    has_cache: bool = True
    reads_documents: bool = True  # from `position_ids` that start again
    passes_keywords: bool = True  # down to attention
    numbering: Numbering = in_order
    head_takes_shards: bool = True  # given shifted labels and their count
    why_no_sharded_cache: str | None = None
    why_no_training: str | None = None


def stack_of(model: Any) -> Any:
    base = model.base_model
    if takes_images(model):
        return base.language_model
    return base.decoder if base.config.model_type == "opt" else base  # Its head calls that.


def takes_images(model: Any) -> bool:
    return model.base_model.config.model_type in _WITH_IMAGES


def is_known(model: Any) -> bool:
    config = model.config
    is_causal = getattr(config, "is_causal", True)
    is_causal &= not getattr(config, "use_bidirectional_attention", False)
    return config.model_type in FAMILIES and is_causal and hasattr(stack_of(model), "rotary_emb")


def check_structure(model: Any) -> None:
    """What a trial could miss, or couldn't run."""
    if reason := _why_not(model):
        raise cannot_shard(model, reason)


def cannot_shard(model: Any, reason: str) -> UnsupportedError:
    return UnsupportedError(
        f"model is a {type(model).__name__}, which Ringlet can't shard: {reason}. Run this model "
        "on one device."
    )


def _why_not(model: Any) -> str | None:
    stack = stack_of(model)
    if not all(
        type(x).forward.__module__.startswith("transformers.") for x in (stack, model.base_model)
    ):
        return "its layers are called by code that isn't transformers' own"
    config = stack.config
    if type(stack).__name__.endswith("DecoderWrapper"):
        return "it is the decoder of an encoder-decoder model"
    if config.is_encoder_decoder or getattr(config, "add_cross_attention", False):
        return "it has cross-attention"
    if config.get_text_config() is not config or model.main_input_name != "input_ids":
        return f"it reads more than text, which Ringlet serves only in {', '.join(_WITH_IMAGES)}"
    if others := set(getattr(config, "layer_types", None) or ()) - _ATTENTION_LAYERS:
        return f"it has layers of the type {min(others)!r}"
    for path, module in stack.named_modules():
        if follows_length(module) and "." in path:
            return f"{path} scales its angles by the length, inside a layer"
    return None


def follows_length(module: nn.Module) -> bool:
    """Whether it is a rotary embedding that scales by the highest position."""
    kinds = vars(module).get("rope_type", ())
    kinds = [kinds] if isinstance(kinds, str) else dict(kinds).values()
    return any("dynamic" in kind or kind == "longrope" for kind in kinds)
