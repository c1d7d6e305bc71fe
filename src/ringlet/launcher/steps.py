"""Between the steps of a request, on a rank: progress, callbacks, and stopping together."""

import contextlib
import sys
import threading
from collections.abc import Iterable, Iterator
from typing import Any

from tqdm import tqdm

from ..diffusers.caches import reset_caches
from ..diffusers.components import denoisers
from ..parallel.agreement import Header
from .messages import loads

_STEP = Header({"operation": "the end of a step"})
_MODULES_WITH_BARS = (
    "diffusers.pipelines.pipeline_utils",
    "diffusers.modular_pipelines.modular_pipeline",
)


class Cancelled(BaseException):
    """It isn't an `Exception`, so that no pipeline takes it for a fault of its own."""


class Steps:
    """Of one request. A pipeline's progress bar is what tells that a step has ended."""

    def __init__(self, rank: Any, number: int) -> None:
        self._rank, self._number = rank, number
        self.is_cancelled = False  # It changes on all ranks at the same point.
        self._may_finish = False

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """The classes are patched, as a pipeline may leave its loop to blocks or to another."""
        thread = threading.current_thread()

        def watched(own: Any) -> Any:
            def progress_bar(owner: Any, iterable: Any = None, total: Any = None) -> Any:
                if threading.current_thread() is not thread:
                    return own(owner, iterable, total)
                bar = _Bar(self, iterable, total)
                config = getattr(owner, "_progress_bar_config", {})
                config = {name: x for name, x in config.items() if name != "file"}
                self._rank.send("bar", self._number, {"total": bar.total, **config})
                return bar

            return progress_bar

        with contextlib.ExitStack() as undo:
            for kind in _classes_with_bars():
                undo.callback(setattr, kind, "progress_bar", kind.progress_bar)
                kind.progress_bar = watched(kind.progress_bar)
            yield

    def end_step(self, count: int) -> None:
        if self.is_cancelled:
            return self._leave_after_this_step()
        link, agreement = self._rank.link, self._rank.agreement
        self._rank.send("step", self._number, count)
        is_left = link.leads and link.connection.poll()  # See Note [Messages].
        if any(agreement.check(_STEP, flag=is_left)) if agreement else is_left:
            self._cancel()
            self._leave_after_this_step()

    def call_back(self, index: int, *args: Any) -> Any:
        """Run the owner's callback. Its last argument is the latents, or a dict of tensors."""
        changes = {}
        if not self.is_cancelled:
            self._rank.send("callback", self._number, (index, args))
            if (answer := self._rank.next_message()).kind == "answer":
                changes = self._rank.to_device(loads(answer.body))
            else:
                self._cancel()
        if isinstance(args[-1], dict):
            return args[-1] | changes
        return args[-1].copy_(changes["latents"]) if changes else None

    def _cancel(self) -> None:
        self.is_cancelled, self._may_finish = True, hasattr(self._rank.pipeline, "interrupt")

    def _leave_after_this_step(self) -> None:
        """A pipeline that can be interrupted skips its other steps, and undoes what it set up."""
        if not self._may_finish:
            raise Cancelled
        self._rank.pipeline._interrupt, self._may_finish = True, False


class _Bar(tqdm):
    """It shows nothing, and has all the methods that a pipeline may call."""

    def __init__(self, steps: Steps, iterable: Iterable[Any] | None, total: int | None) -> None:
        super().__init__(iterable, total=total, disable=True)
        self._steps = steps

    def __iter__(self) -> Iterator[Any]:
        for item in self.iterable:
            yield item
            self.update()

    def update(self, n: Any = 1) -> None:
        self._steps.end_step(n)


def _classes_with_bars() -> set[Any]:
    modules = filter(None, map(sys.modules.get, _MODULES_WITH_BARS))
    found = [x for module in modules for x in vars(module).values() if isinstance(x, type)]
    return {x for x in found if "progress_bar" in vars(x)}


def abandon_generation(pipeline: Any) -> None:
    """What a call does at its end, without which a step cache would reach into the next one."""
    for model in denoisers(pipeline):
        reset_caches(model)
    if hasattr(pipeline, "maybe_free_model_hooks"):
        pipeline.maybe_free_model_hooks()
