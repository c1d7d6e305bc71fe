"""What the command asks of its ranks, once for all prompts."""

from typing import Any, NamedTuple

FPS = 16  # of a video without sound


class Job(NamedTuple):
    model: str | None
    dtype: str | None
    loras: list[tuple[str, float]]
    cache: tuple[str, dict[str, float]] | None  # the name of its config's class, and the fields
    fp8_weights: bool
    ranks: int
    degrees: tuple[int, int, int] | None  # guidance, ring and Ulysses
    parallel_vae: bool | None
    shard_weights: bool | None
    backend: str
    quantize: bool
    sparsity: dict[str, Any]  # those arguments of `set_attention_backend`, if there is any
    compile: bool | None
    verify: bool
