"""The host's part of a parallel step, which a CUDA graph can't hold, kept for its replays."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

Step = Callable[[], Any]


class HostSteps(NamedTuple):
    before: list[Step]
    after: list[Step]


_recordings: list[HostSteps] = []


@contextlib.contextmanager
def recording_host_steps() -> Iterator[HostSteps]:
    """Round a capture."""
    _recordings.append(HostSteps([], []))
    try:
        yield _recordings[-1]
    finally:
        _recordings.pop()


def before_each_replay(step: Step) -> None:
    if _recordings:
        _recordings[-1].before.append(step)


def after_each_replay(step: Step) -> None:
    if _recordings:
        _recordings[-1].after.append(step)
