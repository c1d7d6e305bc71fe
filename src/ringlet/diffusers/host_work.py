"""Sparing the host its work before a pipeline's steps and after them. No bit of a result changes.

On eight GPUs, four steps of FLUX take about as long as this work would.
"""

import contextlib
from typing import Any

import PIL.Image
import torch
from diffusers.image_processor import VaeImageProcessor
from torch import Tensor

from ..compiler.cuda_graphs import Replayer

# Pipelines pad these encoders' prompts to one length, so that one graph serves all prompts.
_PADDED_ENCODERS = {
    "CLIPTextModel",
    "CLIPTextModelWithProjection",
    "T5EncoderModel",
    "UMT5EncoderModel",
}


def replay_text_encoder(encoder: Any) -> None:
    kind = type(encoder)
    is_padded = kind.__module__.startswith("transformers.") and kind.__name__ in _PADDED_ENCODERS
    if is_padded and encoder._compiled_call_impl is None:
        encoder._compiled_call_impl = Replayer(encoder, contextlib.nullcontext)


def convert_output_on_device(pipeline: Any) -> None:
    for name in ("image_processor", "video_processor"):
        processor: Any = getattr(pipeline, name, None)
        is_stock = getattr(type(processor), "postprocess", None) is VaeImageProcessor.postprocess
        if is_stock and "postprocess" not in vars(processor):
            processor.postprocess = _Postprocess(processor)


class _Postprocess:
    """diffusers transposes, widens and rounds the pixels on the host, in one thread."""

    def __init__(self, processor: VaeImageProcessor) -> None:
        self._processor = processor

    def __call__(self, image: Any, output_type: str = "pil", *args: Any, **kwargs: Any) -> Any:
        own, processor = VaeImageProcessor.postprocess, self._processor
        is_rgb = isinstance(image, Tensor) and image.dim() == 4 and image.shape[1] == 3
        if not is_rgb or output_type not in ("pil", "np"):
            return own(processor, image, output_type, *args, **kwargs)
        pixels = own(processor, image, "pt", *args, **kwargs).permute(0, 2, 3, 1).contiguous()
        if output_type == "np":
            return pixels.float().cpu().numpy()
        pixels = (pixels.float() * 255).round().to(torch.uint8).cpu().numpy()
        return [PIL.Image.fromarray(picture) for picture in pixels]
