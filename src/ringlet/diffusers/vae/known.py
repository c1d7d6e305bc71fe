"""The layers that are right on a shard of rows, and how finely an encoder or a decoder divides."""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn

from ...attachments.known import forward_of, home_of
from .. import internals

_CONVOLUTIONS = (nn.Conv2d, nn.Conv3d)
_TORCH = {
    *_CONVOLUTIONS,
    *(nn.GroupNorm, nn.LayerNorm, nn.Linear, nn.Upsample, nn.ZeroPad2d, nn.Dropout),
    *(nn.SiLU, nn.ReLU, nn.GELU, nn.Mish, nn.Identity),
    *(nn.Sequential, nn.ModuleList, nn.ModuleDict, nn.ParameterDict),
}
_WAN = """
    AttentionBlock AvgDown3D CausalConv3d Decoder3d DupUp3D Encoder3d MidBlock RMS_norm Resample
    ResidualBlock ResidualDownBlock ResidualUpBlock UpBlock Upsample
"""
_LTX = """
    095DownBlock3D CausalConv3d Decoder3d DownBlock3D Downsampler3d Encoder3d MidBlock3d
    ResnetBlock3d UpBlock3d Upsampler3d
"""
# diffusers' classes, by the beginnings of their names. Each one's forward has been read: it keeps
# rows in the last dimension but one, and only the functions of `operations.py` mix them.
_FAMILIES = {
    "": """
        Attention AvgDown3D Decoder DownEncoderBlock2D Downsample2D DupUp3D Encoder
        PerChannelRMSNorm PixArtAlphaCombinedTimestepSizeEmbeddings RMSNorm ResnetBlock2D
        TimestepEmbedding Timesteps UNetMidBlock2D UpDecoderBlock2D Upsample2D
    """,
    "CogVideoX": """
        CausalConv3d Decoder3D DownBlock3D Downsample3D Encoder3D MidBlock3D ResnetBlock3D
        SafeConv3d SpatialNorm3D UpBlock3D Upsample3D
    """,
    "HunyuanImage": "AttentionBlock Decoder2D Downsample Encoder2D MidBlock ResnetBlock Upsample",
    "HunyuanVideo": """
        CausalConv3d Decoder3D DownBlock3D DownsampleCausal3D Encoder3D MidBlock3D
        ResnetBlockCausal3D UpBlock3D UpsampleCausal3D
    """,
    "HunyuanVideo15": """
        AttnBlock CausalConv3d Decoder3D DownBlock3D Downsample Encoder3D MidBlock RMS_norm
        ResnetBlock UpBlock3D Upsample
    """,
    **dict.fromkeys(("LTXVideo", "LTX2Video"), _LTX),
    **dict.fromkeys(("Wan", "QwenImage", "QwenImage21"), _WAN),
}
_DIFFUSERS = {family + name for family, names in _FAMILIES.items() for name in names.split()}
_PROCESSORS = ("AttnProcessor2_0", "FusedAttnProcessor2_0")
_WEIGHT_MOVERS = ("diffusers.hooks.group_offloading", "diffusers.hooks.layerwise_casting")

# How many rows a layer folds into channels, beside what its convolutions' strides do.
_FOLDED: dict[str, Any] = {
    **dict.fromkeys(("HunyuanImageDownsample", "HunyuanVideo15Downsample"), lambda _: 2),
    **dict.fromkeys(("LTXVideoDownsampler3d", "LTX2VideoDownsampler3d"), lambda x: x.stride[1]),
    **dict.fromkeys(("LTXVideoEncoder3d", "LTX2VideoEncoder3d"), lambda x: x.patch_size),
}


class Review(NamedTuple):
    why_whole: str | None
    stride: int = 1  # the rows of the input that make one latent row
    thinnest: int = 1  # the latent rows that a shard needs, so that a halo has one owner


