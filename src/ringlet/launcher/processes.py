"""Starting ranks on this machine, watching them, and turning their end into one message."""

import contextlib
import json
import logging
import os
import signal
import socket
import sys
import tempfile
import threading
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, Std, start_processes

from ..common.errors import one_line
from .messages import Channel

_POLL_SECONDS = 0.05

# A rank's program. It is text, as importing any of Ringlet imports torch, which takes seconds.
# An owner that is killed can end nothing, so each rank watches for being given another parent.
_START = f"""
import json, os, shutil, sys, threading, time
owner, folder, path = sys.argv[1:]

def end_with_owner():
    while os.getppid() == int(owner):
        time.sleep(0.2)
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)

threading.Thread(target=end_with_owner, daemon=True).start()
sys.path[:] = json.loads(path)
from {__package__}.links import serve_owner
serve_owner(folder)
"""


class Processes(Channel):
    """Requests go through a socket in a folder that only this user can enter."""

    def __init__(self, ranks: int) -> None:
        super().__init__()
        self._ranks, self._has_started = ranks, threading.Event()
        # In the main thread, torch's launcher would take over Ctrl-C.
        self._thread = threading.Thread(target=self._run, name="ringlet", daemon=True)
        self._thread.start()
        self._has_started.wait()

    def close(self) -> None:
        super().close()
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _run(self) -> None:
        logging.getLogger("torch.distributed.elastic.multiprocessing").setLevel(logging.CRITICAL)
        reason = "The ranks have ended."
        try:
            with contextlib.ExitStack() as stack:
                reason = self._serve(stack) or reason
        except Exception as error:
            reason = f"The ranks couldn't be run: {one_line(error)}"
        finally:
            self.end(reason)
            self._has_started.set()

    def _serve(self, stack: contextlib.ExitStack) -> str | None:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="ringlet-"))
        listener = stack.enter_context(
            socket.create_server(f"{folder}/socket", family=socket.AF_UNIX)
        )
        listener.settimeout(_POLL_SECONDS)
        store = _store_on_loopback()
        processes = self._start(folder, store.port)
        connections: dict[int, Connection] = {}
        stack.callback(_close_all, connections)
        stack.callback(processes.close)
        self._has_started.set()
        while not self.why_ended:
            if ended := processes.wait(0):
                return f"{_first_cause(ended.failures, Path(folder))} All ranks have ended."
            # If a connection breaks, its process is about to say why.
            with contextlib.suppress(TimeoutError, EOFError, ConnectionError):
                if len(connections) < self._ranks:
                    self._accept(listener, connections)
                elif connections[0].poll(_POLL_SECONDS):
                    self.deliver(connections[0].recv())
        return None

    def _accept(self, listener: socket.socket, connections: dict[int, Connection]) -> None:
        connection = Connection(listener.accept()[0].detach())
        os.set_blocking(connection.fileno(), True)
        connections[connection.recv()] = connection
        if len(connections) == self._ranks:
            everyone = [connections[rank] for rank in range(self._ranks)]
            threading.Thread(target=self.send_all, args=[everyone], daemon=True).start()

    def _start(self, folder: str, port: int) -> Any:
        ranks, loopback = range(self._ranks), socket.if_indextoname(1)
        threads = max((os.cpu_count() or 1) // len(ranks), 1)
        shared = {
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(port),
            "TORCHELASTIC_USE_AGENT_STORE": "True",
            "TORCHELASTIC_RESTART_COUNT": "0",
            "GLOO_SOCKET_IFNAME": loopback,
            "NCCL_SOCKET_IFNAME": loopback,
            "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(threads)),
        } | dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(len(ranks)))
        arguments = "-c", _START, str(os.getpid()), folder, json.dumps(list(map(str, sys.path)))
        return start_processes(
            "ringlet",
            sys.executable,
            args=dict.fromkeys(ranks, arguments),
            envs={n: shared | {"RANK": str(n), "LOCAL_RANK": str(n)} for n in ranks},
            logs_specs=DefaultLogsSpecs(folder, dict.fromkeys(ranks[1:], Std.ALL)),
        )


def _close_all(connections: dict[int, Connection]) -> None:
    for connection in connections.values():
        connection.close()


def _store_on_loopback() -> "dist.TCPStore":
    """Left to itself, torch's store listens on every address."""
    listener = socket.create_server(("127.0.0.1", 0))
    host, port = listener.getsockname()
    return dist.TCPStore(
        host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )


def _first_cause(failures: dict[int, Any], folder: Path) -> str:
    """One rank's end makes its peers fail too, and what they say explains nothing."""
    for rank, failure in failures.items():
        if failure.exitcode < 0 and failure.exitcode != -signal.SIGTERM:
            return f"Rank {rank} was killed by {failure.signal_name()}."
    if notes := sorted(folder.glob("*.failure"), key=lambda note: note.stat().st_mtime_ns):
        return f"Rank {notes[0].stem} failed: {notes[0].read_text('utf-8').rstrip('.')}."
    for rank, failure in failures.items():  # They are in the order in which they were noticed.
        return f"Rank {rank} ended with status {failure.exitcode}."
    return "The ranks were told to exit."
