"""Running Python's command line without paying for the imports each time.

A forked command has its own process, arguments, folder, environment, output and exit status, and
imports Ringlet itself. It can't show what the libraries do when they are first imported, or when
the interpreter shuts down. A test of that passes `fresh=True`.
"""

import contextlib
import functools
import os
import runpy
import signal
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from tests.support.processes import collect_less, preloaded

TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]


def python(*arguments, cwd=None, env=None, fresh=False):
    """`python -m module`, `python -c code` or `python script`, as a `CompletedProcess`."""
    with started(*arguments, cwd=cwd, env=env, fresh=fresh) as running:
        return subprocess.CompletedProcess(
            arguments, running.wait(), running.stdout.read_text(), running.stderr.read_text()
        )


class Running(NamedTuple):
    pid: int
    wait: Callable  # for the exit status, which is None if a timeout in seconds passes first
    stdout: Path
    stderr: Path


@contextlib.contextmanager
def started(*arguments, cwd=None, env=None, fresh=False, fresh_ranks=False):
    """The same command, while it runs."""
    command = [sys.executable, *map(str, arguments)]
    with tempfile.TemporaryDirectory() as folder:
        logs = [Path(folder, name) for name in ("stdout", "stderr")]
        with logs[0].open("w") as stdout, logs[1].open("w") as stderr:
            if fresh or torch.cuda.is_available():  # CUDA doesn't survive a fork.
                process = subprocess.Popen(command, cwd=cwd, env=env, stdout=stdout, stderr=stderr)
            else:
                place = cwd or os.getcwd(), dict(os.environ if env is None else env)
                job = command, *place, logs, fresh_ranks
                process = preloaded().Process(target=_serve, args=job)
                process.start()
        try:
            yield Running(process.pid, functools.partial(_wait, process), *logs)
        finally:
            if _wait(process, 0) is None:  # The test has failed, or timed out.
                for rank in psutil.Process(process.pid).children(recursive=True):
                    rank.kill()
                process.kill()


def _wait(process, timeout=None):
    if isinstance(process, subprocess.Popen):
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(timeout)
        return process.returncode
    process.join(timeout)
    return process.exitcode


def _serve(command, cwd, env, logs, fresh_ranks):
    from torch.distributed.elastic.multiprocessing.subprocess_handler import SubprocessHandler

    collect_less()
    os.chdir(cwd)
    if not fresh_ranks:
        SubprocessHandler._popen = _fork_rank
    _become(command, env, [log.open("w") for log in logs])


def _fork_rank(handler, command, env):
    """How torchrun, and our own launcher, start a rank."""

    class Forked(subprocess.Popen):
        def _execute_child(self, *_):
            sys.stdout.flush()
            self.pid, self._child_created = os.fork(), True
            if not self.pid:
                os.setsid()
                for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
                    signal.signal(number, signal.SIG_DFL)
                signal.signal(signal.SIGINT, signal.default_int_handler)
                _become(command, env, [handler._stdout, handler._stderr])

    assert command[0] == sys.executable
    return Forked(command)


def _become(command, env, logs):
    """Like `exec`, it never returns."""
    status = 1
    try:
        for number, log in enumerate(logs, 1):
            if log:
                os.dup2(log.fileno(), number)
        _adopt(env)
        _interpret(*command[1:])
        status = 0
    except SystemExit as stop:
        if isinstance(stop.code, int | None):
            status = stop.code or 0
        else:
            print(stop.code, file=sys.stderr)
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)


def _adopt(env):
    import huggingface_hub.constants

    os.environ.clear()
    os.environ.update(env)
    # These are read on import, which is past.
    huggingface_hub.constants.HF_HUB_OFFLINE = env.get("HF_HUB_OFFLINE") == "1"
    torch._dynamo.config.disable = env.get("TORCH_COMPILE_DISABLE") == "1"
    torch.set_num_threads(int(env.get("OMP_NUM_THREADS", 1)))


def _interpret(first, *rest):
    if first == "-u":
        return _interpret(*rest)
    sys.path.insert(0, os.getcwd() if first in ("-m", "-c") else os.path.dirname(first))
    sys.argv = [first, *(rest[1:] if first in ("-m", "-c") else rest)]
    if first == "-m":
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    elif first == "-c":
        exec(rest[0], {"__name__": "__main__"})
    else:
        runpy.run_path(first, run_name="__main__")
