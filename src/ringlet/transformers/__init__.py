"""Ringlet for transformers. `import ringlet` is enough for `attn_implementation="ringlet"`."""

from transformers.masking_utils import AttentionMaskInterface
from transformers.modeling_utils import AttentionInterface

from .attention import NAME, attend
from .loading import watch_models
from .visibility import describe_mask

AttentionInterface.register(NAME, attend)
AttentionMaskInterface.register(NAME, describe_mask)  # Without this, padding would be lost.
watch_models()
