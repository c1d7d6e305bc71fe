"""`ringlet generate` with input pictures, guidance, adapters, sound and many prompts."""

import json
import subprocess

import diffusers
import imageio.v3 as imageio
import pytest
import torch
from PIL import Image

from ringlet.shapes.model import ShapesPipeline
from tests.launcher.test_requests import save_lora
from tests.support import editors
from tests.support.cases import noise
from tests.support.commands import python
from tests.support.flux import tiny_pipeline
from tests.support.generating import ON_CPU, generate
from tests.support.pictures import assert_shows, drawn

SMALL = ["--height", 32, "--width", 48, "--steps", 2]
SIZES = {"height": 32, "width": 48, "num_inference_steps": 2}


@pytest.fixture
def pictures(tmp_path):
    picture = Image.fromarray((noise(32, 48, 3).sigmoid() * 255).byte().numpy())
    mask = Image.new("RGB", (48, 32))
    mask.paste("white", (0, 0, 24, 32))
    picture.save(tmp_path / "picture.png")
    mask.save(tmp_path / "mask.png")
    return picture, mask


def run(folder, pipeline, *arguments):
    pipeline.save_pretrained(folder / "model")
    done = generate(folder, "model", "--prompt", "a cat", *SMALL, *arguments)
    assert done.returncode == 0, done.stderr
    return done


def assert_draws(file, pipeline, prompt="a cat", **settings):
    """To the last bit but for rounding, which a wrong or dropped argument would far exceed."""
    expected = drawn(pipeline, prompt, **SIZES | settings)[0]
    assert (torch.tensor(imageio.imread(file)) - expected).abs().max() < 0.6


def test_wan_image_to_video(tmp_path, pictures):
    options = ["--image", "picture.png", "--frames", 6, "--guidance", 3, "--negative-prompt", "dim"]
    done = run(tmp_path, editors.wan_image_to_video(), *options, "--verify")
    assert "2 guidance branches, shared VAE" in done.stdout and "Verified." in done.stdout
    assert "--frames is 6, which the model made 5." in done.stderr
    given = {"image": pictures[0], "num_frames": 5, "guidance_scale": 3, "negative_prompt": "dim"}
    assert_shows(tmp_path / "ringlet.mp4", editors.wan_image_to_video(), "a cat", **SIZES, **given)


def test_flux_fill(tmp_path, pictures):
    options = ["--image", "picture.png", "--mask", "mask.png", "--guidance", 9, "--shard-weights"]
    done = run(tmp_path, editors.flux_fill(), *options, "--set", "max_sequence_length=9")
    assert "sharded weights" in done.stdout
    given = {"image": pictures[0], "mask_image": pictures[1], "guidance_scale": 9}
    assert_draws(tmp_path / "ringlet.png", editors.flux_fill(), **given, max_sequence_length=9)


def test_qwen_image_edit(tmp_path, pictures):
    options = ["--image", "picture.png", "--guidance", 2, "--ring", 2, "--width", 64]
    run(tmp_path, editors.qwen_image_edit(), *options)
    given = {"image": pictures[0], "true_cfg_scale": 2, "negative_prompt": " ", "width": 64}
    assert_draws(tmp_path / "ringlet.png", editors.qwen_image_edit(), **given)


def test_loras_a_cache_and_several_results(tmp_path):
    save_lora(tmp_path)
    name = "pytorch_lora_weights.safetensors"
    options = ["--lora", f"{name}:0.5", "--lora", name, "--cache", "first-block:9", "--steps", 3]
    options += ["--negative-prompt", "dim", "--set", "true_cfg_scale=4", "--set", "prompt_2=12"]
    run(tmp_path, tiny_pipeline(2), *options, "--prompt", "a dog", "--no-parallel-vae")
    alone = tiny_pipeline(2)
    alone.load_lora_weights(tmp_path, weight_name=name, adapter_name="a")
    alone.set_adapters("a", 1.5)
    alone.transformer.enable_cache(diffusers.FirstBlockCacheConfig(9))
    given = {"negative_prompt": "dim", "true_cfg_scale": 4, "num_inference_steps": 3}
    assert_draws(tmp_path / "ringlet-0001.png", alone, "a cat", prompt_2="12", **given)
    assert_draws(tmp_path / "ringlet-0002.png", alone, "a dog", prompt_2="12", **given)


