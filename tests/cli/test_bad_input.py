"""`ringlet generate` refuses bad input with one line, and before it loads any weights if it can."""

import json
import os
import shutil

import diffusers
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from ringlet.cli.generate.loading import load, pipeline_class
from ringlet.cli.generate.saving import check_output, output_for, save
from tests.support.commands import python
from tests.support.flux import tiny_pipeline
from tests.support.generating import ON_CPU, generate

ALONE = ["--ulysses", 1]


def assert_one_line(done, message):
    assert done.returncode == 1
    assert done.stderr.startswith(f"Error: {message}") and done.stderr.count("\n") == 1, done.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--backend", "hopper"], "--backend hopper is missing: it needs an NVIDIA GPU"),
        (["-o", "missing/a.png"], "--output missing/a.png isn't in a writable folder"),
        (["-o", "a.txt"], "--output a.txt isn't named like an image"),
        (["-o", "x.h5"], "--output x.h5 can't be saved in that format. End it in .png"),
        (["./nowhere"], "MODEL './nowhere' didn't load"),
        (["--prompt", "a cat"], "prompt is 'a cat', but the built-in model knows only a colour"),
        (["--ring", 1, "--width", 30], "--width is 30. This model needs a multiple of 8"),
    ],
)
def test_bad_input_gives_one_message(tmp_path, arguments, message):
    assert_one_line(generate(tmp_path, *arguments), message)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        (None, [], "MODEL '.' didn't load"),
        ("WanPipeline", ["-o", "a.png"], "--output is a.png, but this model makes video"),
        ("WanPipeline", [], "--output ringlet.mp4 is a folder"),
        ("FluxPipeline", ["-o", "a.mp4"], "--output is a.mp4, but this model makes images"),
        ("FluxPipeline", ["--frames", 5], "--frames is 5, but this model makes images"),
        ("DDPMPipeline", [], "A DDPMPipeline takes no prompt. Name a model that draws from one"),
    ],
)
def test_a_models_index_is_enough_to_refuse(tmp_path, name, arguments, message):
    (tmp_path / "model_index.json").write_text(json.dumps({"_class_name": name} if name else {}))
    (tmp_path / "ringlet.mp4").mkdir()
    assert_one_line(generate(tmp_path, ".", *ALONE, *arguments), message)


def test_so_is_that_of_a_model_from_the_hub(tmp_path):
    cached, commit = tmp_path / "models--some--wan", "0" * 40
    (snapshot := cached / "snapshots" / commit).mkdir(parents=True)
    (snapshot / "model_index.json").write_text('{"_class_name": "WanPipeline"}')
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text(commit)
    program = "import huggingface_hub.constants as x; x.HF_HUB_CACHE = '.'; import ringlet.__main__"
    arguments = ["generate", "some/wan", *ALONE, "-o", "a.jpg"]
    done = python("-c", program, *arguments, cwd=tmp_path, env=ON_CPU)
    assert_one_line(done, "--output is a.jpg, but this model makes video")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # of Pillow's oldest formats
def test_any_suffix_is_either_saved_or_refused_beforehand(tmp_path):
    saved = set()
    for suffix in Image.registered_extensions().keys() - {".icns"}:  # That one takes a second.
        try:
            output = output_for(tmp_path / f"a{suffix}", is_video=False)
        except ValueError as error:
            assert str(error).startswith("--output")
        else:
            save(torch.randint(256, (1, 24, 40, 3)).byte(), output, fps=16)
            saved.add(suffix)
    assert {file.suffix for file in tmp_path.iterdir()} == saved >= {".png", ".jpg", ".tif", ".pdf"}


def test_a_file_that_cannot_be_written_is_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "folder.png").mkdir()
    (tmp_path / "link.png").symlink_to("missing/a.png")
    (tmp_path / "loop.png").symlink_to("loop.png")
    (tmp_path / "kept.png").write_text("earlier")
    faults = {
        "folder.png": "is a folder",
        "link.png": "isn't in a writable folder",
        "kept.png/a.png": "isn't in a writable folder",
        "loop.png": "can't be written",
        f"{'a' * 300}.png": "can't be written: File name too long",
    }
    for name, fault in faults.items():
        with pytest.raises(ValueError, match=fault):
            check_output(tmp_path / name)
    check_output(tmp_path / "kept.png")
    assert (tmp_path / "kept.png").read_text() == "earlier" and len(os.listdir()) == 4
    monkeypatch.setattr(os, "access", lambda *_: False)  # Root may write to any file.
    with pytest.raises(ValueError, match="is read-only"):
        check_output(tmp_path / "kept.png")


def test_a_video_without_ffmpeg_is_refused_but_can_be_a_gif(tmp_path, monkeypatch):
    pytest.importorskip("imageio_ffmpeg")
    monkeypatch.setenv("IMAGEIO_FFMPEG_EXE", str(tmp_path / "missing"))
    with pytest.raises(ValueError, match=r"can't be saved in that format. End it in \.gif"):
        output_for(tmp_path / "a.mp4", is_video=True)
    assert output_for(tmp_path / "a.gif", is_video=True) == tmp_path / "a.gif"


@pytest.mark.parametrize(
    "index", ["", "[]", "7", '{"_class_name": "Nothing"}', '{"_class_name": "AutoencoderKL"}']
)
def test_an_index_must_name_a_pipeline(tmp_path, index):
    (tmp_path / "model_index.json").write_text(index)
    for model in (tmp_path, tmp_path / "model_index.json"):
        with pytest.raises(ValueError, match=r"didn't load\. Name a diffusers pipeline's folder"):
            pipeline_class(str(model))


@pytest.fixture(scope="module")
def sound_model(tmp_path_factory):
    tiny_pipeline(heads=1).save_pretrained(folder := tmp_path_factory.mktemp("model"))
    assert pipeline_class(str(folder)) is diffusers.FluxPipeline
    return folder


@pytest.mark.parametrize("damage", ["no weights", "cut short", "one weight less", "config"])
@pytest.mark.filterwarnings("ignore::FutureWarning")  # as the command does
def test_a_damaged_part_is_blamed_on_the_model(sound_model, tmp_path, damage):
    shutil.copytree(sound_model, tmp_path, dirs_exist_ok=True)
    [weights] = tmp_path.glob("transformer/*.safetensors")
    if damage == "no weights":
        weights.unlink()
    elif damage == "cut short":
        weights.write_bytes(weights.read_bytes()[:999])
    elif damage == "one weight less":
        rest = {name: x.clone() for name, x in list(load_file(weights).items())[1:]}
        save_file(rest, weights)
    else:
        weights.with_name("config.json").write_text("[]")
    with pytest.raises(ValueError, match=r"MODEL .* didn't load"):
        load(str(tmp_path), torch.float32)


def test_a_model_that_loads_but_cannot_run_gives_one_line(sound_model, tmp_path):
    shutil.copytree(sound_model, tmp_path, dirs_exist_ok=True)
    index = json.loads((tmp_path / "model_index.json").read_text())
    (tmp_path / "model_index.json").write_text(json.dumps(index | {"text_encoder": [None, None]}))
    assert_one_line(generate(tmp_path, ".", *ALONE), "")
