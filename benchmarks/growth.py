"""How CPU time grows when the job is ten times as large. It needs no GPU.

python -m benchmarks.growth
"""

import contextlib
import functools
import gc
import io
import time
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

import ringlet
from ringlet.cli.plan import plan

# A job takes its size, and a number that changes its lengths, so that no cache has its plan.
Job = Callable[[int, int], object]


@contextlib.contextmanager
def last_rank_of(ranks: int) -> Iterator[None]:
    dist.init_process_group("fake", store=FakeStore(), rank=ranks - 1, world_size=ranks)
    try:
        yield
    finally:
        dist.destroy_process_group()


def choose_degrees(ranks: int, variation: int) -> None:
    with last_rank_of(ranks):
        ringlet.ContextParallelConfig.auto(heads=32, tokens=131072 + variation, causal=True)


def print_plan(ranks: int, variation: int) -> None:
    with contextlib.redirect_stdout(io.StringIO()):
        plan(f"1x24x{16896 + variation}x128", [ranks])


def packed(sequences: int, variation: int, ring: int = 1, dropout_p: float = 0.0) -> None:
    """Planning, forward and backward. A ring shards each sequence on its own, as for a batch."""
    length = 16 + variation
    offsets = torch.arange(sequences + 1, dtype=torch.int32) * length
    x = torch.ones(sequences * length, 1, 8, requires_grad=True)
    with last_rank_of(ring):
        config = ringlet.ContextParallelConfig(ring_degree=ring)
        sharding = ringlet.Sharding(config, (length,) * sequences, "zigzag") if ring > 1 else None
        x = sharding.split(x, 0) if sharding else x
        options = {"causal": True, "dropout_p": dropout_p, "sharding": sharding}
        ringlet.attention(x, x, x, layout="thd", cu_seqlens_q=offsets, **options).sum().backward()


JOBS: dict[str, tuple[Job, int, str]] = {
    "auto()": (choose_degrees, 20, "ranks"),
    "ringlet plan": (print_plan, 20, "ranks"),
    "A packed ring": (functools.partial(packed, ring=2), 60, "sequences"),
    "The same with dropout": (functools.partial(packed, ring=2, dropout_p=0.1), 60, "sequences"),
    "Packed attention": (packed, 1000, "sequences"),
}


def seconds(job: Job, size: int, variation: int) -> float:
    gc.collect()
    start = time.process_time()
    job(size, variation)
    return time.process_time() - start


def main() -> None:
    torch.set_num_threads(1)
    gc.freeze()  # A collection would otherwise visit all of torch's objects.
    for name, (job, size, unit) in JOBS.items():
        small, large = (min(seconds(job, n, i) for i in range(3)) for n in (size, 10 * size))
        print(
            f"{name}: {small * 1e3:.1f} ms for {size} {unit}, {large * 1e3:.1f} ms for "
            f"{10 * size}, {large / small:.1f} times as long",
            flush=True,
        )


if __name__ == "__main__":
    main()
