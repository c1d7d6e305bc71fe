"""What `ringlet generate` makes of its flags and lines, from a pipeline's class alone."""

import diffusers
import pytest
from PIL import Image
from typer.testing import CliRunner

from ringlet.cli import app
from ringlet.cli.generate.arguments import Task, call_for
from ringlet.cli.generate.prompts import prompts_in, read_pairs


def arguments_of(name, *pairs, **flags):
    task = Task.of(getattr(diffusers, f"{name}Pipeline"))
    return call_for(task, {"prompt": "a cat"} | flags | read_pairs(list(pairs))).arguments


@pytest.fixture(autouse=True)
def _picture(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.new("RGB", (8, 4)).save("a.png")


@pytest.mark.parametrize(
    ("name", "flags", "message", "advised"),
    [
        (
            "Flux",
            {"image": ["a.png"]},
            "--image is .* a FluxPipeline doesn't take",
            {"image": None},
        ),
        ("FluxFill", {"image": ["a.png"]}, "needs mask_image. Add --mask", {"mask": "a.png"}),
        ("FluxControl", {}, "needs control_image. Add --image", {"image": ["a.png"]}),
        ("QwenImageEdit", {}, "needs image. Add --image", {"image": ["a.png"]}),
        ("WanImageToVideo", {}, "needs image. Add --image", {"image": ["a.png"]}),
        ("FluxKontext", {"image": ["b.png"]}, "--image b.png didn't load", {"image": None}),
        ("Flux", {"negative_prompt": "x"}, "Add --set true_cfg_scale=4", {"true_cfg_scale": 4}),
        ("Wan", {"negative_prompt": "x", "guidance": 1}, "Add --guidance 4", {"guidance": 4}),
        ("Flux", {"hieght": 8}, "You may mean height", {"hieght": None, "height": 8}),
        ("Flux", {"generator": 1}, "Use --seed", {"generator": None, "seed": 1}),
        ("Flux", {"seed": "1"}, "seed is '1'. Write a whole number", {"seed": 1}),
        ("Flux", {"steps": 0}, "--steps is 0. Write a whole number", {"steps": 1}),
        ("Flux", {"guidance": "3,5"}, "is '3,5'. Write a value of type float", {"guidance": 3.5}),
        ("Wan", {"guidance": float("nan")}, "--guidance is NaN. Write a number", {"guidance": 3.5}),
        ("Flux", {"prompt": None}, "needs prompt. Add --prompt", {"prompt": "a"}),
    ],
)
def test_a_fault_is_named_and_the_advice_works(name, flags, message, advised):
    with pytest.raises(ValueError, match=message):
        arguments_of(name, **flags)
    assert arguments_of(name, **flags | advised)


def test_values_are_read_by_what_their_argument_takes():
    pairs = ["prompt_2=12", "sigmas=[1, 0.5]", "max-sequence-length=7", "ip_adapter_image=a.png"]
    found = arguments_of("Flux", *pairs, 'joint_attention_kwargs={"scale": 2}')
    assert found.pop("ip_adapter_image").size == (8, 4)
    assert found == {"prompt": "a cat", "prompt_2": "12", "sigmas": [1, 0.5]} | {
        "max_sequence_length": 7,
        "joint_attention_kwargs": {"scale": 2},
    }
    for text in ("false", "False"):
        assert arguments_of("Sana", f"clean_caption={text}")["clean_caption"] is False
    for pair in ("clean_caption=no", "guidance_scale=4,5"):
        with pytest.raises(ValueError, match="Write a value of type"):
            arguments_of("Sana", pair)


def test_guidance_reaches_the_argument_that_the_model_heeds():
    assert arguments_of("Flux", guidance=2) == {"prompt": "a cat", "guidance_scale": 2}
    expected = {"prompt": "a cat", "true_cfg_scale": 2, "negative_prompt": " "}
    assert arguments_of("QwenImage", guidance=2) == expected


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_no_line_in_another_encoding_is_drawn(tmp_path, encoding):
    (tmp_path / "lines").write_text("a café\nanother café", encoding)
    prompts = list(prompts_in([], "lines"))
    assert prompts
    for prompt in prompts:
        with pytest.raises(ValueError, match="isn't UTF-8"):
            prompt.settings()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--set steps", "--set is 'steps'. Write KEY=VALUE"),
        ("--lora b.safetensors:0.5", "there is no b.safetensors"),
        ("--lora some/lora:half", "After the colon, write a number"),
        ("--cache last-block", "Use first-block"),
        ("--cache first-block --verify", "Leave one out"),
        ("--prompt a --prompt b --verify", "Give only one"),
    ],
)
def test_bad_flags_start_no_rank(arguments, message):
    assert message in str(CliRunner().invoke(app, ["generate", *arguments.split()]).exception)
