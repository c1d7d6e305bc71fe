"""What is known of the models' tokens, beyond their plans. The tests check each entry."""

from collections.abc import Callable
from typing import Any

from torch import nn

from ..plans import author_of_forward, built_in_plan
from ..plans.model_plan import ModelPlan
from .tiles import Grid

# Of a model's config and arguments. A string says why the tokens must stay in their order.
GridOf = Callable[[Any, dict[str, Any]], Grid | str]


def _patches(sizes: Any, patch: Any, offset: int = 0) -> Grid:
    frames, height, width = (n // side for n, side in zip(sizes, patch, strict=True))
    return Grid(frames, height, width, offset)


def _wan(config: Any, given: dict[str, Any]) -> Grid:
    return _patches(given["hidden_states"].shape[2:], config.patch_size)


def _hunyuan_video(config: Any, given: dict[str, Any]) -> Grid | str:
    if config.get("image_condition_type") == "token_replace":
        return "its blocks find the first frame by its position"
    patch = config.get("patch_size_t", 1), config.patch_size, config.patch_size
    return _patches(given["hidden_states"].shape[2:], patch)


def _cogvideox(config: Any, given: dict[str, Any]) -> Grid:
    _, frames, _, height, width = given["hidden_states"].shape
    patch = config.patch_size_t or 1, config.patch_size, config.patch_size
    return _patches((frames, height, width), patch, given["encoder_hidden_states"].shape[1])


def _ltx(config: Any, given: dict[str, Any]) -> Grid | str:
    frames, height, width = (int(given.get(x) or 0) for x in ("num_frames", "height", "width"))
    if frames * height * width != given["hidden_states"].shape[1]:
        return "num_frames, height and width don't describe its tokens"
    return Grid(frames, height, width)


def _sd3(config: Any, given: dict[str, Any]) -> Grid:
    patch = 1, config.patch_size, config.patch_size
    return _patches((1, *given["hidden_states"].shape[2:]), patch)


# Between split and gather, these read a token's position only from tensors that their plans split.
GRIDS: dict[str, GridOf] = {
    "ChronoEditTransformer3DModel": _wan,
    "CogVideoXTransformer3DModel": _cogvideox,
    "HunyuanVideo15Transformer3DModel": _hunyuan_video,
    "HunyuanVideoTransformer3DModel": _hunyuan_video,
    "LTXVideoTransformer3DModel": _ltx,
    "MochiTransformer3DModel": _hunyuan_video,
    "SD3Transformer2DModel": _sd3,
    "WanTransformer3DModel": _wan,
    "WanVACETransformer3DModel": _wan,
}
# These put the text among the other tokens before their plans see any of them.
MIX_IN_THEIR_TEXT = {
    "Krea2Transformer2DModel",
    "Lumina2Transformer2DModel",
    "MiniMaxH3ImageTransformer2DModel",
    "MiniMaxH3Transformer3DModel",
    "ZImageTransformer2DModel",
}


def name_under(model: nn.Module, plan: ModelPlan) -> str | None:
    """The model's name in these tables, unless the plan has streams of the user's own."""
    ours = built_in_plan(model)
    fields = "split", "gather", "attention", "sparse"
    is_ours = ours and all(getattr(ours, x) == getattr(plan, x) for x in fields)
    return author_of_forward(model).__name__ if is_ours else None