def review(name: str, coder: nn.Module) -> Review:
    """`coder` is a VAE's encoder or decoder."""
    strides, halos = [], [1]
    for path, layer, padded in _layers(name, coder, 0):
        if reason := _why_not(layer, padded):
            return Review(f"{path} {reason}")
        if isinstance(layer, _CONVOLUTIONS) and ".lora_" not in path:
            strides.append(layer.stride[-2])
            halos.append((_reach(layer) + 1) // 2 + (layer.padding_mode == "reflect"))
        elif type(layer).__name__ in _FOLDED:
            strides.append(_FOLDED[type(layer).__name__](layer))
    return Review(None, math.prod(strides), max(halos))


def _layers(path: str, layer: Any, padded: int) -> Iterator[tuple[str, Any, int]]:
    """Each with the rows of padding that its input has."""
    yield path, layer, padded + sum(vars(layer).get("_padding", ())[2:4])
    padded += _pads_for_children(layer)
    for name, child in layer.named_children():
        yield from _layers(f"{path}.{name}", child, 0 if name == "lora_B" else padded)
        if isinstance(layer, nn.Sequential):
            padded = sum(child.padding[2:]) if isinstance(child, nn.ZeroPad2d) else 0


def _pads_for_children(layer: Any) -> int:
    kind = type(layer).__name__
    if kind == "CogVideoXDownsample3D" or (kind == "Downsample2D" and not layer.padding):
        return 1
    if kind == "CogVideoXCausalConv3d" and layer.pad_mode != "replicate":
        return 0
    return sum(vars(layer).get("time_causal_padding", ())[2:4])


def _why_not(layer: Any, padded: int) -> str | None:
    kind = type(layer)
    is_lora = kind.__module__ == "peft.tuners.lora.layer" and not vars(layer).get("lora_variant")
    if not (kind in _TORCH or is_lora or _is_stock(kind, _DIFFUSERS)):
        return f"is a {kind.__name__}, which Ringlet doesn't know to be right on a shard of rows"
    if "_conv_forward" in vars(layer) or not _runs_own_code(layer):
        return "has a replaced forward, or a hook that does more than move or cast weights"
    if kind.__name__ == "Attention" and not _is_stock(type(layer.processor), _PROCESSORS):
        return f"has a {type(layer.processor).__name__} in place of diffusers' {_PROCESSORS[0]}"
    if isinstance(layer, _CONVOLUTIONS) and not _keeps_rows_aligned(layer, padded):
        return "is a convolution whose padding doesn't make up for its kernel"
    if isinstance(layer, nn.ZeroPad2d) and layer.padding[2:] != (0, 1):
        return "pads the rows for another purpose than a stride"
    if isinstance(layer, nn.Upsample) and not _repeats_rows(layer):
        return "interpolates between rows"
    if isinstance(layer, nn.LayerNorm) and len(layer.normalized_shape) > 1:
        return "normalizes over rows"
    if isinstance(layer, nn.Dropout) and layer.training and layer.p:
        return "is a dropout in training mode"
    return None


def _is_stock(kind: type, names: Any) -> bool:
    return kind.__name__ in names and kind.__module__.startswith("diffusers.models.")


def _runs_own_code(layer: nn.Module) -> bool:
    kind: Any = type(layer)
    if "forward" in vars(layer):
        forward, hooks = forward_of(layer), internals.hooks_on(layer).values()
        if not home_of(forward).startswith("diffusers.hooks."):
            return _is_the_classes.__wrapped__(kind, forward)
        if not all(type(hook).__module__ in _WEIGHT_MOVERS for hook in hooks):
            return False
    return _is_the_classes(kind, kind.forward)


@functools.cache
def _is_the_classes(kind: type, forward: Any) -> bool:
    return home_of(forward).startswith((f"{kind.__module__}.", "torch.nn.modules."))


def _reach(convolution: Any) -> int:
    return convolution.dilation[-2] * (convolution.kernel_size[-2] - 1)


def _keeps_rows_aligned(convolution: Any, padded: int) -> bool:
    """Whether every `stride` rows of its input give one of its result, in a shard as in all."""
    if isinstance(convolution.padding, str):
        return False
    missing = _reach(convolution) - padded - 2 * convolution.padding[-2]
    return 0 <= missing < convolution.stride[-2]


def _repeats_rows(upsample: nn.Upsample) -> bool:
    factors: Any = upsample.scale_factor
    factor = factors[-2] if isinstance(factors, tuple) else factors
    return upsample.mode.startswith("nearest") and factor in (1, 2, 4, 8)
