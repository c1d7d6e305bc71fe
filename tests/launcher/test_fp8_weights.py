"""FP8 weights on launched ranks. On a CPU the ranks are forks, so they inherit the emulation."""

import contextlib
import sys

import imageio.v3 as imageio
import pytest
import torch

import ringlet
from ringlet.cli import main
from ringlet.diffusers import quantize_weights
from ringlet.shapes.model import ShapesPipeline
from tests.launcher.test_requests import TWO
from tests.support.cases import GPU
from tests.support.fp8_weights import fp8_anywhere, quantized
from tests.support.owners import in_an_owner
from tests.support.pictures import drawn

pytest.importorskip("torchao")
HAS_GPU = torch.cuda.is_available()
on_the_device_at_hand = GPU if HAS_GPU else lambda test: test
SMALL = {"height": 32, "width": 32, "num_inference_steps": 2}


def in_bf16():
    return ShapesPipeline.trained(torch.bfloat16)


def in_fp8():
    return quantized(in_bf16().to("cuda" if HAS_GPU else "cpu"))


def picture(load, prepare=lambda pipe: None):
    with ringlet.launch(load, TWO) as pipe:
        prepare(pipe)
        return drawn(pipe, "a red circle", **SMALL)[0].round().byte()


def picture_from_the_command(file):
    sys.argv = ["ringlet", "generate", "--fp8-weights", "--dtype=bfloat16", "--no-compile"]
    sys.argv += ["--ulysses=2", "--height=32", "--width=32", "--steps=2", f"-o{file}"]
    with contextlib.suppress(SystemExit):
        main()
    return torch.tensor(imageio.imread(file))


@on_the_device_at_hand
@in_an_owner
def test_the_function_and_the_flag_quantize_every_rank(tmp_path):
    """Any other split of the tokens would round the activations anew, so all have the same one."""
    with contextlib.nullcontext() if HAS_GPU else fp8_anywhere():
        expected = picture(in_fp8)
        assert picture(in_bf16, quantize_weights).equal(expected)
        assert picture_from_the_command(tmp_path / "out.png").equal(expected)
        assert not picture(in_bf16).equal(expected)
