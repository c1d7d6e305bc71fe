"""What the command asks of its ranks."""

from typing import Any, NamedTuple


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
    sparsity: dict[str, Any]  # those arguments of `set_attention_backend`, if there is any
