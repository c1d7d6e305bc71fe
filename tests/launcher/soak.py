"""Serve a mix of good, bad and cancelled requests, and check each result and the memory.

It imports nothing from the tests, so that it can be run on an installed wheel:

python soak.py [REQUESTS]
"""

import concurrent.futures
import contextlib
import gc
import random
import sys

import psutil
import torch
import torch.distributed as dist

import ringlet
from ringlet.shapes.model import ShapesPipeline

_PROMPTS = "a red circle", "a blue square", "a green ring", "a yellow cross"
_SIZES = [(height, width) for height in (16, 24, 40, 72) for width in (16, 40, 56)]
_MOST_GROWTH = 8 * 2**20  # bytes, in any one process, over the second half of the requests


def memory():
    gc.collect()
    on_gpu = torch.cuda.memory_allocated() if torch.cuda.is_available() else 0
    return psutil.Process().memory_info().rss, on_gpu


def memory_of_ranks(pipeline):
    found = [None] * dist.get_world_size()
    dist.all_gather_object(found, memory())
    return found


@contextlib.contextmanager
def raising(kind):
    try:
        yield
    except kind:
        return
    raise AssertionError(f"No {kind.__name__} was raised.")


def interrupt(*_):
    raise KeyboardInterrupt


def serve_one(pipe, alone, rng):
    (height, width), seed, fate = rng.choice(_SIZES), rng.randrange(1000), rng.random()
    given = {"prompt": rng.choice(_PROMPTS), "height": height, "width": width}
    given["num_inference_steps"] = 2
    if fate < 0.1:
        with raising(ValueError):
            pipe(**given | rng.choice([{"prompt": "a cat"}, {"width": 30}]))
    elif fate < 0.15:
        with raising(concurrent.futures.CancelledError):
            pipe(**given, callback_on_step_end=lambda *_: pipe.cancel())
    elif fate < 0.2:
        with raising(KeyboardInterrupt):
            pipe(**given, callback_on_step_end=interrupt)
    else:
        found, expected = (
            each(**given, generator=torch.Generator().manual_seed(seed)).images
            for each in (pipe, alone)
        )
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-4)


def soak(requests=200):
    """On a GPU, the ranks are compiled."""
    rng, alone = random.Random(0), ShapesPipeline.trained()
    with ringlet.launch("ringlet:shapes", ringlet.ContextParallelConfig(ulysses_degree=2)) as pipe:
        if torch.cuda.is_available():
            ringlet.compile(pipe)
        for each in (pipe, alone):
            each.set_progress_bar_config(disable=True)
        used = []
        for _ in range(2):
            for _ in range(requests // 2):
                serve_one(pipe, alone, rng)
            used.append(torch.tensor([memory(), *pipe.run(memory_of_ranks)]))
    growth = (used[1] - used[0]).max().item()
    print(f"{requests} requests were served. Memory grew by at most {growth / 2**20:.1f} MiB.")
    assert growth < _MOST_GROWTH


if __name__ == "__main__":
    soak(*map(int, sys.argv[1:]))
