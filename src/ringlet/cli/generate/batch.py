"""In the command's own process: checking the prompts, and having the ranks draw each in turn."""

import contextlib
import itertools
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ...common.errors import one_line
from ...diffusers.components import FRAME_ARGUMENTS
from ...launcher.driver import Driver
from .arguments import Call, Task, call_for
from .job import FPS, Job
from .loading import pipeline_class, quieten_libraries
from .prompts import Prompt
from .rank import Drawing, draw, set_up, task_of
from .saving import output_for, save, unused


class Batch:
    """`settings` are the flags', for all prompts. With `is_single`, there is only one."""

    def __init__(
        self,
        driver: Driver,
        job: Job,
        settings: dict[str, Any],
        output: Path | None,
        is_single: bool,
    ) -> None:
        self._driver = driver
        self._job, self._settings, self._output = job, settings, output
        self._is_single = is_single
        self._failures = self._steps = 0

    def run(self, prompts: Iterator[Prompt], is_stream: bool) -> None:
        quieten_libraries()
        arguments = {}
        if announced := pipeline_class(self._job.model):  # Loading the weights may take minutes.
            self._accept(Task.of(announced))
            prompts = filter(self._is_sound, prompts)
        waiting = list(itertools.islice(prompts, 1 if is_stream else None))
        if not waiting and not self._failures:
            raise ValueError("--prompts has only empty lines. Write one prompt in each line.")
        if waiting and announced:
            arguments = self._call_for(waiting[0])[0].arguments
        if waiting:
            try:
                self._pipe = self._driver.load(set_up, self._job, arguments, self._steps)
            except Exception as error:
                raise RuntimeError(one_line(error)) from error
            self._accept(self._pipe.run(task_of))
            for prompt in itertools.chain(waiting, prompts):
                with self._blaming(prompt):
                    self._draw(prompt)
        if self._failures:
            raise ValueError(f"{self._failures} of the prompts failed, for the reasons above.")

    def _accept(self, task: Task) -> None:
        """What all prompts have in common."""
        self._task = task
        call_for(task, {"prompt": ""} | self._settings, is_whole=False)
        if self._job.loras and not task.loads_lora:
            raise ValueError(
                f"--lora is {self._job.loras[0][0]}, which a {task.name} can't load. Leave it out."
            )
        self._path = output_for(self._output, task.is_video)

    def _call_for(self, prompt: Prompt) -> tuple[Call, Path]:
        settings = self._settings | prompt.settings()
        path = self._path.with_stem(f"{self._path.stem}-{prompt.number:04}")
        if (own := settings.pop("output", None)) is not None:
            path = output_for(str(own), self._task.is_video)
        elif self._is_single:
            path = self._path
        return call_for(self._task, settings), path

    def _is_sound(self, prompt: Prompt) -> bool:
        with self._blaming(prompt):
            arguments = self._task.defaults | self._call_for(prompt)[0].arguments
            self._steps += arguments.get("num_inference_steps") or 0
            return True
        return False

    def _draw(self, prompt: Prompt) -> None:
        call, path = self._call_for(prompt)
        drawing: Drawing = self._pipe.run(draw, call.arguments, call.seed, self._job.verify)
        for index, (pixels, sound) in enumerate(zip(drawing.pixels, drawing.sounds, strict=True)):
            file = path if self._is_single and not index else unused(path)
            save(pixels, file, call.fps or FPS, sound)
            print(f"Saved {file}: {drawing.summary}", flush=True)
            if sound and file.suffix.lower() != ".mp4":
                print(f"{file} has no room for the sound. End --output in .mp4.", file=sys.stderr)
        _report_rounding(call.arguments, drawing)
        if drawing.verdict:
            print(drawing.verdict, flush=True)

    @contextlib.contextmanager
    def _blaming(self, prompt: Prompt) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # A model whose parts don't fit can raise anything.
            if self._is_single or self._driver.has_ended:
                raise RuntimeError(one_line(error)) from error
            self._failures += 1
            print(f"{prompt.source} failed: {one_line(error)}", file=sys.stderr, flush=True)


def _report_rounding(arguments: dict[str, Any], drawing: Drawing) -> None:
    _, frames, height, width, _ = drawing.pixels.shape
    found = {"height": height, "width": width} | dict.fromkeys(FRAME_ARGUMENTS, frames)
    for name, size in found.items():
        if arguments.get(name, size) != size:
            flag = "frames" if name in FRAME_ARGUMENTS else name
            print(f"--{flag} is {arguments[name]}, which the model made {size}.", file=sys.stderr)
