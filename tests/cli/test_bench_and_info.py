import json
import sys
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from typer.testing import CliRunner

from ringlet import ContextParallelConfig as Config
from ringlet.cli import app
from ringlet.cli.bench import all_gpus, scaling
from ringlet.cli.bench.fake_communication import one_rank_of
from ringlet.cli.bench.workloads import EAGER, PRESETS, Workload, parse
from ringlet.parallel.mesh import mesh_for
from tests.support.cases import GPU, noise
from tests.support.commands import TORCHRUN, python
from tests.support.watching import watching_attention


@pytest.fixture(autouse=True)
def short_rounds(monkeypatch):
    monkeypatch.setattr(sys.modules["ringlet.cli.bench.wall_time"], "_SECONDS_IN_A_ROUND", 0.02)


def ringlet(*arguments):
    return CliRunner(env={"COLUMNS": "200"}).invoke(app, arguments, catch_exceptions=False).output


def test_info_says_why_a_backend_is_missing(monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    rows = {line.split()[1]: line for line in ringlet("info").splitlines() if " │ " in line}
    assert "ready" in rows["reference"]
    assert "missing: it needs an NVIDIA GPU" in rows["hopper"]


def test_check_reports_each_case():
    printed = ringlet("check", "reference", "--case", "window", "--case", "fp8")
    assert "reference: 3 right, 0 refused, 0 wrong" in printed


@pytest.mark.parametrize("flags", [[], ["--causal", "--backward"]])
def test_bench_reports_speed_and_error_beside_peers(tmp_path, flags):
    file = tmp_path / "results.json"
    backends = ["--backend", "auto", "--backend", "reference"]
    table = ringlet("bench", "1x2x96x64", *backends, *flags, "--rounds", "1", "--json", str(file))
    [workload] = json.loads(file.read_text())["workloads"]
    assert workload["shape"] == [1, 2, 96, 64] and workload["backward"] == bool(flags)
    measured = [row for row in workload["results"] if not row["skipped"]]
    assert len(measured) >= 3 and any(row["speedup"] == 1 for row in measured)
    for row in measured:
        assert row["name"] in table and 0 < row["error"] < 0.05


@pytest.mark.parametrize("shape", ["2x4:2x5:33x16", "packed"])
def test_bench_is_exact_on_groups_short_queries_and_packing(tmp_path, monkeypatch, shape):
    monkeypatch.setitem(PRESETS, "packed", Workload((1, 2, 40, 16), sequences=3))
    file, flags = tmp_path / "results.json", ["--causal", "--backward", "--rounds", "1"]
    ringlet(
        "bench", shape, "--backend", "reference", "--peer", "torch", *flags, "--json", str(file)
    )
    ours, peer = json.loads(file.read_text())["workloads"][0]["results"]
    assert 0 < ours["error"] < 0.01 and peer["name"] == "torch"


def test_bench_shows_the_error_of_8_bits_on_a_file(tmp_path):
    saved, file = tmp_path / "own.pt", tmp_path / "results.json"
    torch.save(
        {
            "q": noise(2, 40, 4, 32),
            "k": noise(2, 40, 2, 32, seed=1),
            "v": noise(2, 40, 2, 32, seed=2),
            "causal": True,
        },
        saved,
    )

    def errors(flag):
        ringlet("bench", str(saved), flag, "--peer", "torch", "--rounds", "1", "--json", str(file))
        return [row["error"] for row in json.loads(file.read_text())["workloads"][0]["results"]]

    exact, quantized, fp8, _ = errors("--quantize")
    assert exact < quantized < fp8 / 2 < 0.05
    assert max(errors("--fp8")) < 0.005
    torch.save({"q": 1}, saved)
    with pytest.raises(ValueError, match="doesn't hold q, k and v"):
        errors("--fp8")


@pytest.mark.parametrize("name", ["train-512", "decode"])
def test_bench_times_eager_loops(tmp_path, monkeypatch, name):
    monkeypatch.setitem(EAGER, name, EAGER[name]._replace(shape=(1, 16, 40, 16)))
    file = tmp_path / "results.json"
    with watching_attention() as plans:
        ringlet("bench", name, "--peer", "torch", "--rounds", "1", "--json", str(file))
    ours, peer = json.loads(file.read_text())["workloads"][0]["results"]
    assert ours["speedup"] == pytest.approx(peer["ms"] / ours["ms"])
    assert 0 < ours["error"] < 0.01 and 0 < peer["error"] < 0.01
    assert len(plans) > 3  # Each timed call runs a forward.
    assert (len({plan.problem.keys for plan in plans}) > 1) == (name == "decode")


def test_bench_times_a_decoder_beside_sdpa(tmp_path):
    file = tmp_path / "a.json"
    with watching_attention() as plans:
        ringlet("bench", "llama-tiny", "--model", "--rounds", "1", "--json", str(file))
    assert {"backward" in plan.problem.features for plan in plans} == {True, False}
    for workload in json.loads(file.read_text())["workloads"]:
        stock, *_, ours = workload["results"]
        assert stock["over_ringlet"] == pytest.approx(stock["ms"] / ours["ms"])
        assert ours["difference"] < (0.04 if torch.cuda.is_available() else 1e-5)


def test_the_sweep_has_both_passes_of_each_shape():
    sweep = parse("sweep").values()
    forward = {w for w in sweep if not w.backward}
    assert (
        len(forward) >= 30 and {w._replace(backward=True) for w in forward} == set(sweep) - forward
    )


def test_bench_lists_a_refusal():
    table = ringlet("bench", "1x1x8x8", "--backend", "hopper", "--rounds", "1")
    assert "ringlet hopper skipped: backend='hopper' can't run this call" in table


def test_bench_refuses_a_malformed_shape():
    with pytest.raises(ValueError, match=r"'1x2x3' is unknown.*flux-1024"):
        ringlet("bench", "1x2x3")
    with pytest.raises(ValueError, match=r"--peer 'FA9' isn't installed. Choose from torch"):
        ringlet("bench", "1x1x8x8", "--peer", "FA9")


def test_only_visible_pairs_are_counted():
    assert Workload((1, 1, 4, 8), causal=True, window=1).operations == 4 * 7 * 8
    assert PRESETS["full-backward"].operations == 2.5 * PRESETS["full"].operations


def test_plan_prints_every_choice_and_its_assumptions():
    printed = ringlet("plan", "1x24x4608x128", "--gpus", "8", "--between-nodes", "10")
    assert "300 GB/s inside its node (assumed) and 10 GB/s to another (given)" in printed
    rows = [line.split() for line in printed.splitlines()[-7:]]
    assert rows[0][:5] == ["*", "8", "1", "8", "-"]
    assert rows[0][6] == f"{4 * 4608 // 8 * 21 * 128 * 2:,}"  # 21 heads' q, k, v and output
    with pytest.raises(ValueError, match="SHAPE is 'flux'"):
        ringlet("plan", "flux")


def test_bench_times_one_rank_and_draws_a_chart(tmp_path):
    files = ["--json", str(tmp_path / "a.json"), "--chart", str(tmp_path / "a.svg")]
    printed = ringlet(
        "bench", "1x2x64x16", "--ring", "2", "--ulysses", "2", "--rounds", "1", *files
    )
    assert printed.count("wire time excluded") == 2
    for workload in json.loads((tmp_path / "a.json").read_text())["workloads"]:
        alone, rank = workload["results"]
        assert alone["over_ringlet"] == pytest.approx(alone["ms"] / rank["ms"])
    assert "Ringlet on one" in (tmp_path / "a.svg").read_text()


def test_a_rank_without_peers_receives_noise_whoever_asks():
    zeros = torch.zeros(4, 500)
    with one_rank_of(Config(1, 2)):
        ours = mesh_for(Config(1, 2)).ulysses.all_to_all(zeros.flatten(), [1000] * 2, [1000] * 2)
        exchanged = funcol.all_to_all_single(zeros, None, None, dist.group.WORLD) + 0
        gathered = torch.ops._c10d_functional.all_gather_into_tensor(zeros, 2, "0")
    assert (exchanged.shape, gathered.shape) == ((4, 500), (8, 500))
    assert all(0.9 < x.std() < 1.1 for x in (ours, exchanged, gathered))


def test_bench_times_a_model_beside_diffusers(tmp_path):
    file = tmp_path / "a.json"
    with torch.compiler.set_stance("force_eager"):
        ringlet("bench", "tiny", "--model", "--ulysses", "1", "--rounds", "1", "--json", str(file))
    results = json.loads(file.read_text())["workloads"][0]["results"]
    assert (results[0]["name"], results[-1]["name"]) == ("diffusers", "Ringlet")
    assert results[-1]["difference"] < (0.04 if torch.cuda.is_available() else 1e-5)


def test_bench_times_a_whole_generation_and_its_vae(tmp_path):
    options = ["--cfg", "1", "--ulysses", "2", "--rounds", "1", "--json", str(tmp_path / "a.json")]
    with torch.compiler.set_stance("force_eager"):
        printed = ringlet("bench", "tiny", "--generation", "--vae", *options)
    assert printed.count("one rank of Ulysses 2, wire time excluded") == 2
    generation, vae = json.loads((tmp_path / "a.json").read_text())["workloads"]
    assert [len(x["results"]) for x in (generation, vae)] == [3, 3]
    for row in generation["results"]:
        parts = [row[f"{part}_ms"] for part in ("text", "steps", "vae", "output")]
        assert min(parts) > 0 and sum(parts) == pytest.approx(row["ms"], rel=1e-3)
    with pytest.raises(ValueError, match=r"With --vae, SHAPE is 'llama-1b'.*wan-720p"):
        ringlet("bench", "llama-1b", "--vae")
    with pytest.raises(ValueError, match="Add --generation"):
        ringlet("bench", "tiny", "--cfg", "2")


def test_plan_projects_a_whole_generation():
    printed = ringlet("plan", "wan-480p", "--generation", "--gpus", "2", "--steps", "30")
    rows = [line.replace(",", "").split() for line in printed.splitlines()[-3:]]
    assert "30 steps with guidance" in printed and rows[-1][:5] == ["*", "2", "2", "1", "1"]
    for *_, text, steps, vae, whole, _ in rows:
        assert int(whole) == pytest.approx(int(text) + int(steps) + int(vae), abs=2)
    with pytest.raises(ValueError, match=r"With --generation, SHAPE is 'llama-8b-128k'.*flux"):
        ringlet("plan", "llama-8b-128k", "--generation")


def test_bench_starts_real_ranks_on_all_gpus_and_outlives_a_failure(monkeypatch, tmp_path):
    def run(command):
        assert command[0] == sys.executable
        if "1x2x32x16" in command[-2]:
            return SimpleNamespace(returncode=1)
        done = python(*command[1:])
        assert done.returncode == 0, done.stderr
        return done

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    for module in (scaling, all_gpus):
        monkeypatch.setattr(module, "accelerators", lambda: 2)
    monkeypatch.setattr(scaling, "subprocess", SimpleNamespace(run=run))
    jobs = [all_gpus._JOBS[0]._replace(shape=shape) for shape in ("1x2x32x16", "1x2x64x16")]
    monkeypatch.setattr(all_gpus, "_JOBS", jobs)
    files = ["--json", str(tmp_path / "a.json"), "--chart", str(tmp_path / "a.svg")]
    printed = ringlet("bench", "--all-gpus", "--rounds", "1", "--dtype", "float32", *files)
    assert printed.count("attention, ring 2\n") == 2 and "excluded" not in printed
    failed, timed = json.loads((tmp_path / "a.json").read_text())["workloads"]
    assert "The 2 ranks failed" in failed["results"][0]["skipped"]
    assert all(result["ms"] > 0 for result in timed["results"])


@pytest.mark.parametrize("gpus", [2, 3, 8])
def test_every_job_takes_all_gpus(monkeypatch, gpus):
    monkeypatch.setattr(all_gpus, "accelerators", lambda: gpus)
    points = all_gpus.points_on_all_gpus(None, "auto", "bfloat16", 7)
    assert {point.job for point in points} == {"step", "vae", "generation"}
    for point in points:
        scaling.check_point(point)
        assert point.ranks == gpus


@pytest.mark.parametrize(
    ("arguments", "message"),
    [([], "this machine has 1"), (["tiny"], "Leave out shapes"), (["--fp8"], "Leave out --fp8")],
)
def test_all_gpus_refuses(monkeypatch, arguments, message):
    monkeypatch.setattr(all_gpus, "accelerators", lambda: 1)
    with pytest.raises(ValueError, match=message):
        ringlet("bench", "--all-gpus", *arguments)


@GPU
@pytest.mark.parametrize("job", ["--model", "--generation"])
def test_bench_times_real_ranks_over_nccl(job):
    command = ["-m", "ringlet", "bench", "tiny", job, "--ulysses", 2, "--rounds", 1]
    done = python(*TORCHRUN, "--nproc-per-node=2", *command)
    assert done.returncode == 0, done.stderr
    assert "Ulysses 2" in done.stdout and "excluded" not in done.stdout
