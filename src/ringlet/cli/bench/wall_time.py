"""Wall time, as a user's loop takes it: the host's time and the device's, whichever is longer."""

import math
import random
import statistics
import time
from collections.abc import Callable

import torch

OURS, ALONE = "Ringlet", "Ringlet on one device"  # entrants
_SECONDS_IN_A_ROUND = 0.25


def seconds_for(step: Callable[[], object], calls: int, device: torch.device) -> float:
    """The mean of so many calls, one after the other."""
    wait = torch.get_device_module(device).synchronize
    wait()
    start = time.perf_counter()
    for _ in range(calls):
        step()
    wait()
    return (time.perf_counter() - start) / calls


def race(
    steps: dict[str, Callable[[], object]],
    device: torch.device,
    rounds: int,
    agree: Callable[[float], float] = float,
) -> dict[str, float]:
    """Each step's median seconds, over shuffled rounds. `agree` gives all ranks one figure."""
    first = {name: agree(seconds_for(step, 1, device)) for name, step in steps.items()}
    times: dict[str, list[float]] = {name: [] for name in steps}
    order = random.Random(0)
    for _ in range(rounds):
        for name in order.sample(list(steps), len(steps)):
            calls = math.ceil(_SECONDS_IN_A_ROUND / first[name])
            times[name].append(agree(seconds_for(steps[name], calls, device)))
    return {name: statistics.median(seconds) for name, seconds in times.items()}
