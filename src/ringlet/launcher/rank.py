"""A rank's side: running each request, and agreeing with its peers on how it went."""

import contextlib
import functools
import os
import sys
import threading
import traceback
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ..common.errors import one_line
from ..parallel.agreement import Header, agreement_among, refusal
from .messages import PIPELINE, Handle, Message, Request, dumps, loads
from .randomness import Randomness
from .steps import Cancelled, Steps, abandon_generation

_END = Header({"operation": "the end of a request"})
_MEETINGS = 3  # A peer that is still in the request leaves it after the first.
_GRACE_SECONDS = 60  # for which a rank that has failed waits for its peers to do so too
_DATA = (type(None), int, float, str, bytes, tuple, list, dict, set, torch.dtype, torch.device)


class Link:
    """A rank's end of the connection."""

    shares_folder = False  # Whether it follows the owner's working directory.

    def __init__(self, connection: Any, leads: bool) -> None:
        self.connection, self.leads = connection, leads
        self._is_closed = False

    def receive(self) -> Message:
        message = Message("close") if self._is_closed else self._read()
        self._is_closed = message.kind == "close"
        return message

    def _read(self) -> Message:
        return self.connection.recv()

    def abort(self, error: BaseException) -> NoReturn:
        """End this process, and so all ranks."""
        raise NotImplementedError


class Rank:
    def __init__(self, link: Link, device: torch.device) -> None:
        self.link, self.device = link, device
        ranks = dist.get_world_size() if dist.is_initialized() else 1
        self.agreement = agreement_among(list(range(ranks))) if ranks > 1 else None
        self._objects: dict[Handle, Any] = {}
        self._depth = 0  # of requests, as a callback may make its own

    @property
    def pipeline(self) -> Any:
        return self._objects.get(PIPELINE)

    def serve(self) -> None:
        while self.next_message().kind != "close":
            pass

    def next_message(self) -> Message:
        """Serve requests until something else comes."""
        while (message := self.link.receive()).kind == "request":
            self._depth += 1
            self._serve(message)
            self._depth -= 1
        return message

    def send(self, kind: str, number: int, value: Any = None) -> None:
        if self.link.leads:
            self.link.connection.send(Message(kind, number, dumps(value, self._referrer())))

    def to_device(self, tree: Any) -> Any:
        return tree_map_only(Tensor, lambda x: x.to(self.device), tree)

    def _serve(self, message: Message) -> None:
        steps, result, error = Steps(self, message.number), None, None
        try:
            result = self._run(message, steps)
        except Cancelled:
            pass
        except Exception as own:
            error = own
        error = self._agree_on(error)
        sys.stdout.flush()  # The owner may end this process at any time.
        if (error or steps.is_cancelled) and self._depth == 1 and self.pipeline is not None:
            abandon_generation(self.pipeline)
        if not error:
            try:
                return self.send(*_outcome(steps, message.number, result))
            except Exception as fault:
                advice = "Return only tensors, pictures and plain data."
                error = TypeError(f"The result can't leave its rank: {one_line(fault)}. {advice}")
        self.send("error", message.number, (_portable(error), traceback.format_exception(error)))
        traceback.clear_frames(error.__traceback__)  # They hold the failed call's tensors.

    def _run(self, message: Message, steps: Steps) -> Any:
        randomness = Randomness(self.device)
        request: Request = loads(message.body, functools.partial(self._resolve, randomness, steps))
        for handle in request.released:
            self._objects.pop(handle, None)
        if self.link.shares_folder:
            os.chdir(request.folder)
        args, kwargs = self.to_device((request.args, request.kwargs))
        with torch.no_grad(), randomness.starting_from(request.random_state), steps.watching():
            value = request.function(*args, **kwargs)
        if is_kept := request.keeps and not isinstance(value, (*_DATA, Tensor)):
            self._objects[message.number], value = value, None
        return value, is_kept, randomness.states()

    def _resolve(self, randomness: Randomness, steps: Steps, reference: tuple[Any, ...]) -> Any:
        kind, name, *details = reference
        if kind == "generator":
            return randomness.generator(name, *details)
        if kind == "callback":
            return functools.partial(steps.call_back, name)
        return getattr(self.pipeline, name) if isinstance(name, str) else self._objects[name]

    def _referrer(self) -> Any:
        """The pipeline and its models stay here, as when `to` returns one."""
        parts = vars(self.pipeline).items() if self.pipeline is not None else ()
        names: dict[int, Handle] = {id(x): n for n, x in parts if isinstance(x, torch.nn.Module)}
        if self.pipeline is not None:
            names[id(self.pipeline)] = PIPELINE
        return lambda x: ("object", names[id(x)]) if id(x) in names else None

    def _agree_on(self, error: Exception | None) -> Exception | None:
        """The request's error, if any rank had one. Afterwards, the ranks are in step."""
        if self.agreement is None:
            return error
        with self._within_grace(error):
            failed = self._meet(error)
        if not any(failed):
            return None
        notes = self.agreement.share(error and [type(error).__name__, str(error)], False)
        faults: list[Any] = [(rank, *note) for rank, note in notes.items() if note]
        # A rank that has only noticed a peer's failure says so, beginning with "Rank".
        rank, kind, text = min(faults, key=lambda fault: fault[2].startswith("Rank"))
        return error if rank == dist.get_rank() else refusal(rank, kind, text)

    def _meet(self, error: Exception | None) -> list[bool]:
        assert self.agreement
        for _ in range(_MEETINGS):
            try:
                return self.agreement.check(_END, flag=error is not None)
            except (ValueError, RuntimeError) as fault:
                latest = fault
        self.link.abort(error or latest)

    @contextlib.contextmanager
    def _within_grace(self, error: Exception | None) -> Iterator[None]:
        """Its peers may be waiting for this rank in a collective, from which there is no return."""
        timer = threading.Timer(_GRACE_SECONDS, self.link.abort, [error])
        if error:
            timer.start()
        try:
            yield
        finally:
            timer.cancel()


def _outcome(steps: Steps, number: int, result: Any) -> tuple[str, int, Any]:
    return ("cancelled", number, None) if steps.is_cancelled else ("result", number, result)


def _portable(error: Exception) -> Exception:
    """An exception whose class takes other arguments than it stores can't be unpickled."""
    try:
        return loads(dumps(error))
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}")
