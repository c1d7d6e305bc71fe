"""What the command asks of its ranks."""

from typing import NamedTuple


class Job(NamedTuple):
    model: str | None
    prompt: str
    ring: int
    ulysses: int
    backend: str
    quantize: bool
    compile: bool | None
    steps: int | None
    height: int | None
    width: int | None
    frames: int | None
    fps: int
    seed: int
    verify: bool
    output: str | None
