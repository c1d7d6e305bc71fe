import math
import os
import re

import imageio.v3 as imageio
import pytest
import torch
from PIL import Image

from ringlet.cli.generate.saving import output_for, save
from ringlet.cli.generate.verify import Verification
from ringlet.shapes.model import ShapesPipeline
from ringlet.shapes.pictures import COLOURS
from tests.support.cases import GPU
from tests.support.commands import TORCHRUN
from tests.support.flux import draw, tiny_pipeline
from tests.support.generating import generate
from tests.support.pictures import assert_shows
from tests.support.wan import tiny_wan

SMALL = ["--height", "40", "--width", "24", "--steps", "2"]
DEFAULT_PROMPT = "A cat holding a sign that says hello"


def shape_in(picture):
    """Its colour and its shape, told by how it fills the box around it."""
    pixels = torch.as_tensor(picture).float()
    covered = (pixels - pixels[0, 0]).norm(dim=2) > 60
    mean = pixels[covered].mean(0)
    colour = min(COLOURS, key=lambda name: mean.dist(torch.tensor(COLOURS[name]).float()))
    box = covered[covered.sum(1) > 2][:, covered.sum(0) > 2].float()
    upper, lower = (half.mean() for half in box.chunk(2))
    if not box[len(box) // 2, box.shape[1] // 2]:
        return f"{colour} ring"
    if lower > 2 * upper:
        return f"{colour} triangle"
    shares = {"square": 1, "circle": math.pi / 4, "cross": 0.53}
    return f"{colour} {min(shares, key=lambda name: abs(shares[name] - box.mean()))}"


def test_the_first_run(tmp_path):
    done = generate(tmp_path, "--verify", fresh=True)
    assert done.returncode == 0, done.stderr
    assert re.match(r"Saved ringlet.png: backend cpu, ring 1 x Ulysses 2, [\d.]+ s", done.stdout)
    assert done.stdout.endswith("Verified.\n")
    assert done.stderr.count(" 0/12") == 1
    # Imports are silent, but for that of torchao, which diffusers imports if it is installed.
    assert all(re.search(r"/12 \[|torchao|Enum", x) for x in done.stderr.splitlines() if x)
    picture = imageio.imread(tmp_path / "ringlet.png")
    assert picture.shape == (256, 256, 3) and shape_in(picture) == "red circle"


def test_a_saved_model_under_torchrun(tmp_path):
    tiny_pipeline(heads=3).save_pretrained(tmp_path / "model")
    options = ["model", "--ring", 2, "--backend", "reference", "--verify", "-o", "a.jpg", *SMALL]
    options.append("--quantize")
    done = generate(tmp_path, *options, launcher=[*TORCHRUN, "--nproc-per-node=2"])
    assert done.returncode == 0, done.stderr
    assert (
        done.stdout.count("Saved a.jpg: backend reference with --quantize, ring 2 x Ulysses 1") == 1
    )
    settings = {"height": 40, "width": 24, "num_inference_steps": 2}
    assert_shows(tmp_path / "a.jpg", tiny_pipeline(heads=3), DEFAULT_PROMPT, **settings)


@GPU
def test_on_hopper_over_nccl(tmp_path):
    done = generate(tmp_path, "--ring", 2, "--ulysses", 2, "--verify", env=os.environ)
    print(done.stdout)
    assert done.returncode == 0, done.stderr
    assert "backend hopper, ring 2 x Ulysses 2" in done.stdout and "Verified." in done.stdout


@GPU
def test_compiled_over_nccl(tmp_path):
    done = generate(tmp_path, "--ulysses", 2, "--compile", "--verify", env=os.environ)
    assert done.returncode == 0, done.stderr
    assert "backend hopper, compiled" in done.stdout and "Verified." in done.stdout
    assert "without a CUDA graph" not in done.stderr
    assert shape_in(imageio.imread(tmp_path / "ringlet.png")) == "red circle"


@pytest.mark.parametrize("prompt", ["blue square", "green triangle", "yellow ring", "purple cross"])
def test_the_built_in_model_draws_its_prompt(prompt):
    [picture] = ShapesPipeline.trained()(f"A {prompt}.", torch.Generator().manual_seed(0)).images
    assert shape_in(picture * 255) == prompt


def test_verify_fails_on_a_slightly_wrong_attention():
    pipeline = tiny_pipeline()
    verification = Verification(pipeline)
    layer = pipeline.transformer.single_transformer_blocks[0].attn
    fault = layer.register_forward_hook(lambda _, __, out: out * 1.01)
    image = draw(pipeline)
    fault.remove()
    with pytest.raises(RuntimeError, match=r"beyond rounding\. Difference"), torch.no_grad():
        verification.finish(image, lambda: draw(pipeline))


def test_a_video_pipeline(tmp_path):
    pytest.importorskip("imageio_ffmpeg")
    tiny_wan().save_pretrained(tmp_path / "model")
    sizes = ["--frames", 5, "--height", 16, "--width", 48, "--steps", 2]
    done = generate(tmp_path, "model", "--verify", *sizes)
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith("Saved ringlet.mp4") and done.stdout.endswith("Verified.\n")
    settings = {"num_frames": 5, "height": 16, "width": 48, "num_inference_steps": 2}
    assert_shows(tmp_path / "ringlet.mp4", tiny_wan(), DEFAULT_PROMPT, **settings)


def test_a_video_is_saved_as_an_animation_but_not_as_a_still(tmp_path):
    video = torch.randint(256, (3, 8, 8, 3)).byte()  # So few colours fit a GIF's palette.
    save(video, output_for(tmp_path / "a.gif", is_video=True), fps=10)
    assert torch.tensor(imageio.imread(tmp_path / "a.gif")).equal(video)
    assert Image.open(tmp_path / "a.gif").info["duration"] == 100
    with pytest.raises(ValueError, match="this model makes video"):
        output_for("a.png", is_video=True)
