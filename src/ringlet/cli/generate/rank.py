"""One rank's part in generating an image or a video."""

import inspect
import time
import warnings
from typing import Any

import diffusers
import torch
import torch.distributed as dist
import transformers

from ... import ContextParallelConfig, compile, enable_parallelism, explain, set_attention_backend
from ...diffusers.models import denoisers
from ...shapes.model import ShapesPipeline
from ..devices import join_ranks, take_device
from .job import Job
from .saving import output_for, save
from .verify import Verification

_STEPS_THAT_REPAY = 200  # Compiling FLUX takes about as long as it saves in so many.


def run(job: Job) -> None:
    device, parallel = take_device(), job.ring * job.ulysses > 1
    if parallel:
        join_ranks(device)
    leads = not parallel or dist.get_rank() == 0
    pipeline = _load(job, device)
    is_video = "num_frames" in inspect.signature(pipeline.__call__).parameters
    if job.frames and not is_video:
        raise ValueError(f"--frames is {job.frames}, but this model makes images. Leave it out.")
    output, models = output_for(job.output, is_video), denoisers(pipeline)
    if parallel:
        enable_parallelism(pipeline, ContextParallelConfig(job.ring, job.ulysses))
    set_attention_backend(pipeline, job.backend, quantize=job.quantize)
    is_long = device.type == "cuda" and (is_video or (job.steps or 0) >= _STEPS_THAT_REPAY)
    if compiled := is_long if job.compile is None else job.compile:
        compile(pipeline)
    pipeline.set_progress_bar_config(disable=not leads)
    verification = Verification(models, job.quantize) if job.verify and leads else None

    start = time.perf_counter()
    result = _draw(pipeline, job)
    seconds = time.perf_counter() - start
    if parallel:
        dist.destroy_process_group()
    if not leads:
        return
    if not result.isfinite().all():
        raise RuntimeError("The result has NaN or infinite pixels, so it wasn't saved.")
    save(result, output, job.fps)
    print(
        f"Saved {output}: backend {_backend_used(models[0], job.backend)}"
        f"{' with --quantize' * job.quantize}{', compiled' * compiled}, "
        f"ring {job.ring} x Ulysses {job.ulysses}, {seconds:.2f} s on {device.type}",
        flush=True,
    )
    if verification:
        pipeline.set_progress_bar_config(disable=True)
        verification.finish(result, lambda: _draw(pipeline, job))


def _load(job: Job, device: torch.device) -> Any:
    warnings.simplefilter("ignore", FutureWarning)  # They are for programmers, not for this user.
    for library in (diffusers, transformers):
        library.utils.logging.set_verbosity_error()
    dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
    if job.model is None:
        pipeline = ShapesPipeline.trained(dtype)
    else:
        try:
            pipeline = diffusers.DiffusionPipeline.from_pretrained(job.model, torch_dtype=dtype)
        except (OSError, ValueError) as error:
            advice = "Name a diffusers pipeline's folder or Hub id."
            raise ValueError(f"MODEL {job.model!r} didn't load. {advice} {error}") from error
    scale = getattr(pipeline, "vae_scale_factor_spatial", getattr(pipeline, "vae_scale_factor", 0))
    multiple = 2 * scale or 1
    for flag, size in (("--height", job.height), ("--width", job.width)):
        if size and size % multiple:  # diffusers would round it down.
            raise ValueError(f"{flag} is {size}. This model needs a multiple of {multiple}.")
    return pipeline.to(device)


def _draw(pipeline: Any, job: Job) -> torch.Tensor:
    given = {"num_inference_steps": job.steps, "height": job.height, "width": job.width}
    settings = {name: n for name, n in (given | {"num_frames": job.frames}).items() if n}
    generator = torch.Generator().manual_seed(job.seed)
    batch = pipeline(prompt=job.prompt, generator=generator, output_type="np", **settings)[0]
    return torch.from_numpy(batch).float().flatten(0, -4)


def _backend_used(model: Any, name: str) -> str | None:
    head_size = model.config.get("attention_head_dim") or 128
    x = torch.empty(1, 1, 1, head_size, dtype=model.dtype, device=model.device)
    return explain(x, x, x, backend=name).backend
