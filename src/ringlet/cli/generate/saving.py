"""Saving a result: [frames, height, width, 3], from 0 to 1."""

import os
from pathlib import Path

from PIL import Image
from torch import Tensor

_ANIMATED = (".mp4", ".gif", ".webp")


def check_output(output: Path) -> None:
    suffix = output.suffix.lower()
    if suffix not in _ANIMATED and Image.registered_extensions().get(suffix) not in Image.SAVE:
        raise ValueError(
            f"--output {output} isn't named like an image or a video. End it in .png, .jpg or .mp4."
        )
    if not (output.parent.is_dir() and os.access(output.parent, os.W_OK)):
        raise ValueError(f"--output {output} isn't in a writable folder. Create the folder first.")


def output_for(output: str | None, is_video: bool) -> Path:
    path = Path(output or ("ringlet.mp4" if is_video else "ringlet.png"))
    if is_video and path.suffix.lower() not in _ANIMATED:
        raise ValueError(f"--output is {path}, but this model makes video. End it in {_ANIMATED}.")
    if not is_video and path.suffix.lower() == ".mp4":
        raise ValueError(f"--output is {path}, but this model makes images. End it in .png.")
    return path


def save(result: Tensor, path: Path, fps: int) -> None:
    first, *rest = [Image.fromarray(x) for x in (result * 255).round().byte().numpy()]
    if path.suffix.lower() == ".mp4":
        from diffusers.utils import export_to_video

        export_to_video([first, *rest], str(path), fps=fps)
    elif rest:
        first.save(path, save_all=True, append_images=rest, duration=round(1000 / fps), loop=0)
    else:
        first.save(path)
