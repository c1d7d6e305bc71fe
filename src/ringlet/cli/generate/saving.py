"""Saving a result, which is [frames, height, width, 3] from 0 to 1, and trying that beforehand."""

import os
import tempfile
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor

from ..failure import one_line

_ANIMATED = (".mp4", ".gif", ".webp")


def check_output(output: Path) -> None:
    """All that can be told without the model, and without importing diffusers."""
    suffix = output.suffix.lower()
    if suffix not in _ANIMATED and Image.registered_extensions().get(suffix) not in Image.SAVE:
        raise ValueError(
            f"--output {output} isn't named like an image or a video. End it in .png, .jpg or .mp4."
        )
    _try_file(output)
    if suffix != ".mp4":
        _try_format(output, frames=1, advice="End it in .png, .jpg or .mp4.")


def output_for(output: str | None, is_video: bool) -> Path:
    path = Path(output or ("ringlet.mp4" if is_video else "ringlet.png"))
    if is_video and path.suffix.lower() not in _ANIMATED:
        raise ValueError(
            f"--output is {path}, but this model makes video. End it in .mp4, .gif or .webp."
        )
    if not is_video and path.suffix.lower() == ".mp4":
        raise ValueError(f"--output is {path}, but this model makes images. End it in .png.")
    check_output(path)
    if is_video:
        advice = "End it in .gif, or run `pip install 'ringlet[models]'`."
        _try_format(path, frames=2, advice=advice)
    return path


def _try_file(output: Path) -> None:
    """It leaves an existing file as it is, and no new one."""
    target = Path(os.path.realpath(output))
    if os.path.exists(target):
        if target.is_dir() or not os.access(target, os.W_OK):
            fault = "a folder" if target.is_dir() else "read-only"
            raise ValueError(f"--output {output} is {fault}. Choose another name.")
        return
    if not (os.path.isdir(target.parent) and os.access(target.parent, os.W_OK)):
        raise ValueError(f"--output {output} isn't in a writable folder. Create the folder first.")
    try:
        target.touch(exist_ok=False)
        try:
            target.write_bytes(b"?")  # A full disk may still have room for an empty file.
        finally:
            target.unlink()
    except OSError as error:
        raise ValueError(
            f"--output {output} can't be written: {error.strerror}. Choose another path."
        ) from error


def _try_format(output: Path, frames: int, advice: str) -> None:
    """Pillow lists formats that it has no encoder for, or none for colour. MP4 needs ffmpeg."""
    with tempfile.TemporaryDirectory() as folder:
        trial = Path(folder, f"trial{output.suffix}")
        try:
            save(torch.zeros(frames, 16, 16, 3), trial, fps=16)
            trial.stat()  # A failure of ffmpeg may show only in that there is no file.
        except Exception as error:
            raise ValueError(
                f"--output {output} can't be saved in that format. {advice} {one_line(error)}"
            ) from error


def save(result: Tensor, path: Path, fps: int) -> None:
    first, *rest = [Image.fromarray(x) for x in (result * 255).round().byte().numpy()]
    if path.suffix.lower() == ".mp4":
        from diffusers.utils import export_to_video

        export_to_video([first, *rest], str(path), fps=fps)
    elif rest:
        first.save(path, save_all=True, append_images=rest, duration=round(1000 / fps), loop=0)
    else:
        first.save(path)
