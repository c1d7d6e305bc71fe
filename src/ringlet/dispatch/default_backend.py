"""The backend of calls that name none: that of `use_backend`, or else of `RINGLET_BACKEND`.

Note [Recomputation]
Activation checkpointing repeats a forward during the backward, which may run after the block of
`use_backend` has ended, or on autograd's own thread. A thread numbers its autograd nodes as it
makes them. So each block notes the numbers at which it begins and ends, and a call during a
backward looks up the number of the node that is running.
"""

import contextlib
import os
import threading
from bisect import bisect_right
from collections import deque
from collections.abc import Iterator
from operator import itemgetter

import torch

from ..backends import registry
from ..common.errors import UnsupportedError
from .kept import is_checkpointed

History = deque[tuple[int, str | None]]  # from this node's number on, the backend
_MOST_CHANGES, _MOST_THREADS = 4096, 64
histories: deque[History] = deque(maxlen=_MOST_THREADS)  # of the threads that have had a block


class _Defaults(threading.local):
    def __init__(self) -> None:
        self.backend: str | None = None  # of the innermost block
        self.graph_task = -1  # the backward in which that was entered
        self.history: History | None = None
        self.has_run_forwards = torch._C._current_graph_task_id() == -1


defaults = _Defaults()


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """In this thread, run the calls that don't name a backend on this one.

    If checkpointing repeats such a call, it runs on this backend again, wherever the backward is.
    """
    previous, task = defaults.backend, defaults.graph_task
    defaults.backend = registry.canonical(name)
    is_noted = not torch.compiler.is_compiling() and not _is_repeated_by_checkpoint()
    if not torch.compiler.is_compiling():
        defaults.graph_task = torch._C._current_graph_task_id()
    if is_noted:
        _note_change()
    try:
        yield
    finally:
        defaults.backend, defaults.graph_task = previous, task
        if is_noted:
            _note_change()


def default_backend() -> str:
    chosen = defaults.backend if torch.compiler.is_compiling() else backend_of_block()
    return chosen or os.environ.get("RINGLET_BACKEND") or "auto"


def backend_of_block() -> str | None:
    """See Note [Recomputation]."""
    node = torch._C._current_autograd_node()
    if node is None or defaults.graph_task == torch._C._current_graph_task_id():
        return defaults.backend
    if defaults.history is not None or defaults.has_run_forwards:
        return _backend_at(node._sequence_nr(), defaults.history or deque())
    found = {_backend_at(node._sequence_nr(), history) for history in list(histories)} - {None}
    if len(found) > 1:
        raise UnsupportedError(
            f"Checkpointing repeats a call while threads use the backends {sorted(map(str, found))}"
            ", and it may be from either. Enter use_backend inside the checkpointed function."
        )
    return found.pop() if found else None


def _backend_at(number: int, history: History) -> str | None:
    changes = list(history)
    later = bisect_right(changes, number, key=itemgetter(0))
    return changes[later - 1][1] if later else None


def _note_change() -> None:
    if defaults.history is None:
        defaults.history = deque(maxlen=_MOST_CHANGES)
        histories.append(defaults.history)
    number = torch.autograd._get_sequence_nr()
    if defaults.history and defaults.history[-1][0] == number:  # as in inference
        defaults.history.pop()
    defaults.history.append((number, defaults.backend))


def _is_repeated_by_checkpoint() -> bool:
    """A block inside a checkpointed function is entered again, and covers no more than itself."""
    return torch._C._current_graph_task_id() != -1 or is_checkpointed()
