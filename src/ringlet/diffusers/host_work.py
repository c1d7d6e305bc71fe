"""Sparing the host its work before and after a pipeline's steps. No bit of a result changes."""

import contextlib
import functools
from typing import Any

import PIL.Image
import torch
from diffusers.image_processor import VaeImageProcessor
from diffusers.video_processor import VideoProcessor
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
    """diffusers transposes, widens, rounds and stacks the pixels on the host."""
    for name in ("image_processor", "video_processor"):
        processor: Any = getattr(pipeline, name, None)
        if _is_stock(processor, VaeImageProcessor.postprocess) and _has_stock_conversions(
            processor
        ):
            processor.postprocess = functools.partial(_postprocess, processor)
            if _is_stock(processor, VideoProcessor.postprocess_video):
                processor.postprocess_video = functools.partial(_postprocess_video, processor)


def _is_stock(processor: Any, method: Any) -> bool:
    return getattr(getattr(processor, method.__name__, None), "__func__", None) is method


def _has_stock_conversions(processor: Any) -> bool:
    names = "pt_to_numpy", "numpy_to_pil"
    return all(getattr(processor, name) is getattr(VaeImageProcessor, name) for name in names)


def _postprocess(
    processor: Any, image: Any, output_type: str = "pil", *args: Any, **kw: Any
) -> Any:
    own = functools.partial(VaeImageProcessor.postprocess, processor, image)
    if output_type not in ("pil", "np") or not _is_rgb(image, dims=4):
        return own(output_type, *args, **kw)
    pixels = own("pt", *args, **kw)
    if output_type == "np":
        return _as_array(pixels, torch.float32)
    return list(map(PIL.Image.fromarray, _as_array((pixels.float() * 255).round(), torch.uint8)))


def _postprocess_video(processor: Any, video: Any, output_type: str = "np", **kw: Any) -> Any:
    own = functools.partial(VideoProcessor.postprocess_video, processor, video)
    if output_type != "np" or not _is_rgb(video, dims=5):
        return own(output_type, **kw)
    return _as_array(own("pt", **kw), torch.float32)


def _is_rgb(x: Any, dims: int) -> bool:
    return isinstance(x, Tensor) and x.dim() == dims and x.shape[1] == 3


def _as_array(pixels: Tensor, dtype: torch.dtype) -> Any:
    """With the colours last."""
    pixels = pixels.movedim(-3, -1).contiguous().to(dtype)
    # Touching new pages takes longer than the copy. The host does it while the GPU still decodes.
    return torch.zeros_like(pixels, device="cpu").copy_(pixels).numpy()
