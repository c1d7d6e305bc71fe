"""How each family of models is sharded."""

from torch import nn

from ...common.errors import UnsupportedError
from .cosmos import COSMOS
from .flux import CHROMA, FLUX, FLUX2
from .joint_video import COGVIDEOX, HUNYUAN_VIDEO, HUNYUAN_VIDEO_15, MOCHI, PAN2
from .ltx import LTX, LTX2
from .minimax import MINIMAX_H3
from .model_plan import ModelPlan, fitted
from .pixart import PIXART
from .qwen_image import QWEN_IMAGE
from .sd3 import SD3
from .wan import HELIOS, WAN
from .z_image import Z_IMAGE

PLANS = {
    "ChromaTransformer2DModel": CHROMA,
    "ChronoEditTransformer3DModel": WAN,
    "CogVideoXTransformer3DModel": COGVIDEOX,
    "CosmosTransformer3DModel": COSMOS,
    "Flux2Transformer2DModel": FLUX2,
    "FluxTransformer2DModel": FLUX,
    "HeliosTransformer3DModel": HELIOS,
    "HunyuanVideo15Transformer3DModel": HUNYUAN_VIDEO_15,
    "HunyuanVideoTransformer3DModel": HUNYUAN_VIDEO,
    "LTX2VideoTransformer3DModel": LTX2,
    "LTXVideoTransformer3DModel": LTX,
    "MiniMaxH3ImageTransformer2DModel": MINIMAX_H3,
    "MiniMaxH3Transformer3DModel": MINIMAX_H3,
    "MochiTransformer3DModel": MOCHI,
    "PAN2Transformer3DModel": PAN2,
    "PixArtTransformer2DModel": PIXART,
    "QwenImageTransformer2DModel": QWEN_IMAGE,
    "SD3Transformer2DModel": SD3,
    "WanTransformer3DModel": WAN,
    "WanVACETransformer3DModel": WAN,
    "ZImageTransformer2DModel": Z_IMAGE,
}


def author_of_forward(model: nn.Module) -> type:
    """A subclass with a forward of its own may mix tokens in ways that its parent's plan misses."""
    return next(kind for kind in type(model).__mro__ if "forward" in vars(kind))


def built_in_plan(model: nn.Module) -> ModelPlan | None:
    kind = author_of_forward(model)
    known = kind.__module__.startswith("diffusers.") and kind.__name__ in PLANS
    return fitted(PLANS[kind.__name__], model) if known else None


def plan_for(model: nn.Module) -> ModelPlan:
    """Ringlet's plan for this model, to adapt with `dataclasses.replace`."""
    if plan := built_in_plan(model):
        return plan
    raise UnsupportedError(
        f"model is a {type(model).__name__}, which Ringlet has no plan to shard. Pass your own as "
        f"plan=ringlet.diffusers.ModelPlan(...), or use one of {', '.join(PLANS)}."
    )
