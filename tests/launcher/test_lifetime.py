"""Stopping a request, and how the ranks start, listen and end."""

import concurrent.futures
import gc
import os
import signal
import stat
import time
from pathlib import Path

import diffusers
import psutil
import pytest
import torch
import torch.distributed as dist

import ringlet
from ringlet.launcher import rank
from tests.launcher.test_requests import TWO, assert_same, draw, flux
from tests.support.cases import GPU
from tests.support.commands import TORCHRUN, python
from tests.support.generating import ON_CPU
from tests.support.owners import has_ended, in_an_owner, program_for


def ranks():
    return [x for x in psutil.Process().children() if not has_ended(x)]


def cached_flux():
    pipeline = flux()
    pipeline.transformer.enable_cache(diffusers.FirstBlockCacheConfig(threshold=10))
    return pipeline


def count_steps(pipeline, at_the_third):
    """Each rank counts its own."""
    step, pipeline.steps_taken = pipeline.scheduler.step, 0

    def counted(*args, **kwargs):
        pipeline.steps_taken += 1
        if pipeline.steps_taken == 3 and dist.get_rank() == 1:
            at_the_third()
        return step(*args, **kwargs)

    pipeline.scheduler.step = counted


def steps_taken(pipeline):
    counts = [None] * dist.get_world_size()
    dist.all_gather_object(counts, pipeline.steps_taken)
    return counts


@pytest.mark.parametrize("event", ["ctrl-c", "cancel"])
@pytest.mark.parametrize("can_be_interrupted", [True, False])
@in_an_owner
def test_all_ranks_stop_at_one_step_and_a_cache_starts_afresh(event, can_be_interrupted):
    owner, handler = os.getpid(), signal.getsignal(signal.SIGINT)
    with ringlet.launch(cached_flux, TWO) as pipe:
        assert signal.getsignal(signal.SIGINT) is handler
        if not can_be_interrupted:
            pipe.run(lambda own: setattr(type(own), "interrupt", False))
        signal.signal(signal.SIGUSR1, lambda *_: pipe.cancel())
        number = signal.SIGINT if event == "ctrl-c" else signal.SIGUSR1
        pipe.run(count_steps, lambda: os.kill(owner, number))
        stop = KeyboardInterrupt if event == "ctrl-c" else concurrent.futures.CancelledError
        with pytest.raises(stop):
            draw(pipe, num_inference_steps=900)
        first, second = pipe.run(steps_taken)
        assert 3 <= first == second < 900
        pipe.cancel()  # With no request, it does nothing.
        assert_same(draw(pipe), draw(cached_flux()))


@in_an_owner
def test_a_dead_rank_raises_and_ends_the_others():
    pipe = ringlet.launch(flux, TWO)
    pipe.run(count_steps, lambda: os.kill(os.getpid(), signal.SIGKILL))
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"^Rank 1 was killed by SIGKILL\. All ranks have"):
            draw(pipe, num_inference_steps=900)
    assert not ranks()


@in_an_owner
def test_a_rank_whose_peers_are_stuck_ends_them_all():
    def stick(pipeline):
        rank._GRACE_SECONDS = 0.2
        if dist.get_rank() == 1:
            raise ValueError("No memory is left")
        time.sleep(600)

    with pytest.raises(RuntimeError, match=r"^Rank 1 failed: No memory is left\. All ranks have"):
        ringlet.launch(flux, TWO).run(stick)
    assert not ranks()


@in_an_owner
def test_the_ranks_end_with_a_failed_load_a_close_or_the_last_reference():
    with pytest.raises(TypeError, match=r"model returned a list\. Return a pipeline"):
        ringlet.launch(list, TWO)
    assert not ranks()
    with ringlet.launch("ringlet:shapes") as pipe:
        assert len(ranks()) == 1
    assert not ranks()
    with pytest.raises(RuntimeError, match="has been closed"):
        pipe("a red circle")
    pipe = ringlet.launch("ringlet:shapes")
    del pipe
    gc.collect()
    assert not ranks()


@in_an_owner
def test_it_listens_only_on_loopback_and_takes_requests_in_a_private_folder():
    os.environ["GLOO_SOCKET_IFNAME"] = "eth0"
    with ringlet.launch(flux, TWO) as pipe:
        draw(pipe)
        sockets = [x for own in (psutil.Process(), *ranks()) for x in own.net_connections("tcp")]
        listening = {x.laddr.ip for x in sockets if x.status == psutil.CONN_LISTEN}
        assert listening and listening <= {"127.0.0.1", "::1"}
        folder = Path(pipe.run(lambda _: __import__("sys").argv[2]))
        assert (folder / "socket").is_socket() and stat.S_IMODE(folder.stat().st_mode) == 0o700
    assert not folder.exists()


@pytest.mark.parametrize("given", [None, "1"])
@in_an_owner
def test_nccl_registers_no_graph_unless_the_user_asks(given):
    os.environ.update({"NCCL_GRAPH_REGISTER": given} if given else {})
    with ringlet.launch("ringlet:shapes", TWO) as pipe:
        assert pipe.run(lambda _: os.environ["NCCL_GRAPH_REGISTER"]) == (given or "0")


def drive():
    with pytest.raises(ValueError, match="config is for 3 ranks, but torchrun started 2"):
        ringlet.launch(flux, ringlet.ContextParallelConfig(3))
    with ringlet.launch(flux) as pipe:
        assert pipe.run(lambda _: dist.get_world_size()) == 2
        with pytest.raises(concurrent.futures.CancelledError):
            draw(pipe, callback_on_step_end=lambda *_: pipe.cancel())
        with pytest.raises(ValueError, match="max_sequence_length"):
            draw(pipe, max_sequence_length=999)
        results = []
        for each in (pipe, flux()):
            torch.manual_seed(3)
            doubled = lambda *given: {"latents": 2 * given[3]["latents"]}  # noqa: E731
            results.append(draw(each, generator=None, callback_on_step_end=doubled))
        assert_same(*results)
    print("Driven by rank", os.environ["RANK"])


def test_under_torchrun_rank_0_drives_and_the_others_follow(tmp_path):
    (script := tmp_path / "script.py").write_text(program_for(drive)[1])
    done = python(*TORCHRUN, "--nproc-per-node=2", script, env=ON_CPU)
    assert done.returncode == 0, done.stderr
    assert done.stdout == "Driven by rank 0\n"


@pytest.mark.parametrize(("device", "count"), [("cpu", 60), pytest.param("cuda", 200, marks=GPU)])
def test_mixed_requests_match_one_process_and_memory_stays_flat(device, count, tmp_path):
    """On a CPU, `.ci/run` also serves 200, from the installed wheel."""
    env = ON_CPU if device == "cpu" else os.environ
    done = python(Path(__file__).with_name("soak.py"), count, cwd=tmp_path, env=env)
    assert done.returncode == 0, done.stderr
    assert f"{count} requests were served" in done.stdout
