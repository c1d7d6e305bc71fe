"""What `ringlet.launch` adds to a request: the caller's wall time, less the pipeline's on rank 0.

python -m benchmarks.launching [--ranks N] [--requests N]

On a GPU the pipeline is FLUX at full size with random weights, compiled, for 4 steps at 1024 px. On
a CPU it is a stand-in that only counts its 4 steps, and returns a picture of that size.
"""

import argparse
import statistics
import time
from typing import Any

import torch
from PIL import Image

import ringlet
from ringlet.cli.bench.pipelines import build_pipeline
from ringlet.shapes.model import ShapesPipeline

_PIXELS, _STEPS, _WARM_UP = 1024, 4, 3


class _StandIn(ShapesPipeline):
    picture = Image.new("RGB", (_PIXELS, _PIXELS))

    def __call__(self, prompt: str, num_inference_steps: int, **_: Any) -> Any:
        for _step in self.progress_bar(range(num_inference_steps)):
            pass
        return [self.picture]


def _flux() -> Any:
    return build_pipeline("flux-1024", torch.device("cuda"), torch.bfloat16, layers=None)


def _timed(pipeline: Any, **arguments: Any) -> tuple[Any, float]:
    """Without the time at the ends of steps, which is spent on progress and on cancelling."""
    bar, in_bar = pipeline.progress_bar, [0.0]

    def timed_bar(*args: Any, **kwargs: Any) -> Any:
        own = bar(*args, **kwargs)
        update = own.update

        def timed_update(n: int = 1) -> None:
            start = time.perf_counter()
            update(n)
            in_bar[0] += time.perf_counter() - start

        own.update = timed_update
        return own

    pipeline.progress_bar = timed_bar
    start = time.perf_counter()
    output = pipeline(**arguments)
    seconds = time.perf_counter() - start - in_bar[0]
    del pipeline.progress_bar
    return output, seconds


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--requests", type=int, default=30)
    options, has_gpu = parser.parse_args(arguments), torch.cuda.is_available()
    model = _flux if has_gpu else _StandIn.trained
    given = {"height": _PIXELS, "width": _PIXELS, "num_inference_steps": _STEPS}
    with ringlet.launch(model, ringlet.ContextParallelConfig(1, options.ranks)) as pipe:
        pipe.set_progress_bar_config(disable=True)
        if has_gpu:
            ringlet.compile(pipe)
        wholes, added = [], []
        for _ in range(_WARM_UP + options.requests):
            start = time.perf_counter()
            _, own = pipe.run(_timed, prompt="a cat", generator=torch.Generator(), **given)
            wholes.append(time.perf_counter() - start)
            added.append(wholes[-1] - own)
    whole, median = (1e3 * statistics.median(x[_WARM_UP:]) for x in (wholes, added))
    print(
        f"A request takes {whole:.1f} ms, of which launch adds {median:.1f} ms, and at most "
        f"{1e3 * max(added[_WARM_UP:]):.1f} (target 20)."
    )


if __name__ == "__main__":
    main()
