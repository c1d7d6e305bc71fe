"""`hopper` with 4 SMs left free, beside a kernel that stands in for a transfer of NCCL's.

python -m benchmarks.transfer

The stand-in only waits, in blocks that each take a whole SM. It needs a Hopper GPU and CUDA's
toolkit. A time runs from the start of the first kernel until both have ended.
"""

import functools
import statistics
from collections.abc import Callable

import torch

from ringlet.backends.hopper import Hopper
from ringlet.kernels.common.call import Call

_SPARE, _SHARED_BYTES, _ROUNDS = 4, 160 * 1024, 9
_CYCLES_TO_QUEUE, _CYCLES_TO_START = 4_000_000, 20_000  # both kernels, and the first
_TRANSFERS = (4, 1000), (32, 300)  # blocks, and microseconds
_SOURCE = """
extern "C" __global__ void CLUSTER stand_in(int microseconds) {
    unsigned long long start, now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
    do asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    while (now - start < 1000ull * microseconds);
}
"""

Launch = Callable[[], object]


def stand_in(blocks: int, microseconds: int, in_clusters: bool) -> Launch:
    source = _SOURCE.replace("CLUSTER", "__cluster_dims__(4, 1, 1)" if in_clusters else "")
    kernel = torch.cuda._compile_kernel(source, "stand_in")
    kernel.set_shared_memory_config(_SHARED_BYTES)
    return functools.partial(kernel, (blocks, 1, 1), (128, 1, 1), [microseconds], _SHARED_BYTES)


def milliseconds_for(first: Launch, second: Launch) -> float:
    own, other = torch.cuda.current_stream(), torch.cuda.Stream()
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(_CYCLES_TO_QUEUE)  # It keeps the host's time out of the measure.
    start.record()
    first()
    with torch.cuda.stream(other):
        start.wait()
        torch.cuda._sleep(_CYCLES_TO_START)
        second()
    own.wait_stream(other)
    end.record()
    end.synchronize()
    return start.elapsed_time(end)


def main() -> None:
    qkv = torch.randn(3, 1, 16384, 12, 128, device="cuda", dtype=torch.bfloat16)
    call = Call(scale=128**-0.5, spare_multiprocessors=_SPARE)
    attend = functools.partial(Hopper().forward, *qkv, call)
    transfers: dict[str, Launch] = {"None": lambda: None}
    for blocks, microseconds in _TRANSFERS:
        for in_clusters in (True, False):
            name = f"{blocks} blocks for {microseconds} us{', in clusters' * in_clusters}"
            transfers[name] = stand_in(blocks, microseconds, in_clusters)
    for name, transfer in transfers.items():
        after, before = (
            statistics.median(milliseconds_for(*order) for _ in range(_ROUNDS))
            for order in ((attend, transfer), (transfer, attend))
        )
        print(f"{name}: {after:.2f} ms if it starts after attention, {before:.2f} if before")


if __name__ == "__main__":
    main()
