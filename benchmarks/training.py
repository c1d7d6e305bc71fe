"""A Llama's training step with checkpointing, on one GPU and on one rank of several.

python -m benchmarks.training [--tokens N] [--ranks N] [--layers N]

A step is the forward, the backward and AdamW. The weights are random, and the rank runs on torch's
fake process group, so its time has all of its own work and no wire time.
"""

import argparse
import contextlib
import functools
import gc
import statistics
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

import ringlet
from benchmarks.peak_memory import peak_mib
from ringlet.cli.bench.fake_communication import one_rank_of
from ringlet.cli.bench.models import building_on
from ringlet.cli.bench.wall_time import seconds_for

# TinyLlama's shape, with 1.1B parameters
LLAMA = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 22}
LLAMA |= {"num_attention_heads": 32, "num_key_value_heads": 4, "vocab_size": 32000}
Config = ringlet.ContextParallelConfig


class Cost(NamedTuple):
    seconds: float
    mib: float  # of activations: the peak beyond weights, gradients and the optimizer's state


def with_sdpa(model: Any, ids: Tensor, config: Config) -> Callable[[], None]:
    model.gradient_checkpointing_enable({"use_reentrant": False})
    return lambda: model(ids, labels=ids, use_cache=False).loss.backward()


def with_ringlet(model: Any, ids: Tensor, config: Config) -> Callable[[], None]:
    """It keeps attention's results, as a parallel trainer does."""
    ringlet.enable_parallelism(model, config)
    keeping = {"use_reentrant": False, "context_fn": ringlet.keep_attention}
    model.gradient_checkpointing_enable(keeping)
    return lambda: model(ids, labels=ids, use_cache=False).loss.backward()


def with_torchs_own(model: Any, ids: Tensor, config: Config) -> Callable[[], None]:
    """What `Trainer` and accelerate do for `cp_size`, with their default of all-gathering K/V."""
    from accelerate.big_modeling import _attach_context_parallel_hooks
    from torch.distributed.tensor.experimental import context_parallel

    model.gradient_checkpointing_enable({"use_reentrant": False})
    _attach_context_parallel_hooks(model)
    mesh = torch.distributed.init_device_mesh(ids.device.type, (config.ring_degree,))

    def step() -> None:
        given = {"input_ids": ids.clone(), "labels": ids.clone()}
        given["shift_labels"] = F.pad(ids[:, 1:], (0, 1), value=-100)
        given["position_ids"] = torch.arange(ids.shape[1], device=ids.device)[None]
        buffers = list(given.values())
        with context_parallel(
            mesh, buffers=buffers, buffer_seq_dims=[1] * 4, no_restore_buffers=set(buffers)
        ):
            model(**given, use_cache=False).loss.backward()

    return step


def measure(prepare: Any, config: Config, options: Any, device: torch.device) -> Cost:
    shape = LLAMA | {"max_position_embeddings": options.tokens}
    shape["num_hidden_layers"] = options.layers
    torch.manual_seed(0)
    with building_on(device, torch.bfloat16 if device.type == "cuda" else torch.float32):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**shape)).train()
    ids = torch.randint(shape["vocab_size"], (1, options.tokens), device=device)
    # A rank's gradients come from noise, so they mustn't move the weights.
    optimizer = torch.optim.AdamW(model.parameters(), lr=0, fused=True)
    is_alone = config.ring_degree * config.ulysses_degree == 1
    with contextlib.nullcontext() if is_alone else one_rank_of(config):
        backward = prepare(model, ids, config)

        def step() -> None:
            optimizer.zero_grad(set_to_none=False)
            backward()
            optimizer.step()

        step()
        mib = peak_mib(step, device.type)
        seconds = statistics.median(seconds_for(step, 1, device) for _ in range(options.rounds))
    if not all(x.grad.isfinite().all() for x in model.parameters()):
        raise SystemExit(f"{prepare.__name__} gave NaN, so its time would mislead.")
    return Cost(seconds, mib)


def entrants(ranks: int, device: torch.device) -> dict[str, tuple[Any, Config]]:
    found = {"Ringlet, one device": (with_ringlet, Config()), "sdpa": (with_sdpa, Config())}
    for ring in sorted({1, 2, ranks}):
        found[f"Ringlet, ring {ring} x Ulysses {ranks // ring}"] = (
            with_ringlet,
            Config(ring, ranks // ring),
        )
    if device.type == "cuda":  # It has no kernel for CPUs.
        found[f"torch's context parallelism, {ranks}"] = with_torchs_own, Config(ranks)
    return found


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tokens", type=int, default=65536)
    parser.add_argument("--ranks", type=int, default=8, choices=[2, 4, 8, 16, 32])
    parser.add_argument("--layers", type=int, default=LLAMA["num_hidden_layers"])
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args(arguments)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    show, alone = functools.partial(print, flush=True), None
    show(f"{'':34}{'step ms':>10}{'speed':>8}{'activations MiB':>17}{'share':>8}")
    for name, (prepare, config) in entrants(options.ranks, device).items():
        cost = measure(prepare, config, options, device)
        alone = alone or cost
        show(
            f"{name:34}{cost.seconds * 1e3:>10.1f}{alone.seconds / cost.seconds:>8.3f}"
            f"{cost.mib:>17.1f}{cost.mib / alone.mib:>8.3f}"
        )
        gc.collect()


if __name__ == "__main__":
    main()
