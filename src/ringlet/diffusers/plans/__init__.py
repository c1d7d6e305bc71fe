"""How each family of models is sharded."""

from torch import nn

from ...common.errors import UnsupportedError
from .cogview import COGVIEW3_PLUS, COGVIEW4
from .cosmos import COSMOS
from .flux import (
    BRIA,
    BRIA_FIBO,
    CHROMA,
    FLUX,
    FLUX2,
    FLUX3,
    FLUX_CONTROLNET,
    LONGCAT_IMAGE,
    OVIS_IMAGE,
)
from .hidream import HIDREAM
from .hunyuan_image import HUNYUAN_DIT, HUNYUAN_IMAGE
from .joint_video import COGVIDEOX, EASYANIMATE, HUNYUAN_VIDEO, HUNYUAN_VIDEO_15, MOCHI, PAN2
from .kandinsky import KANDINSKY5, KANDINSKY6
from .ltx import LTX, LTX2
from .minimax import MINIMAX_H3
from .model_plan import ModelPlan, exists, fitted, queries_and_keys
from .pixart import PIXART
from .qwen_image import QWEN_IMAGE, QWEN_IMAGE_21, QWEN_IMAGE_CONTROLNET
from .sd3 import AURAFLOW, SD3, SD3_CONTROLNET
from .single_stream import IDEOGRAM4, KREA2, PRX
from .wan import HELIOS, SKYREELS_V2, WAN, WAN_ANIMATE, WAN_ANIMATE_2
from .z_image import LUMINA2, Z_IMAGE, Z_IMAGE_CONTROLNET

PLANS = {
    "AuraFlowTransformer2DModel": AURAFLOW,
    "BriaFiboTransformer2DModel": BRIA_FIBO,
    "BriaTransformer2DModel": BRIA,
    "ChromaTransformer2DModel": CHROMA,
    "ChronoEditTransformer3DModel": WAN,
    "CogVideoXTransformer3DModel": COGVIDEOX,
    "CogView3PlusTransformer2DModel": COGVIEW3_PLUS,
    "CogView4Transformer2DModel": COGVIEW4,
    "CosmosTransformer3DModel": COSMOS,
    "EasyAnimateTransformer3DModel": EASYANIMATE,
    "Flux2Transformer2DModel": FLUX2,
    "Flux3Transformer2DModel": FLUX3,
    "FluxControlNetModel": FLUX_CONTROLNET,
    "FluxTransformer2DModel": FLUX,
    "HeliosTransformer3DModel": HELIOS,
    "HiDreamImageTransformer2DModel": HIDREAM,
    "HunyuanDiT2DControlNetModel": HUNYUAN_DIT,
    "HunyuanDiT2DModel": HUNYUAN_DIT,
    "HunyuanImageTransformer2DModel": HUNYUAN_IMAGE,
    "HunyuanVideo15Transformer3DModel": HUNYUAN_VIDEO_15,
    "HunyuanVideoTransformer3DModel": HUNYUAN_VIDEO,
    "Ideogram4Transformer2DModel": IDEOGRAM4,
    "Kandinsky5Transformer3DModel": KANDINSKY5,
    "Kandinsky6Transformer3DModel": KANDINSKY6,
    "Krea2Transformer2DModel": KREA2,
    "LTX2VideoTransformer3DModel": LTX2,
    "LTXVideoTransformer3DModel": LTX,
    "LongCatImageTransformer2DModel": LONGCAT_IMAGE,
    "Lumina2Transformer2DModel": LUMINA2,
    "MiniMaxH3ImageTransformer2DModel": MINIMAX_H3,
    "MiniMaxH3Transformer3DModel": MINIMAX_H3,
    "MochiTransformer3DModel": MOCHI,
    "OvisImageTransformer2DModel": OVIS_IMAGE,
    "PAN2Transformer3DModel": PAN2,
    "PRXTransformer2DModel": PRX,
    "PixArtTransformer2DModel": PIXART,
    "QwenImage21Transformer2DModel": QWEN_IMAGE_21,
    "QwenImageControlNetModel": QWEN_IMAGE_CONTROLNET,
    "QwenImageTransformer2DModel": QWEN_IMAGE,
    "SD3ControlNetModel": SD3_CONTROLNET,
    "SD3Transformer2DModel": SD3,
    "SkyReelsV2Transformer3DModel": SKYREELS_V2,
    "WanAnimate2Transformer3DModel": WAN_ANIMATE_2,
    "WanAnimateTransformer3DModel": WAN_ANIMATE,
    "WanTransformer3DModel": WAN,
    "WanVACETransformer3DModel": WAN,
    "ZImageControlNetModel": Z_IMAGE_CONTROLNET,
    "ZImageTransformer2DModel": Z_IMAGE,
}
# These pad or pack the whole sequence themselves.
_UNSHARDABLE_PROCESSORS = "CogView4TrainingAttnProcessor", "QwenImage21FlexAttnProcessor"


def author_of_forward(model: nn.Module) -> type:
    """A subclass with a forward of its own may mix tokens in ways that its parent's plan misses."""
    return next(kind for kind in type(model).__mro__ if "forward" in vars(kind))


def built_in_plan(model: nn.Module) -> ModelPlan | None:
    kind = author_of_forward(model)
    plan = PLANS.get(kind.__name__) if kind.__module__.startswith("diffusers.") else None
    return fitted(plan, model) if plan and _suits(plan, model) else None


def _suits(plan: ModelPlan, model: nn.Module) -> bool:
    """A variant that the plan of its class doesn't suit is treated as a model without a plan."""
    if vars(model).get("attention_type") == "nabla":  # Kandinsky then reads all keys to pick some.
        return False
    processors = [type(getattr(x, "processor", None)).__name__ for x in model.modules()]
    if any(name in _UNSHARDABLE_PROCESSORS for name in processors):
        return False
    # A config with no blocks of some kind may lack the place at which a stream is split.
    layers = fitted(plan, model).attention.values()
    streams = {stream for text in layers for stream in queries_and_keys(text)[0]}
    return all(exists(model, next(iter(plan.split[stream]))) for stream in streams)


def plan_for(model: nn.Module) -> ModelPlan:
    """Ringlet's plan for this model, to adapt with `dataclasses.replace`."""
    if plan := built_in_plan(model):
        return plan
    raise UnsupportedError(
        f"model is a {type(model).__name__}, which Ringlet has no plan to shard. "
        "enable_parallelism shares only its attention and feed-forward modules. To shard all of "
        "it, pass your own plan=ringlet.diffusers.ModelPlan(...)."
    )
