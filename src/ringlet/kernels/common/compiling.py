"""Compiling a call's kernels side by side. Triton spends most of that time outside the GIL."""

import logging
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait

import torch
import triton

from ...common.triton_setup import compiling_threads

_SECONDS_FROM_CACHE = 2  # Whatever takes longer wasn't in Triton's cache.


def compile_side_by_side(name: str, device: int, jobs: Sequence[Callable[[], object]]) -> None:
    """Run each job on a thread of its own, and tell a waiting user why."""
    if not jobs:
        return
    triton.runtime.driver.active  # noqa: B018  It is built on first use, and not under a lock.

    def on_device(job: Callable[[], object]) -> None:
        with torch.cuda.device(device):
            job()

    with ThreadPoolExecutor(compiling_threads(len(jobs))) as threads:
        futures = [threads.submit(on_device, job) for job in jobs]
        if wait(futures, _SECONDS_FROM_CACHE).not_done:
            logging.getLogger("ringlet").warning(
                f"Ringlet is compiling {len(jobs)} kernel(s) for {name}. That takes some seconds, "
                f"and later runs find them in {triton.knobs.cache.dir}."
            )
    for future in futures:
        future.result()
