"""How `ringlet generate` starts its ranks, and how they end."""

import contextlib
import signal

import psutil
import pytest

from tests.support.commands import started
from tests.support.generating import GENERATE, ON_CPU, generate
from tests.support.owners import has_ended, wait_until

ENDLESS = [*GENERATE, "--steps", 10**6, "--height", 16, "--width", 16]

# A rank's interpreter runs this first. Rank 0 waits there for its launcher's end.
SITE = """
import os, time
if "RANK" in os.environ:
    launcher = os.getppid()
    open("started-" + os.environ["RANK"], "w").close()
    while os.environ["RANK"] == "0" and os.getppid() == launcher:
        time.sleep(0.05)
"""
# Rank 1 gets as far as importing this.
TORCH = """
import os, time
open("importing-" + os.environ["RANK"], "w").close()
time.sleep(600)
"""


@contextlib.contextmanager
def ranks_of(launcher):
    ranks = sorted(psutil.Process(launcher.pid).children(), key=lambda rank: rank.pid)
    assert len(ranks) == 2
    try:
        yield ranks
    finally:
        for rank in ranks:
            with contextlib.suppress(psutil.NoSuchProcess):
                rank.kill()


@contextlib.contextmanager
def generating(folder):
    with started(*ENDLESS, cwd=folder, env=ON_CPU) as launcher:
        wait_until(
            lambda: "/1000000" in launcher.stderr.read_text() or launcher.wait(0) is not None
        )
        with ranks_of(launcher) as ranks:
            yield launcher, ranks


@pytest.mark.parametrize("event", ["ctrl-c", "a rank dies"])
def test_all_ranks_end_together(tmp_path, event):
    with generating(tmp_path) as (launcher, ranks):
        if event == "ctrl-c":
            psutil.Process(launcher.pid).send_signal(signal.SIGINT)
            status, message = 130, "Interrupted. All ranks have ended."
        else:
            ranks[1].kill()
            status, message = 1, "Error: Rank 1 was killed by SIGKILL. All ranks have ended."
        assert launcher.wait(60) == status
        assert not any(rank.is_running() for rank in ranks)
        log = launcher.stderr.read_text()
    assert log.endswith(f"{message}\n") and "Traceback" not in log


def test_ranks_end_when_their_launcher_is_killed(tmp_path):
    with generating(tmp_path) as (launcher, ranks):
        psutil.Process(launcher.pid).kill()
        wait_until(lambda: all(map(has_ended, ranks)), 30)


def test_so_do_ranks_that_are_still_starting(tmp_path):
    (site := tmp_path / "site").mkdir()
    (site / "sitecustomize.py").write_text(SITE)
    (site / "torch.py").write_text(TORCH)
    # The launcher itself must find the real torch.
    program = f"import os, sys, torch; os.environ['PYTHONPATH'] = sys.path[0] = {str(site)!r}"
    program += "; import ringlet.__main__"
    with started("-c", program, "generate", cwd=tmp_path, env=ON_CPU, fresh_ranks=True) as launcher:
        wait_until(lambda: all((tmp_path / x).exists() for x in ("started-0", "importing-1")))
        with ranks_of(launcher) as ranks:
            psutil.Process(launcher.pid).kill()
            wait_until(lambda: all(map(has_ended, ranks)), 30)


def test_ranks_get_the_job_as_it_was_typed(tmp_path):
    name = "$$${local_rank}.png"
    done = generate(tmp_path, "-o", name, "--height", 16, "--width", 16, "--steps", 1)
    assert done.returncode == 0, done.stderr
    assert [file.name for file in tmp_path.iterdir()] == [name]
