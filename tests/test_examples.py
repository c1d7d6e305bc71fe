"""The scripts in examples/ run, on real ranks, and give what one process gives."""

import math
import runpy
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import transformers
from diffusers.utils import export_to_video

from tests.support.cases import GPU
from tests.support.flux import tiny_pipeline
from tests.support.pictures import assert_shows
from tests.support.trainers import as_under_torchrun
from tests.support.wan import film, tiny_wan

EXAMPLES = Path(__file__).parent.parent / "examples"
LORA_FILE = "pytorch_lora_weights.safetensors"


def run_example(name, folder, *arguments):
    """What it prints. The pool's ranks already have a process group, and must keep it."""
    printed = []
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setattr(sys, "argv", [name, *map(str, arguments)])
        patch.setattr(torch.cuda, "is_available", lambda: False)
        patch.setattr(dist, "init_process_group", lambda *_: None)
        patch.setattr(dist, "destroy_process_group", lambda *_: None)
        runpy.run_path(str(EXAMPLES / name), {"print": lambda line, **_: printed.append(line)})
    return printed


def test_flux(ranks, tmp_path):
    tiny_pipeline().save_pretrained(tmp_path / "model")
    ranks(2).run(run_example, "flux.py", tmp_path, "model", "--size", 24, "--steps", 2)
    settings = {"height": 24, "width": 24, "num_inference_steps": 2}
    assert_shows(tmp_path / "flux.png", tiny_pipeline(), "A lighthouse at dusk", **settings)


def test_wan(ranks, tmp_path):
    pytest.importorskip("imageio_ffmpeg")
    tiny_wan().save_pretrained(tmp_path / "model")
    ranks(2).run(run_example, "wan.py", tmp_path, "model", "--shape", 5, 16, 48, "--steps", 2)
    settings = {"num_frames": 5, "height": 16, "width": 48, "num_inference_steps": 2}
    prompt, as_diffusers_rounds = "A cat walks along a garden wall", torch.floor
    assert_shows(tmp_path / "wan.mp4", tiny_wan(), prompt, as_diffusers_rounds, **settings)


def test_score_text(ranks, tmp_path):
    name, text = "HuggingFaceTB/SmolLM2-135M-Instruct", "The river runs down to the sea. " * 5
    (tmp_path / "text").write_text(text)
    [[line], []] = ranks(2).run(run_example, "score_text.py", tmp_path, "text", "--window", 21)
    ids = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    losses = [model(part, labels=part).loss.item() for part in ids.unfold(1, 21, 20).unbind(1)]
    assert line.startswith("41 tokens")
    assert float(line.split()[-1]) == pytest.approx(math.exp(sum(losses) / 2), abs=1e-3)


def test_own_backend(ranks, tmp_path):
    printed = ranks(2).run(run_example, "own_backend.py", tmp_path)
    assert printed == [[f"Rank {rank} has the answer of one device."] for rank in range(2)]


def losses_in(folder):
    return torch.tensor([float(x) for x in (folder / "losses.txt").read_text().split()])


def test_training_beside_fsdp2_follows_training_without_ringlet(ranks, tmp_path):
    small = ["--steps", 5, "--batch", 1, "--size", 48]
    ranks(4).run(run_example, "train_shapes.py", tmp_path, "ours", "--ulysses", 2, *small)
    ranks(2).run(run_example, "train_shapes.py", tmp_path, "stock", "--backend", "torch", *small)
    torch.testing.assert_close(losses_in(tmp_path / "ours"), losses_in(tmp_path / "stock"))


def train_a_lora(folder, *arguments):
    with as_under_torchrun(), warnings.catch_warnings():
        warnings.filterwarnings("error", "Each rank has other gradients")
        options = ["--model=model", "--frames=5", "--epochs=2", "--learning-rate=0.01"]
        lines = run_example("train_wan_lora.py", folder, "clips", *arguments, *options)
    return [float(line.split()[-1]) for line in lines]


def test_a_lora_for_wan_follows_data_parallelism_alone(ranks, tmp_path):
    pytest.importorskip("imageio_ffmpeg")
    tiny_wan().save_pretrained(tmp_path / "model")
    (tmp_path / "clips").mkdir()
    for n in range(3):
        frames = torch.rand(5, 16, 48, 3, generator=torch.Generator().manual_seed(n))
        export_to_video(list(frames.numpy()), str(tmp_path / f"clips/{n}.mp4"))
        (tmp_path / f"clips/{n}.txt").write_text(f"Clip {n}")
    losses, *_ = ranks(4).run(train_a_lora, tmp_path, "ours", "--ulysses=2", "--precision=no")
    expected, _ = ranks(2).run(train_a_lora, tmp_path, "alone", "--precision=no")
    in_bf16, *_ = ranks(4).run(train_a_lora, tmp_path, "mixed", "--ulysses=2")
    assert len(losses) == 2 and losses == pytest.approx(expected, rel=1e-5)
    assert in_bf16 == pytest.approx(expected, rel=0.02)

    def filmed_with(name):
        (pipeline := tiny_wan()).load_lora_weights(tmp_path / name, weight_name=LORA_FILE)
        return film(pipeline)

    ours, alone, untrained = filmed_with("ours"), filmed_with("alone"), film(tiny_wan())
    assert (ours - alone).norm() < 0.01 * (alone - untrained).norm()


@GPU
def test_the_loss_curve_on_hopper_follows_that_of_torchs_attention(tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    torchrun += ["--local-addr=127.0.0.1", EXAMPLES / "train_shapes.py", "--steps=100", "--batch=8"]
    names = ("hopper", "torch")
    runs = [subprocess.Popen([*torchrun, tmp_path / name, f"--backend={name}"]) for name in names]
    assert [run.wait() for run in runs] == [0, 0]
    ours, stock = (losses_in(tmp_path / name).view(5, -1).mean(1) for name in names)
    assert ours[-1] < ours[0] * 0.8
    torch.testing.assert_close(ours, stock, rtol=0.05, atol=0)
