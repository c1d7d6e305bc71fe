"""What `shard_weights` saves in memory and costs in time, on one rank under Ulysses.

python -m benchmarks.sharded_weights [MODEL ...] [--ranks N] [--layers N] [--compile]

The models have random weights, and the rank runs on torch's fake process group. So a step's time
has all of the rank's own work, FSDP's copies included, and no wire time.
"""

import argparse
import dataclasses
import gc
import statistics
from typing import Any

import torch
from torch import Tensor

import ringlet
from benchmarks.peak_memory import peak_mib
from ringlet.cli.bench import models
from ringlet.cli.bench.fake_communication import one_rank_of
from ringlet.cli.bench.wall_time import seconds_for

_WAN_14B = {"num_attention_heads": 40, "ffn_dim": 13824, "num_layers": 40}
MODELS = {
    "wan-14b-480p": models.MODELS["wan-480p"]._replace(config=_WAN_14B),
    "flux-1024": models.MODELS["flux-1024"],
    "tiny": models.MODELS["tiny"],
}
_SECONDS = 1.5  # of timed steps, but at least two


class NoWire:
    """FSDP's all-gather. What arrives is in the buffer already: random weights of the right size.

    On zeros or NaN the GPU would draw less power, and so run faster.
    """

    def __init__(self) -> None:
        self.bytes = 0
        self._buffers: dict[Any, Tensor] = {}
        self._filled: set[Tensor] = set()

    def allocate(self, size: tuple[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        if (size, dtype) not in self._buffers:
            self._buffers[size, dtype] = torch.empty(size, dtype=dtype, device=device)
        return self._buffers[size, dtype]

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, **_: Any) -> None:
        self.bytes += output_tensor.nbytes
        if output_tensor not in self._filled:
            self._filled.add(output_tensor)
            output_tensor.view(-1, len(input_tensor)).copy_(input_tensor.clone())


def build(name: str, layers: int | None, device: torch.device) -> tuple[Any, dict[str, Tensor]]:
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    with models.building_on(device, dtype):
        model = MODELS[name].builder(layers)().eval()
    given = MODELS[name].input_for(model.config)
    return model, {key: x.to(device, dtype) for key, x in given.items()}


def bytes_held(model: Any) -> int:
    held = [getattr(x, "_local_tensor", x) for x in model.parameters()]
    return sum(x.untyped_storage().nbytes() for x in held)


@torch.no_grad()
def measure(name: str, options: argparse.Namespace, device: torch.device) -> None:
    model, given = build(name, options.layers, device)
    total, wire = bytes_held(model), NoWire()
    whole = ringlet.ParallelConfig(ringlet.ContextParallelConfig(ulysses_degree=options.ranks))

    outputs: list[Tensor] = []

    def step() -> None:
        outputs[:] = model(**given, return_dict=False)

    with one_rank_of(whole):
        for config in (whole, dataclasses.replace(whole, shard_weights=True)):
            ringlet.enable_parallelism(model, config)
            if options.compile:
                ringlet.compile(model)
            step()
            # Before `NoWire`, whose buffers stay allocated. The fake group fills FSDP's own.
            held = bytes_held(model)
            peak = held + peak_mib(step, device.type) * 2**20
            if config.shard_weights:
                for unit in model._ringlet_gathering.units.values():
                    for holder in unit.holders:
                        holder.set_custom_all_gather(wire)
            times = [seconds_for(step, 1, device)]
            gathered = wire.bytes
            while len(times) < 2 or (device.type == "cuda" and sum(times) < _SECONDS):
                times.append(seconds_for(step, 1, device))
            if not (outputs[0].isfinite().all() and outputs[0].any()):
                raise SystemExit(f"{name} gave zeros or NaN, so its time would mislead.")
            print(
                f"{name:14}{config.shard_weights!s:>14}{held / 1e9:>12.2f}{held / total:>8.3f}"
                f"{peak / 1e9:>10.2f}{statistics.median_low(times) * 1e3:>10.1f}"
                f"{gathered / 1e9:>13.2f}{gathered * (1 - 1 / options.ranks) / 1e9:>13.2f}",
                flush=True,
            )


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", metavar="MODEL", help=", ".join(MODELS))
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--layers", type=int, help="of each kind of block, in place of all")
    parser.add_argument("--compile", action="store_true", help="with ringlet.compile")
    options = parser.parse_args(arguments)
    if unknown := [name for name in options.models if name not in MODELS]:
        parser.error(f"MODEL is {unknown[0]}. Choose from {', '.join(MODELS)}.")
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    print(
        f"{'model':14}{'shard_weights':>14}{'weights GB':>12}{'share':>8}{'peak GB':>10}"
        f"{'step ms':>10}{'gathered GB':>13}{'received GB':>13}"
    )
    for name in options.models or (list(MODELS)[:2] if device.type == "cuda" else ["tiny"]):
        measure(name, options, device)
        gc.collect()


if __name__ == "__main__":
    main()
