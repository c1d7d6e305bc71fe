"""`ringlet check`."""

import os
from typing import Annotated

import torch
import torch.distributed as dist
from typer import Argument, Option

from .. import conformance
from ..launcher.devices import join_ranks, take_device
from ..parallel.config import ContextParallelConfig
from .bench.command import Dtype


def check(
    backend: Annotated[str, Argument(help="A name from `ringlet info`.")],
    dtype: Dtype = Dtype.bfloat16,
    case: Annotated[list[str] | None, Option(help="May be repeated. Default: all.")] = None,
) -> None:
    """Run the conformance suite on a backend. Under torchrun, run it under each strategy too."""
    device, ranks = take_device(), int(os.environ.get("WORLD_SIZE", "1"))
    strategies: dict[str, ContextParallelConfig | None] = {"one device": None}
    if ranks > 1:
        join_ranks(device)
        strategies |= strategies_for(ranks)
    failed = []
    for name, config in strategies.items():
        report = conformance.check(backend, device, getattr(torch, dtype.value), config, case)
        if os.environ.get("RANK", "0") == "0":
            print(f"# {name}\n{report}\n", flush=True)
        # A backend may refuse a whole strategy, but not everything.
        if report.wrong or (config is None and not report.passed):
            failed.append(name)
    if ranks > 1:
        dist.destroy_process_group()
    if failed:
        raise RuntimeError(f"{backend} failed the suite: {', '.join(failed)}.")


def strategies_for(ranks: int) -> dict[str, ContextParallelConfig]:
    strategies = {
        "ring": ContextParallelConfig(ranks),
        "allgather": ContextParallelConfig(ranks, rotate_method="allgather"),
        "Ulysses": ContextParallelConfig(1, ranks),
    }
    if ranks > 2 and ranks % 2 == 0:
        strategies["unified"] = ContextParallelConfig(2, ranks // 2)
    return strategies
