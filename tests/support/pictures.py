"""Comparing a saved picture or video with what a pipeline draws in one process, without Ringlet."""

import imageio.v3 as imageio
import torch
from diffusers.utils import export_to_video
from PIL import Image


def drawn(pipeline, prompt, seed=0, **settings):
    """[frames, height, width, 3], from 0 to 255."""
    generator = torch.Generator().manual_seed(seed)
    batch = pipeline(prompt=prompt, generator=generator, output_type="np", **settings)[0]
    return torch.from_numpy(batch).flatten(0, -4) * 255


def assert_shows(file, pipeline, prompt, rounding=torch.round, **settings):
    """The file is many times closer to the pipeline's result than another seed's result is.

    Both go through the file's codec, so that its loss doesn't count.
    """

    def distance(seed):
        pixels = rounding(drawn(pipeline, prompt, seed, **settings)).byte().numpy()
        frames, other = [Image.fromarray(x) for x in pixels], file.with_stem(f"seed-{seed}")
        if file.suffix == ".mp4":
            export_to_video(frames, str(other), fps=16)
        else:
            frames[0].save(other)
        found, expected = (torch.tensor(imageio.imread(x)).float() for x in (file, other))
        assert found.shape == expected.shape
        return (found - expected).abs().mean()

    assert distance(0) < distance(1) / 4
