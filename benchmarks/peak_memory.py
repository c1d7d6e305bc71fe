"""One rank's peak memory in forward and backward, by ring degree and by length.

python -m benchmarks.peak_memory

The rank runs on torch's fake process group: it allocates all that it would among real peers, and
nothing is sent.
"""

from collections.abc import Callable
from itertools import accumulate

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

import ringlet


def peak_mib(call: Callable[[], object], device: str) -> float:
    """The most memory that `call` holds at once, beyond what was held before it."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return (torch.cuda.max_memory_allocated() - before) / 2**20
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        call()
    events = [e for e in profile.kineto_results.events() if e.name() == "[memory]"]
    return max(accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns()))) / 2**20


def ring_peaks(degree: int, tokens: int, heads: int, device: str) -> tuple[float, float]:
    """The peaks of inference and of training, with `tokens` on each rank."""
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=degree)
    try:
        sharding = ringlet.Sharding(ringlet.ContextParallelConfig(degree), degree * tokens)
        dtype = torch.bfloat16 if device == "cuda" else torch.float32
        q, k, v, dout = torch.randn(4, 1, tokens, heads, 128, device=device, dtype=dtype)
        inference = peak_mib(lambda: ringlet.attention(q, k, v, sharding=sharding), device)
        q, k, v = (x.requires_grad_() for x in (q, k, v))
        training = peak_mib(
            lambda: ringlet.attention(q, k, v, sharding=sharding).backward(dout), device
        )
        return inference, training
    finally:
        dist.destroy_process_group()


def main() -> None:
    device, heads = ("cuda", 16) if torch.cuda.is_available() else ("cpu", 1)
    print(f"{device}, heads {heads}, head size 128; MiB beyond q, k and v")
    print("ring  tokens  inference  training")
    by_degree = [(degree, 8192) for degree in (2, 4, 8, 16)]
    for degree, tokens in [*by_degree, (8, 1638), (8, 4096), (8, 16384)]:
        inference, training = ring_peaks(degree, tokens, heads, device)
        print(f"{degree:4} {degree * tokens:7} {inference:10.1f} {training:9.1f}")


if __name__ == "__main__":
    main()
