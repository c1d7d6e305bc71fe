"""Finding a pipeline's models by their roles. A model that is passed alone has one role."""

from typing import Any

from torch import nn

from . import internals

FRAME_ARGUMENTS = "num_frames", "video_length", "frames"  # Each is some video pipeline's name.
_DENOISERS = "transformer", "unconditional_transformer", "unet"


def is_pipeline(target: Any) -> bool:
    bases = {kind.__name__ for kind in type(target).__mro__}
    return isinstance(target, internals.diffusers.DiffusionPipeline) or "ModularPipeline" in bases


def denoisers(target: Any) -> list[Any]:
    if not is_pipeline(target) and isinstance(target, nn.Module):
        return [_bare(target)]
    if models := _named(target, _DENOISERS) if is_pipeline(target) else []:
        return models
    raise TypeError(
        f"model is a {type(target).__name__}, which has no transformer. Pass the model itself, or "
        "if it is a modular pipeline, call its `load_components` first."
    )


def controlnets(target: Any) -> list[Any]:
    """Several at once are held by a wrapper, in `nets`."""
    found = _named(target, ("controlnet",)) if is_pipeline(target) else []
    return _each_once([net for model in found for net in getattr(model, "nets", [model])])


def text_encoders(target: Any) -> list[Any]:
    return _named(target, ("text_encoder",)) if is_pipeline(target) else []


def vaes(target: Any) -> list[Any]:
    found = _named(target, ("vae", "movq", "vqvae")) if is_pipeline(target) else [_bare(target)]
    return [model for model in found if is_vae(model)]


def is_vae(model: Any) -> bool:
    return isinstance(model, nn.Module) and hasattr(model, "decode") and hasattr(model, "decoder")


def _named(pipeline: Any, prefixes: tuple[str, ...]) -> list[Any]:
    found = [x for name, x in pipeline.components.items() if name.startswith(prefixes)]
    return _each_once([x for x in found if isinstance(x, nn.Module)])


def _each_once(models: list[Any]) -> list[Any]:
    return list(dict.fromkeys(map(_bare, models)))


def _bare(model: Any) -> Any:
    return getattr(model, "_orig_mod", model)  # without the wrapper of `torch.compile`
