"""How soon a compiled FLUX is ready and how fast it is: at a new size, and with FP8 weights.

python -m benchmarks.compiling {sizes,fp8} [--ranks N] [--layers N] [--cache FOLDER]

The model has random weights, and is full size on a GPU. Inductor's and Triton's caches start empty.
Run it twice with one `--cache` to time a second process. With `--ranks`, it is one rank under
Ulysses on torch's fake process group, with no wire time.
"""

import argparse
import contextlib
import copy
import os
import tempfile
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._dynamo.utils import counters

import ringlet
from benchmarks.sharded_weights import build
from ringlet.cli.bench.fake_communication import one_rank_of
from ringlet.cli.bench.wall_time import race, seconds_for
from ringlet.diffusers.fp8_weights import check_fp8_weights, quantize_weights

_ROUNDS = 5


class Size(NamedTuple):
    """In tokens, each of which is 16 x 16 pixels."""

    rows: int
    columns: int
    text: int

    def __str__(self) -> str:
        return f"{16 * self.columns} x {16 * self.rows}, {self.text} tokens of text"


# The last has a new prompt length too, and lengths that nothing divides.
_SIZES = Size(64, 64, 512), Size(48, 48, 512), Size(56, 72, 512), Size(49, 85, 301)
_TINY_SIZES = Size(8, 8, 16), Size(6, 6, 16), Size(7, 10, 16), Size(7, 11, 19)


def twin_of(model: Any, config: ringlet.ContextParallelConfig) -> Any:
    """It shares the model's weights."""
    twin = copy.deepcopy(model, {id(x): x for x in model.parameters()})
    if config.ulysses_degree > 1:
        ringlet.enable_parallelism(twin, config)
    ringlet.set_attention_backend(twin, "auto")
    return twin


def step_of(model: Any, given: dict[str, Tensor], size: Size) -> Callable[[], Tensor]:
    generator = torch.Generator().manual_seed(0)
    ids = torch.cartesian_prod(*map(torch.arange, (1, size.rows, size.columns)))
    sized = {"img_ids": ids, "txt_ids": torch.zeros(size.text, 3)}
    for name, tokens in {"hidden_states": len(ids), "encoder_hidden_states": size.text}.items():
        sized[name] = torch.randn(1, tokens, given[name].shape[2], generator=generator)
    given = given | {name: x.to(given[name]) for name, x in sized.items()}
    return lambda: model(**given, return_dict=False)[0]


def get_ready(name: str, step: Callable[[], Tensor], device: torch.device) -> None:
    """The first call may compile, and the second is captured."""
    counters.clear()
    first, second = (seconds_for(step, 1, device) for _ in range(2))
    if not step().isfinite().all():
        raise SystemExit(f"{name} gave NaN, so its time would mislead.")
    print(
        f"{name}: ready in {first + second:.2f} s (first call {first:.2f} s), with "
        f"{counters['stats']['unique_graphs']} graphs traced, of which "
        f"{counters['inductor']['fxgraph_cache_hit']} were on disk",
        flush=True,
    )


def compare(steps: dict[str, Callable[[], Tensor]], device: torch.device, target: float) -> None:
    """The first step against the second."""
    (name, seconds), (baseline, its_seconds) = race(dict(steps), device, _ROUNDS).items()
    output, expected = (step().double() for step in steps.values())
    difference = f" They differ by {(output - expected).norm() / expected.norm():.1e}."
    print(
        f"    {name} {seconds * 1e3:.1f} ms, {baseline} {its_seconds * 1e3:.1f} ms: "
        f"{its_seconds / seconds:.3f} x (target {target})."
        + ("" if torch.distributed.is_initialized() else difference),  # A fake peer sends noise.
        flush=True,
    )


def measure_sizes(twin: Callable[[], Any], given: dict[str, Tensor], sizes: Any) -> None:
    model, fixed, device = twin(), twin(), given["hidden_states"].device
    ringlet.compile(model)
    ringlet.compile(fixed, dynamic=False)
    print("From the third size on, the target is to be ready in 2 s.")
    steps = {size: step_of(model, given, size) for size in sizes}
    for size, step in steps.items():
        get_ready(str(size), step, device)
    for size in sizes[2:]:
        get_ready(f"{size}, dynamic=False", baseline := step_of(fixed, given, size), device)
        compare({"any size": steps[size], "fixed size": baseline}, device, target=0.95)


def measure_fp8(twin: Callable[[], Any], given: dict[str, Tensor], sizes: Any) -> None:
    models, device = {"FP8": twin(), "bf16": twin()}, given["hidden_states"].device
    seconds = seconds_for(lambda: quantize_weights(models["FP8"]), 1, device)
    print(f"Quantizing took {seconds:.1f} s. The target for FP8's first call is 120 s.")
    for size in sizes[0], sizes[2]:  # The second is compiled for any size.
        steps = {name: step_of(model, given, size) for name, model in models.items()}
        for name, model in models.items():
            ringlet.compile(model)
            get_ready(f"{size}, {name}", steps[name], device)
        compare(steps, device, target=1.35)


@torch.no_grad()
def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("what", choices=["sizes", "fp8"])
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--layers", type=int, help="of each kind of block, in place of all")
    parser.add_argument("--cache", metavar="FOLDER", help="for Inductor and Triton, and kept")
    options = parser.parse_args(arguments)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    config = ringlet.ContextParallelConfig(ulysses_degree=options.ranks)
    with contextlib.ExitStack() as undo:
        folder = options.cache or undo.enter_context(tempfile.TemporaryDirectory())
        os.environ.update(TORCHINDUCTOR_CACHE_DIR=folder, TRITON_CACHE_DIR=f"{folder}/triton")
        if options.what == "fp8":
            try:
                check_fp8_weights(device)
            except ringlet.UnsupportedError as error:
                parser.error(str(error))
        name, sizes = ("flux-1024", _SIZES) if device.type == "cuda" else ("tiny", _TINY_SIZES)
        model, given = build(name, options.layers, device)
        if options.what == "fp8":
            model, given = model.bfloat16(), {name: x.bfloat16() for name, x in given.items()}
        if options.ranks > 1:
            undo.enter_context(one_rank_of(ringlet.ParallelConfig(config)))
        measure = measure_sizes if options.what == "sizes" else measure_fp8
        measure(lambda: twin_of(model, config), given, sizes)


if __name__ == "__main__":
    main()
