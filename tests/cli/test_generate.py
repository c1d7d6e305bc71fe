import os
import re
import signal
import subprocess
import sys
import time

import psutil
import pytest
import torch
from PIL import Image

from ringlet.cli.generate.built_in import built_in_pipeline
from ringlet.cli.generate.verify import Verification
from tests.support.cases import GPU
from tests.support.flux import draw

GENERATE = ["-m", "ringlet", "generate"]
SMALL = ["--height", "40", "--width", "24", "--steps", "2"]
ON_CPU = os.environ | {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1"}


def python(folder, *arguments, env=ON_CPU):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)


def test_the_first_run(tmp_path):
    done = python(tmp_path, *GENERATE, "--verify")
    assert done.returncode == 0, done.stderr
    assert re.match(r"Saved ringlet.png: backend cpu, ring 1 x Ulysses 2, [\d.]+ s", done.stdout)
    assert done.stdout.endswith("Verified.\n")
    assert done.stderr.count(" 0/4") == 1
    assert Image.open(tmp_path / "ringlet.png").size == (256, 256)


def test_a_saved_model_under_torchrun(tmp_path):
    built_in_pipeline(heads=3).save_pretrained(tmp_path / "model")
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    options = ["model", "--ring", 2, "--backend", "reference", "--verify", "-o", "a.jpg", *SMALL]
    options.append("--quantize")
    done = python(tmp_path, *torchrun, "--nproc-per-node=2", *GENERATE, *options)
    assert done.returncode == 0, done.stderr
    assert (
        done.stdout.count("Saved a.jpg: backend reference with --quantize, ring 2 x Ulysses 1") == 1
    )
    assert Image.open(tmp_path / "a.jpg").size == (24, 40)


@GPU
def test_on_hopper_over_nccl(tmp_path):
    done = python(tmp_path, *GENERATE, "--ring", 2, "--ulysses", 2, "--verify", env=os.environ)
    print(done.stdout)
    assert done.returncode == 0, done.stderr
    assert "backend hopper, ring 2 x Ulysses 2" in done.stdout and "Verified." in done.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--backend", "hopper"], "--backend hopper is missing: it needs an NVIDIA GPU"),
        (["-o", "missing/a.png"], "--output missing/a.png isn't in a writable folder"),
        (["-o", "a.txt"], "--output a.txt isn't named like an image"),
        (["./nowhere"], "MODEL './nowhere' didn't load"),
        (["--ring", 1, "--width", 30], "--width is 30. This model needs a multiple of 8"),
    ],
)
def test_bad_input_gives_one_message(tmp_path, arguments, message):
    done = python(tmp_path, *GENERATE, *arguments)
    assert done.returncode == 1
    assert done.stderr.startswith(f"Error: {message}") and done.stderr.count("\n") == 1
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("event", ["ctrl-c", "a rank dies"])
def test_all_ranks_end_together(tmp_path, event):
    log = tmp_path / "log"
    with log.open("w") as stream:
        command = [sys.executable, *GENERATE, "--steps", "5000"]
        launcher = psutil.Popen(command, cwd=tmp_path, env=ON_CPU, stderr=stream)
    while "1/5000" not in log.read_text() and launcher.poll() is None:
        time.sleep(0.2)
    ranks = {child.environ().get("RANK"): child for child in launcher.children()}
    if event == "ctrl-c":
        launcher.send_signal(signal.SIGINT)
        status, message = 130, "Interrupted. All ranks have ended."
    else:
        ranks["1"].kill()
        status, message = 1, "Error: Rank 1 was killed by SIGKILL. All ranks have ended."
    assert launcher.wait(60) == status
    assert not ranks["0"].is_running() and not ranks["1"].is_running()
    assert log.read_text().endswith(f"{message}\n") and "Traceback" not in log.read_text()


def test_verify_fails_on_a_slightly_wrong_attention(capsys):
    pipeline = built_in_pipeline()
    verification = Verification(pipeline.transformer)
    layer = pipeline.transformer.single_transformer_blocks[0].attn
    fault = layer.register_forward_hook(lambda _, __, out: out * 1.01)
    image = draw(pipeline)
    fault.remove()
    with pytest.raises(RuntimeError, match="beyond rounding"), torch.no_grad():
        verification.finish(image, lambda: draw(pipeline))
    assert "Difference from one device" in capsys.readouterr().out
