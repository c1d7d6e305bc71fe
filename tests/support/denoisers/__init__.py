"""A tiny model of every diffusers class that has a plan, and input of odd lengths for it."""

from . import hunyuan_family, other_images, other_videos, wan_family, z_image_family  # noqa: F401
from .flux_family import flux
from .inputs import HEADS, TEXT_WIDTH, TIMESTEP, WIDTH, grid, padding, prompt, residuals, video
from .qwen_image_family import qwen_image
from .registry import CASES, available, build, input_for

__all__ = [
    "CASES",
    "HEADS",
    "TEXT_WIDTH",
    "TIMESTEP",
    "WIDTH",
    "available",
    "build",
    "flux",
    "grid",
    "input_for",
    "padding",
    "prompt",
    "qwen_image",
    "residuals",
    "video",
]