def test_a_lora_for_another_model_is_refused(tmp_path):
    from safetensors.torch import save_file

    save_file({"other.to_q.lora_A.weight": torch.ones(4, 4)}, tmp_path / "other.safetensors")
    tiny_pipeline(1).save_pretrained(tmp_path / "model")
    done = generate(tmp_path, "model", "--ulysses", 1, "--lora", "other.safetensors")
    assert done.stderr.startswith("Error: --lora other.safetensors didn't load"), done.stderr


def test_a_video_keeps_its_sound(tmp_path):
    ffmpeg = pytest.importorskip("imageio_ffmpeg").get_ffmpeg_exe()
    if not hasattr(diffusers, "LTX2Pipeline"):
        pytest.skip("This diffusers has no model that makes sound.")
    run(tmp_path, editors.ltx2(), "--frames", 9, "--width", 32, "--set", "max_sequence_length=8")
    assert imageio.immeta(tmp_path / "ringlet.mp4")["fps"] == 24
    command = [ffmpeg, "-i", tmp_path / "ringlet.mp4", "-map", "0:a", "-f", "f32le", "-"]
    heard = torch.frombuffer(bytearray(subprocess.check_output(command)), dtype=torch.float32)
    given = SIZES | {"num_frames": 9, "width": 32, "max_sequence_length": 8}
    [made] = editors.ltx2()("a cat", generator=torch.manual_seed(0), **given).audio
    made = made.T.flatten()
    assert torch.cosine_similarity(heard[: len(made)], made, 0) > 0.9


LINES = [
    "a red circle",
    "",
    json.dumps({"prompt": "blue square", "seed": 3, "width": 16, "output": "own.png"}),
    "a cat",
    '{"prompt": "a red circle"',
    json.dumps({"prompt": "a red circle", "width": 30}),
    json.dumps({"prompt": "green ring", "num_inference_steps": 1, "output": "own.png"}),
    "   ",
]


@pytest.mark.parametrize("source", ["a file from Windows", "stdin"])
def test_a_bad_line_loses_no_other_and_nothing_is_overwritten(tmp_path, source):
    (tmp_path / "ringlet-0001.png").write_text("earlier")
    if source == "stdin":
        (tmp_path / "lines").write_text("\n".join(LINES))
        program = "import sys; sys.stdin = open('lines'); import ringlet.__main__"
        done = python("-c", program, "generate", "--prompts", "-", *SMALL, cwd=tmp_path, env=ON_CPU)
    else:
        (tmp_path / "lines").write_text("\n".join(LINES), "utf-8-sig", newline="\r\n")
        done = generate(tmp_path, "--prompts", "lines", *SMALL)
    assert done.returncode == 1
    assert done.stderr.endswith("Error: 3 of the prompts failed, for the reasons above.\n")
    name = source if source == "stdin" else "lines"
    for number, words in [(4, "prompt is 'a cat'"), (5, "It begins with {"), (6, "--width is 30")]:
        assert f"Line {number} of {name} failed: {words}" in done.stderr
    alone = ShapesPipeline.trained()
    assert (tmp_path / "ringlet-0001.png").read_text() == "earlier"
    assert_draws(tmp_path / "ringlet-0001-2.png", alone, "a red circle")
    assert_draws(tmp_path / "own.png", alone, "blue square", seed=3, width=16)
    assert_draws(tmp_path / "own-2.png", alone, "green ring", num_inference_steps=1)
    assert len(list(tmp_path.glob("*.png"))) == 4
