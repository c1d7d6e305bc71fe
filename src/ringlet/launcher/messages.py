"""What passes between the owner and the ranks: see Note [Messages]."""

import io
import pickle
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, NamedTuple

import cloudpickle
import torch
from torch import Tensor

# An object on the ranks: the number of the request that found it, or the name of a component.
Handle = int | str
PIPELINE: Handle = 0  # The first request loads it.


class Message(NamedTuple):
    """The body is pickled apart, so that a fault in it fails its request, and nothing else."""

    # To the ranks: request, answer, cancel or close.
    # To the owner: bar, step, callback, result, error, cancelled or ended.
    kind: str
    number: int = 0  # of the request
    body: bytes = b""


class Request(NamedTuple):
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    keeps: bool  # A result that isn't plain data then stays on the ranks.
    released: list[Handle]
    random_state: Tensor | None  # None within a callback
    folder: str


class Channel:
    """The owner's end. Threads move the bytes, so that Ctrl-C can't cut a message in two."""

    def __init__(self) -> None:
        self.outbox: SimpleQueue[Message] = SimpleQueue()
        self.inboxes: dict[int, SimpleQueue[Message]] = {}
        self.why_ended: str | None = None

    def deliver(self, message: Message) -> None:
        if inbox := self.inboxes.get(message.number):
            inbox.put(message)

    def end(self, reason: str) -> None:
        self.why_ended = self.why_ended or reason
        self.outbox.put(Message("close"))
        for inbox in list(self.inboxes.values()):
            inbox.put(Message("ended"))

    def send_all(self, connections: list[Any]) -> None:
        """A thread's work. Whoever reads from the ranks reports a broken connection."""
        while True:
            data = pickle.dumps(message := self.outbox.get())
            try:
                for connection in connections:
                    connection.send_bytes(data)
            except OSError:
                return
            if message.kind == "close":
                return

    def close(self) -> None:
        self.end("The pipeline has been closed. Call ringlet.launch again.")


def dumps(value: Any, refer: Callable[[Any], Any] = lambda x: None) -> bytes:
    """`refer` gives what to send in an object's place, or None. Tensors go by way of the CPU."""
    _Pickler(file := io.BytesIO(), refer).dump(value)
    return file.getvalue()


def loads(data: bytes, resolve: Callable[[Any], Any] = lambda x: x) -> Any:
    return _Unpickler(io.BytesIO(data), resolve).load()


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO, refer: Callable[[Any], Any]) -> None:
        super().__init__(file)
        self._refer = refer

    def persistent_id(self, x: Any) -> Any:
        return self._refer(x)

    def reducer_override(self, x: Any) -> Any:
        if type(x) in (Tensor, torch.nn.Parameter) and not (x.is_cpu or x.is_meta):
            copy = x.detach().cpu()
            copy = copy if type(x) is Tensor else torch.nn.Parameter(copy, x.requires_grad)
            return copy.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        return super().reducer_override(x)


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, resolve: Callable[[Any], Any]) -> None:
        super().__init__(file)
        self._resolve = resolve

    def persistent_load(self, reference: Any) -> Any:
        return self._resolve(reference)
