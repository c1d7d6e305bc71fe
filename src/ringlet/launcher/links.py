"""How a rank gets its messages: from an owner on this machine, or under torchrun, from rank 0."""

import multiprocessing.connection
import os
import sys
import threading
from datetime import timedelta
from pathlib import Path
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from ..common.errors import one_line
from .devices import join_ranks, take_device
from .messages import Channel, Message
from .rank import Link, Rank

_IDLE = timedelta(days=3650)  # A follower waits for the next request however long it takes.


class _ToOwner(Link):
    shares_folder = True

    def __init__(self, folder: str) -> None:
        rank = int(os.environ["RANK"])
        super().__init__(multiprocessing.connection.Client(f"{folder}/socket"), leads=rank == 0)
        self._note = Path(folder, f"{rank}.failure")
        self.connection.send(rank)

    def abort(self, error: BaseException) -> NoReturn:
        try:
            self._note.write_text(one_line(error), "utf-8")
        finally:
            os._exit(1)  # An orderly exit would wait for peers that may be stuck in a collective.


def serve_owner(folder: str) -> None:
    """The life of a rank that `Processes` has started. Its owner ends it."""
    link = _ToOwner(folder)
    try:
        device = take_device()
        if int(os.environ["WORLD_SIZE"]) > 1:
            join_ranks(device)
        Rank(link, device).serve()
        threading.Event().wait()
    except EOFError:
        threading.Event().wait()  # The owner has died, and the thread that watches it cleans up.
    except BaseException as error:
        link.abort(error)


class _Broadcast(Link):
    """Only rank 0 has a connection, to the program's own threads."""

    def __init__(self, connection: Any) -> None:
        super().__init__(connection, leads=connection is not None)
        self.device = take_device()
        self._owns_world = not dist.is_initialized()
        if self._owns_world:
            join_ranks(self.device)
        self._group: Any = dist.new_group(backend="gloo", timeout=_IDLE)

    def _read(self) -> Message:
        messages: list[Any] = [self.connection.recv() if self.leads else None]
        dist.broadcast_object_list(messages, 0, self._group, torch.device("cpu"))
        return messages[0]

    def abort(self, error: BaseException) -> NoReturn:
        print(f"Rank {dist.get_rank()} failed: {one_line(error)}", file=sys.stderr, flush=True)
        os._exit(1)  # torchrun then ends the others.

    def serve(self) -> None:
        if self.device.type != "cpu":
            torch.accelerator.set_device_index(self.device.index)  # Each thread has its own.
        Rank(self, self.device).serve()
        dist.destroy_process_group(None if self._owns_world else self._group)


class _Leader(Channel):
    """Rank 0 serves in a thread, beside the program."""

    def __init__(self) -> None:
        super().__init__()
        ours, theirs = multiprocessing.Pipe()
        link = _Broadcast(theirs)
        self._thread = threading.Thread(target=self._serve, args=[link], daemon=True)
        self._thread.start()
        threading.Thread(target=self.send_all, args=[[ours]], daemon=True).start()
        threading.Thread(target=self._receive, args=[ours], daemon=True).start()

    def close(self) -> None:
        super().close()
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _serve(self, link: _Broadcast) -> None:
        try:
            link.serve()
        except BaseException as error:
            self.end(f"The ranks can't go on: {one_line(error)}")
        finally:
            link.connection.close()

    def _receive(self, connection: Any) -> None:
        while True:
            try:
                self.deliver(connection.recv())
            except (EOFError, OSError):
                return


def lead_or_follow() -> Channel:
    """Under torchrun. On every rank but 0, it serves until the pipeline is closed, and exits."""
    if os.environ["RANK"] == "0":
        return _Leader()
    _Broadcast(None).serve()
    raise SystemExit(0)
