"""What runs on every rank: setting the pipeline up, and drawing one prompt."""

import dataclasses
import functools
import operator
import time
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import ContextParallelConfig, ParallelConfig, compile, explain, set_attention_backend
from ...diffusers.components import denoisers
from ...diffusers.describe import describe
from ...diffusers.fp8_weights import quantize_weights
from ...launcher.devices import current_device
from ...launcher.loading import share
from .arguments import Task
from .job import Job
from .loading import add_cache, add_loras, load, quieten_libraries
from .saving import Sound
from .verify import Verification

_STEPS_THAT_REPAY = 200  # Compiling FLUX takes about as long as it saves in so many.
# Where LTX-2, Cosmos 3 and Kandinsky 6 have the rate of their sound
_SAMPLE_RATES = {
    "vocoder": "vocoder.config.output_sampling_rate",
    "sound_tokenizer": "sound_tokenizer.config.sampling_rate",
    "audio_sample_rate": "audio_sample_rate",
}


class Drawing(NamedTuple):
    pixels: Tensor  # uint8 [results, frames, height, width, 3]
    sounds: list[Sound | None]
    summary: str
    verdict: str | None


class _Setup(NamedTuple):
    job: Job
    summary: str


def set_up(job: Job, arguments: dict[str, Any], steps: int) -> Any:
    """`arguments` are the first prompt's, and `steps` those of all that are known."""
    quieten_libraries()
    on_cpu = current_device().type == "cpu"
    pipeline = load(job.model, getattr(torch, job.dtype or ("float32" if on_cpu else "bfloat16")))
    add_loras(pipeline, job.loras)
    if job.cache:
        add_cache(pipeline, *job.cache)
    config = _config_for(job, pipeline, arguments)
    share(pipeline, config, functools.partial(_quantize, job))
    set_attention_backend(pipeline, job.backend, quantize=job.quantize, **job.sparsity)
    repays = task_of(pipeline).is_video or steps >= _STEPS_THAT_REPAY or job.fp8_weights
    if compiled := (repays and not on_cpu) if job.compile is None else job.compile:
        compile(pipeline)
    pipeline._ringlet_setup = _Setup(job, _summary(job, pipeline, config, compiled))
    return pipeline


def task_of(pipeline: Any) -> Task:
    return Task.of(type(pipeline))


def _quantize(job: Job, pipeline: Any) -> None:
    if job.fp8_weights:
        quantize_weights(pipeline)


def _config_for(job: Job, pipeline: Any, arguments: dict[str, Any]) -> ParallelConfig:
    """What the flags leave open is chosen for this pipeline."""
    if job.ranks == 1:
        return ParallelConfig()
    if job.degrees:
        (cfg, ring, ulysses), found = job.degrees, describe(pipeline, arguments)
        config = ParallelConfig(
            ContextParallelConfig(ring, ulysses), cfg, found.has_vae, found.needs_sharded_weights
        )
    else:
        config = ParallelConfig.auto(pipeline, **arguments)
        if job.backend != "auto" or current_device().type == "cpu":
            # A named backend may have no LSE for a ring, and the projections are for GPUs.
            rest = ContextParallelConfig(ulysses_degree=job.ranks // config.cfg_degree)
            config = dataclasses.replace(config, context_parallel_config=rest)
    given: dict[str, Any] = {"parallel_vae": job.parallel_vae, "shard_weights": job.shard_weights}
    return dataclasses.replace(config, **{name: x for name, x in given.items() if x is not None})


def _summary(job: Job, pipeline: Any, config: ParallelConfig, compiled: bool) -> str:
    model, context = denoisers(pipeline)[0], config.context_parallel_config
    head_size = model.config.get("attention_head_dim")
    shape = 1, 1, 1, head_size if isinstance(head_size, int) else 128
    x = torch.empty(shape, dtype=model.dtype, device=current_device())
    ring, ulysses = (context.ring_degree, context.ulysses_degree) if context else (1, 1)
    parts = {
        f"backend {explain(x, x, x, backend=job.backend).backend}"
        + " with --quantize" * job.quantize: True,
        f"sparsity {job.sparsity.get('sparsity')}": job.sparsity,
        "FP8 weights": job.fp8_weights,
        "compiled": compiled,
        f"ring {ring} x Ulysses {ulysses}": True,
        f"{config.cfg_degree} guidance branches": config.cfg_degree > 1,
        "shared VAE": config.parallel_vae,
        "sharded weights": config.shard_weights,
    }
    return ", ".join(text for text, applies in parts.items() if applies)


def draw(pipeline: Any, arguments: dict[str, Any], seed: int, verifies: bool) -> Drawing:
    """Verifying takes the pipeline's parallelism off, so it must come last."""
    job, summary = pipeline._ringlet_setup
    _check(pipeline, arguments)
    verification = Verification(pipeline, job.quantize) if verifies else None

    def generate() -> tuple[Tensor, Any]:
        # The default generator, since many pipelines don't pass theirs to the scheduler.
        output = pipeline(**arguments, generator=torch.manual_seed(seed), output_type="np")
        return torch.as_tensor(output[0]).float(), output

    start = time.perf_counter()
    result, output = generate()
    summary += f", {time.perf_counter() - start:.2f} s on {current_device().type}"
    if not result.isfinite().all():
        raise RuntimeError("The result has NaN or infinite pixels, so it wasn't saved.")
    verdict = None
    if verification:
        pipeline.set_progress_bar_config(disable=True)
        verdict = verification.finish(result, lambda: generate()[0])
    frames = result.shape[-4] if task_of(pipeline).is_video else 1
    pixels = result.mul_(255).round_().byte().reshape(-1, frames, *result.shape[-3:])
    return Drawing(pixels, _sounds(pipeline, output, len(pixels)), summary, verdict)


def _check(pipeline: Any, arguments: dict[str, Any]) -> None:
    """What only the loaded pipeline can tell."""
    scale = getattr(pipeline, "vae_scale_factor_spatial", getattr(pipeline, "vae_scale_factor", 0))
    multiple = 2 * scale or 1
    for name in ("height", "width"):
        if (size := arguments.get(name)) and size % multiple:  # diffusers would round it down.
            raise ValueError(f"--{name} is {size}. This model needs a multiple of {multiple}.")
    is_deaf = denoisers(pipeline)[0].config.get("guidance_embeds") is False
    guidance = arguments.get("guidance_scale")
    if guidance and is_deaf and "true_cfg_scale" in task_of(pipeline).defaults:
        raise ValueError(
            f"--guidance is {guidance}, which this model has no input for. Leave it out, or use "
            "--negative-prompt with --set true_cfg_scale=4."
        )


def _sounds(pipeline: Any, output: Any, count: int) -> list[Sound | None]:
    waves = getattr(output, "audio", getattr(output, "sound", None))
    if waves is None:
        return [None] * count
    path = next(path for part, path in _SAMPLE_RATES.items() if hasattr(pipeline, part))
    waves = torch.as_tensor(waves).float().cpu()
    rate = operator.attrgetter(path)(pipeline)
    return [Sound(x, rate) for x in waves.reshape(count, -1, waves.shape[-1])]
