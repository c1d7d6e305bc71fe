"""The owner's side of a request: sending it, and serving what comes back until its result."""

import contextlib
import itertools
import os
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import CancelledError
from queue import SimpleQueue
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from tqdm.auto import tqdm

from ..common.errors import one_line
from .messages import Channel, Handle, Message, Request, dumps, loads


class Callback(NamedTuple):
    """Among a request's arguments, a function that stays in the owner, and is called there."""

    function: Callable[..., Any]


class OnRanks:
    """Among a request's arguments, it stands for each rank's own object."""

    _handle: Handle


class RankTraceback(Exception):
    """Where on the rank an error was raised."""


class Driver:
    """`proxy_for` makes the owner's stand-in for an object on the ranks."""

    def __init__(self, channel: Channel, proxy_for: Callable[["Driver", Handle], Any]) -> None:
        self._channel, self._proxy_for = channel, proxy_for
        self._lock, self._depth = threading.RLock(), 0  # A callback may make requests of its own.
        self._numbers = itertools.count()
        self._released: list[Handle] = []
        self.bar_config: dict[str, Any] = {}
        self.close = weakref.finalize(self, channel.close)

    @property
    def has_ended(self) -> bool:
        return self._channel.why_ended is not None

    def cancel(self) -> None:
        self._channel.outbox.put(Message("cancel"))

    def load(self, function: Callable[..., Any], *args: Any) -> Any:
        """The first request. `function` returns each rank's pipeline, ready for the others."""
        return self.request(function, args, {}, keeps=True)

    def request(
        self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], keeps: bool = False
    ) -> Any:
        """Rank 0's result. With `keeps`, one that isn't plain data comes as a stand-in."""
        # While this waits its turn, another thread may call `torch.manual_seed` too.
        is_seeded = any(x is torch.default_generator for x in tree_leaves((args, kwargs)))
        seeded = torch.get_rng_state() if is_seeded else None
        with self._lock:
            state = None if self._depth else torch.get_rng_state() if seeded is None else seeded
            released = self._released[:]
            request = Request(function, args, kwargs, keeps, released, state, os.getcwd())
            references = _References()
            body, number = references.dump(request), next(self._numbers)
            del self._released[: len(released)]
            self._depth += 1
            try:
                outcome = self._converse(Message("request", number, body), references.callbacks)
            finally:
                self._depth -= 1
            value, is_kept, (after, states) = self._result_of(outcome)
            if state is not None and not after.equal(state):
                torch.set_rng_state(after)
            for index, own in states.items():
                references.generators[index].set_state(own)
        if is_kept:
            weakref.finalize(value := self._proxy_for(self, number), self._released.append, number)
        return value

    def _converse(self, request: Message, callbacks: list[Any]) -> Message:
        channel, inbox = self._channel, SimpleQueue[Message]()
        try:
            channel.inboxes[request.number] = inbox
            if channel.why_ended:
                return Message("ended")
            with contextlib.ExitStack() as bars:
                channel.outbox.put(request)
                while (message := inbox.get()).kind in ("bar", "step", "callback"):
                    value = self._load(message)
                    if message.kind == "bar":
                        bars.close()
                        bar = bars.enter_context(tqdm(**value | self.bar_config))
                    elif message.kind == "step":
                        bar.update(value)
                    else:
                        changes = _changes_by(callbacks[value[0]], value[1])
                        channel.outbox.put(Message("answer", request.number, dumps(changes)))
            return message
        except BaseException:  # Ctrl-C, or a callback's own error
            self.cancel()
            raise
        finally:
            channel.inboxes.pop(request.number, None)

    def _result_of(self, outcome: Message) -> Any:
        if outcome.kind == "ended":
            raise RuntimeError(self._channel.why_ended)
        if outcome.kind == "cancelled":
            raise CancelledError("The request was cancelled.")
        if outcome.kind == "error":
            error, lines = self._load(outcome)
            raise error from RankTraceback("\n" + "".join(lines))
        return self._load(outcome)

    def _load(self, message: Message) -> Any:
        return loads(message.body, lambda reference: self._proxy_for(self, reference[1]))


class _References:
    """What a request's arguments refer to, and don't carry."""

    def __init__(self) -> None:
        self.generators: list[torch.Generator] = []
        self.callbacks: list[Any] = []

    def dump(self, request: Request) -> bytes:
        try:
            return dumps(request, self._refer)
        except Exception as error:
            raise TypeError(
                f"{_culprit(request)} can't be sent to the ranks: {one_line(error)}. Pass only "
                "what can be pickled, and let a function make the rest on the ranks."
            ) from error

    def _refer(self, x: Any) -> Any:
        if isinstance(x, OnRanks):
            return "object", x._handle
        if isinstance(x, Callback):
            self.callbacks.append(x.function)
            return "callback", len(self.callbacks) - 1
        if isinstance(x, torch.Generator):
            if x not in self.generators:
                self.generators.append(x)
            kind = "default" if x is torch.default_generator else x.device.type
            return "generator", self.generators.index(x), kind, x.get_state()
        return None


def _culprit(request: Request) -> str:
    named = {f"Argument {n + 1}": x for n, x in enumerate(request.args)} | request.kwargs
    for name, value in named.items():
        try:
            dumps(value, _References()._refer)
        except Exception:
            return f"{name}, a {type(value).__name__},"
    return "The function"


def _changes_by(callback: Callable[..., Any], args: tuple[Any, ...]) -> dict[str, Any]:
    """The values that a step callback has replaced or written to. Only those go back."""
    has_dict = isinstance(args[-1], dict)  # The older kind of callback gets the latents alone.
    given = args[-1] if has_dict else {"latents": args[-1]}
    before = {name: x.clone() for name, x in given.items() if isinstance(x, Tensor)}
    returned = callback(*args)
    after = given | dict(returned or {}) if has_dict else given
    return {name: x for name, x in after.items() if not _is_same(x, before.get(name))}


def _is_same(x: Any, before: Tensor | None) -> bool:
    if before is None or not isinstance(x, Tensor):
        return False
    return (x.dtype, x.device) == (before.dtype, before.device) and x.equal(before)
