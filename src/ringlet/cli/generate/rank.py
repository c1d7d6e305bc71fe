"""One rank's part in generating an image."""

import time
import warnings
from typing import Any

import diffusers
import torch
import torch.distributed as dist
import transformers

from ... import ContextParallelConfig, enable_parallelism, explain, set_attention_backend
from ..devices import join_ranks, take_device
from .built_in import DEFAULTS, built_in_pipeline
from .job import Job
from .verify import Verification


def run(job: Job) -> None:
    device, parallel = take_device(), job.ring * job.ulysses > 1
    if parallel:
        join_ranks(device)
    leads = not parallel or dist.get_rank() == 0
    pipeline = _load(job, device)
    enable_parallelism(pipeline, ContextParallelConfig(job.ring, job.ulysses))
    set_attention_backend(pipeline, job.backend, quantize=job.quantize)
    pipeline.set_progress_bar_config(disable=not leads)
    verification = (
        Verification(pipeline.transformer, job.quantize) if job.verify and leads else None
    )

    start = time.perf_counter()
    image = _draw(pipeline, job)
    seconds = time.perf_counter() - start
    if parallel:
        dist.destroy_process_group()
    if not leads:
        return
    if not image.isfinite().all():
        raise RuntimeError("The image has NaN or infinite pixels, so it wasn't saved.")
    pipeline.image_processor.numpy_to_pil(image.numpy())[0].save(job.output)
    print(
        f"Saved {job.output}: backend {_backend_used(pipeline.transformer, job.backend)}"
        f"{' with --quantize' * job.quantize}, "
        f"ring {job.ring} x Ulysses {job.ulysses}, {seconds:.2f} s on {device.type}",
        flush=True,
    )
    if verification:
        pipeline.set_progress_bar_config(disable=True)
        verification.finish(image, lambda: _draw(pipeline, job))


def _load(job: Job, device: torch.device) -> Any:
    warnings.simplefilter("ignore", FutureWarning)  # They are for programmers, not for this user.
    for library in (diffusers, transformers):
        library.utils.logging.set_verbosity_error()
    dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
    if job.model is None:
        pipeline = built_in_pipeline().to(dtype=dtype)
    else:
        try:
            pipeline = diffusers.DiffusionPipeline.from_pretrained(job.model, torch_dtype=dtype)
        except (OSError, ValueError) as error:
            advice = "Name a diffusers pipeline's folder or Hub id."
            raise ValueError(f"MODEL {job.model!r} didn't load. {advice} {error}") from error
    multiple = 2 * getattr(pipeline, "vae_scale_factor", 1)
    for flag, size in (("--height", job.height), ("--width", job.width)):
        if size and size % multiple:  # diffusers would round it down.
            raise ValueError(f"{flag} is {size}. This model needs a multiple of {multiple}.")
    return pipeline.to(device)


def _draw(pipeline: Any, job: Job) -> torch.Tensor:
    given = {"num_inference_steps": job.steps, "height": job.height, "width": job.width}
    settings = ({} if job.model else DEFAULTS) | {name: n for name, n in given.items() if n}
    generator = torch.Generator().manual_seed(job.seed)
    images = pipeline(prompt=job.prompt, generator=generator, output_type="np", **settings).images
    return torch.from_numpy(images)


def _backend_used(model: Any, name: str) -> str | None:
    shape = (1, 1, model.config.num_attention_heads, model.config.attention_head_dim)
    x = torch.empty(shape, dtype=model.dtype, device=model.device)
    return explain(x, x, x, backend=name).backend
