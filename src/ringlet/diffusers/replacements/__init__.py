"""Processors that stand in for those of diffusers, of the same names, that can't run on shards."""

from .joint import HunyuanVideo15AttnProcessor2_0, MochiAttnProcessor2_0
from .qwen_image import QwenImage21AttnProcessor
from .wan_animate import WanAnimate2AttnProcessor, WanAnimateFaceBlockAttnProcessor

REPLACEMENTS = {
    kind.__name__: kind
    for kind in (
        HunyuanVideo15AttnProcessor2_0,
        MochiAttnProcessor2_0,
        QwenImage21AttnProcessor,
        WanAnimate2AttnProcessor,
        WanAnimateFaceBlockAttnProcessor,
    )
}
