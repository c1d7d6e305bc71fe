"""Starting a job's ranks on this machine, and turning their end into one message."""

import json
import logging
import os
import signal
import socket
import sys
import tempfile
from pathlib import Path

from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, Std
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.launcher.api import LaunchConfig, elastic_launch

from ..failure import one_line
from .job import Job

# A rank's program. It is text, as importing any of Ringlet imports torch, which takes seconds.
# The launcher passes Ctrl-C on to the ranks, which should end at once and without a traceback.
# It can pass on nothing if it is killed, so each rank watches for being given another parent.
_START = f"""
import os, shutil, signal, sys, threading, time
signal.signal(signal.SIGINT, signal.SIG_DFL)
launcher, folder, job = sys.argv[1:]

def end_with_launcher():
    while os.getppid() == int(launcher):
        time.sleep(0.2)
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)

threading.Thread(target=end_with_launcher, daemon=True).start()
from {__name__} import serve
serve(job, folder)
"""


def launch(job: Job) -> None:
    ranks = job.ring * job.ulysses
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(variable, socket.if_indextoname(1))  # loopback
    os.environ.setdefault("OMP_NUM_THREADS", str(max((os.cpu_count() or 1) // ranks, 1)))
    logging.getLogger("torch.distributed").setLevel(logging.CRITICAL)
    with tempfile.TemporaryDirectory() as folder:
        config = LaunchConfig(
            min_nodes=1,
            max_nodes=1,
            nproc_per_node=ranks,
            run_id="ringlet",
            rdzv_backend="c10d",
            rdzv_endpoint="127.0.0.1:0",
            local_addr="127.0.0.1",
            max_restarts=0,
            logs_specs=DefaultLogsSpecs(folder, dict.fromkeys(range(1, ranks), Std.ALL)),
        )
        text = json.dumps(job).replace("$", r"\u0024")  # torch expands $ in a rank's arguments.
        try:
            elastic_launch(config, sys.executable)("-c", _START, str(os.getpid()), folder, text)
        except SignalException as stop:
            print("Interrupted. All ranks have ended.", file=sys.stderr)
            raise SystemExit(128 + stop.sigval) from None
        except ChildFailedError as error:
            raise RuntimeError(_first_cause(error, Path(folder))) from None


def serve(job: str, folder: str) -> None:
    """One launched rank. It leaves a failure in a file, for the launcher to report."""
    try:
        from .rank import run

        run(Job(*json.loads(job)))
    except Exception as error:
        Path(folder, f"{os.environ['RANK']}.failure").write_text(one_line(error), "utf-8")
        os._exit(1)  # An orderly exit would wait for peers that may be stuck in a collective.


def _first_cause(error: ChildFailedError, folder: Path) -> str:
    """One rank's end makes its peers fail too, and what they say explains nothing."""
    for rank, failure in error.failures.items():
        if failure.exitcode < 0 and failure.exitcode != -signal.SIGTERM:
            return f"Rank {rank} was killed by {failure.signal_name()}. All ranks have ended."
    if notes := sorted(folder.glob("*.failure"), key=lambda note: note.stat().st_mtime_ns):
        return f"{notes[0].read_text('utf-8')} (rank {notes[0].stem})"
    rank, failure = error.get_first_failure()
    return f"Rank {rank} ended with status {failure.exitcode}. All ranks have ended."
