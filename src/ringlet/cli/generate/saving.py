"""Saving a result, which is uint8 [frames, height, width, 3], and trying that beforehand."""

import itertools
import os
import tempfile
import wave
from pathlib import Path
from typing import NamedTuple

import torch
from PIL import Image
from torch import Tensor

from ...common.errors import one_line

_ANIMATED = (".mp4", ".gif", ".webp")


class Sound(NamedTuple):
    samples: Tensor  # [channels, samples], from -1 to 1
    rate: int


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


def output_for(output: str | Path | None, is_video: bool) -> Path:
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


def unused(path: Path) -> Path:
    """That name if it is free, and otherwise the first that is, with -2, -3 and so on."""
    others = (path.with_stem(f"{path.stem}-{n}") for n in itertools.count(2))
    return next(x for x in itertools.chain([path], others) if not os.path.lexists(x))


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
            save(torch.zeros(frames, 16, 16, 3, dtype=torch.uint8), trial, fps=16)
            trial.stat()  # A failure of ffmpeg may show only in that there is no file.
        except Exception as error:
            raise ValueError(
                f"--output {output} can't be saved in that format. {advice} {one_line(error)}"
            ) from error


def save(pixels: Tensor, path: Path, fps: float, sound: Sound | None = None) -> None:
    if path.suffix.lower() == ".mp4":
        return _save_mp4(pixels, path, fps, sound)
    first, *rest = [Image.fromarray(x) for x in pixels.numpy()]
    if rest:
        first.save(path, save_all=True, append_images=rest, duration=round(1000 / fps), loop=0)
    else:
        first.save(path)


def _save_mp4(pixels: Tensor, path: Path, fps: float, sound: Sound | None) -> None:
    import imageio

    with tempfile.TemporaryDirectory() as folder:
        track = {}
        if sound:
            track = {"audio_path": f"{folder}/sound.wav", "audio_codec": "aac"}
            with wave.open(track["audio_path"], "wb") as file:
                file.setparams((len(sound.samples), 2, sound.rate, 0, "NONE", ""))
                file.writeframes((sound.samples.clamp(-1, 1) * 32767).short().T.numpy().tobytes())
        # The quality is that of diffusers' `export_to_video`.
        with imageio.get_writer(path, fps=fps, quality=5.0, **track) as writer:
            for frame in pixels.numpy():
                writer.append_data(frame)
