"""One rank's part in generating an image or a video."""

import inspect
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from ... import ContextParallelConfig, compile, enable_parallelism, explain, set_attention_backend
from ...diffusers.components import FRAME_ARGUMENTS, denoisers
from ..devices import join_ranks, take_device
from .job import Job
from .loading import load, pipeline_class, quieten_libraries
from .saving import output_for, save
from .verify import Verification

_STEPS_THAT_REPAY = 200  # Compiling FLUX takes about as long as it saves in so many.


def run(job: Job) -> None:
    device, parallel = take_device(), job.ring * job.ulysses > 1
    if parallel:
        join_ranks(device)
    leads = not parallel or dist.get_rank() == 0
    quieten_libraries()
    if announced := pipeline_class(job.model):  # Loading the weights may take minutes.
        output = _check_job(job, announced, leads)
    pipeline = load(job.model, device)
    if type(pipeline) is not announced:
        output = _check_job(job, type(pipeline), leads)
    _check_size(job, pipeline)
    is_video, models = bool(_frames_argument(type(pipeline))), denoisers(pipeline)
    if parallel:
        enable_parallelism(pipeline, ContextParallelConfig(job.ring, job.ulysses))
    set_attention_backend(pipeline, job.backend, quantize=job.quantize, **job.sparsity)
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
    if output is None:
        return
    if not result.isfinite().all():
        raise RuntimeError("The result has NaN or infinite pixels, so it wasn't saved.")
    save(result, output, job.fps)
    sparse = f", sparsity {job.sparsity['sparsity']}" if job.sparsity else ""
    print(
        f"Saved {output}: backend {_backend_used(models[0], job.backend)}"
        f"{' with --quantize' * job.quantize}{sparse}{', compiled' * compiled}, "
        f"ring {job.ring} x Ulysses {job.ulysses}, {seconds:.2f} s on {device.type}",
        flush=True,
    )
    if verification:
        pipeline.set_progress_bar_config(disable=True)
        verification.finish(result, lambda: _draw(pipeline, job))


def _check_job(job: Job, kind: type, leads: bool) -> Path | None:
    """The file to save, if this rank is the one to save it."""
    is_video = bool(_frames_argument(kind))
    if job.frames and not is_video:
        raise ValueError(f"--frames is {job.frames}, but this model makes images. Leave it out.")
    try:
        inspect.signature(kind.__call__).bind(None, **_arguments(job, kind))
    except TypeError as error:
        raise ValueError(
            f"MODEL {job.model!r} is a {kind.__name__}, which can't take this job: {error}. Name a "
            "model that draws from a prompt alone, and leave out the sizes that it has no use for."
        ) from error
    return output_for(job.output, is_video) if leads else None


def _check_size(job: Job, pipeline: Any) -> None:
    scale = getattr(pipeline, "vae_scale_factor_spatial", getattr(pipeline, "vae_scale_factor", 0))
    multiple = 2 * scale or 1
    for flag, size in (("--height", job.height), ("--width", job.width)):
        if size and size % multiple:  # diffusers would round it down.
            raise ValueError(f"{flag} is {size}. This model needs a multiple of {multiple}.")


def _frames_argument(kind: type) -> str:
    """Empty for a pipeline that makes images."""
    return next(
        (name for name in FRAME_ARGUMENTS if name in inspect.signature(kind.__call__).parameters),
        "",
    )


def _arguments(job: Job, kind: type) -> dict[str, Any]:
    sizes = {"num_inference_steps": job.steps, "height": job.height, "width": job.width}
    given = {name: n for name, n in (sizes | {_frames_argument(kind): job.frames}).items() if n}
    generator = torch.Generator().manual_seed(job.seed)
    return {"prompt": job.prompt, "generator": generator, "output_type": "np", **given}


def _draw(pipeline: Any, job: Job) -> torch.Tensor:
    batch = pipeline(**_arguments(job, type(pipeline)))[0]
    return torch.from_numpy(batch).float().flatten(0, -4)


def _backend_used(model: Any, name: str) -> str | None:
    head_size = model.config.get("attention_head_dim") or 128
    x = torch.empty(1, 1, 1, head_size, dtype=model.dtype, device=model.device)
    return explain(x, x, x, backend=name).backend
