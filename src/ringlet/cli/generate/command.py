"""The command's arguments, and the checks that need no model."""

import contextlib
import enum
import importlib
import math
import os
import sys
from pathlib import Path
from typing import Annotated, Any

import torch
from typer import Argument, Context, Option

from ...backends import registry
from ...common.sparsity import Sparsity
from ...dispatch.arguments import sparsity_share
from ...launcher.calls import require_libraries, start_ranks, torchrun_ranks
from ...launcher.devices import accelerators, device_type
from ...models.calls import check_sparsity
from .job import FPS, Job
from .prompts import prompts_in, read_pairs

_CACHES = {"first-block": "FirstBlockCacheConfig"}
_PICTURE, _MODEL, _RANKS, _SPEED = "What to draw", "The model", "Ranks", "Speed"


class Dtype(str, enum.Enum):
    bfloat16 = "bfloat16"
    float16 = "float16"
    float32 = "float32"


def _in(panel: str, help: str, *names: str, **options: Any) -> Any:
    return Option(*names, help=help, rich_help_panel=panel, **options)


def generate(
    context: Context,
    model: Annotated[
        str | None, Argument(help="A Hub id or a folder. Default: a small FLUX that draws shapes.")
    ] = None,
    prompt: Annotated[
        list[str] | None,
        _in(_PICTURE, "May be repeated. Default: a red circle, or with a MODEL, a cat."),
    ] = None,
    prompts: Annotated[
        str | None, _in(_PICTURE, "Plain lines or JSON lines, or - for stdin.", metavar="FILE")
    ] = None,
    negative_prompt: Annotated[str | None, _in(_PICTURE, "What to steer away from.")] = None,
    image: Annotated[
        list[str] | None, _in(_PICTURE, "A picture to start from. May be repeated.", metavar="FILE")
    ] = None,
    mask: Annotated[str | None, _in(_PICTURE, "White is painted anew.", metavar="FILE")] = None,
    guidance: Annotated[float | None, _in(_PICTURE, "Its scale.", min=0)] = None,
    steps: Annotated[int | None, _in(_PICTURE, "Default: the model's own.", min=1)] = None,
    height: Annotated[int | None, _in(_PICTURE, "In pixels.", min=1)] = None,
    width: Annotated[int | None, _in(_PICTURE, "In pixels.", min=1)] = None,
    frames: Annotated[int | None, _in(_PICTURE, "Of a video.", min=1)] = None,
    fps: Annotated[int, _in(_PICTURE, "With sound, the default is the model's own.", min=1)] = FPS,
    seed: Annotated[int, _in(_PICTURE, "Of the starting noise.", min=0, max=2**63 - 1)] = 0,
    pairs: Annotated[
        list[str] | None,
        _in(_PICTURE, "Any other argument of the pipeline.", "--set", metavar="KEY=VALUE"),
    ] = None,
    output: Annotated[
        Path | None,
        _in(_PICTURE, "Default: ringlet.png, or ringlet.mp4.", "--output", "-o", readable=False),
    ] = None,
    lora: Annotated[
        list[str] | None,
        _in(_MODEL, "A file or a Hub id. May be repeated.", metavar="NAME[:SCALE]"),
    ] = None,
    dtype: Annotated[Dtype | None, _in(_MODEL, "Default: bfloat16, or float32 on a CPU.")] = None,
    ring: Annotated[int | None, _in(_RANKS, "The ring degree.", min=1)] = None,
    ulysses: Annotated[int | None, _in(_RANKS, "The Ulysses degree.", min=1)] = None,
    cfg: Annotated[int | None, _in(_RANKS, "Guidance branches side by side.", min=1)] = None,
    parallel_vae: Annotated[bool | None, _in(_RANKS, "Share the VAE. Default: yes.")] = None,
    shard_weights: Annotated[
        bool | None, _in(_RANKS, "Store a share of the weights. Default: if they don't fit.")
    ] = None,
    verify: Annotated[
        bool, _in(_RANKS, "Also run on one device, and fail if the results differ.", "--verify")
    ] = False,
    backend: Annotated[str, _in(_SPEED, "A name from `ringlet info`.")] = "auto",
    compile: Annotated[
        bool | None,
        _in(_SPEED, "Compile, and replay steps. Default: on a GPU, for video or from 200 steps."),
    ] = None,
    quantize: Annotated[
        bool, _in(_SPEED, "Approximate 8-bit attention and transfer, where faster.", "--quantize")
    ] = False,
    fp8_weights: Annotated[
        bool, _in(_SPEED, "Approximate the blocks' linear layers in 8 bits.", "--fp8-weights")
    ] = False,
    cache: Annotated[
        str | None,
        _in(_SPEED, "Skip steps that change little. Try first-block.", metavar="NAME[:THRESHOLD]"),
    ] = None,
    sparsity: Annotated[
        float, _in(_SPEED, "Approximate this share of attention's blocks, where faster. Try 0.8.")
    ] = 0.0,
    exact_steps: Annotated[
        int | None,
        _in(_SPEED, "The first steps, without sparsity. Default: until noise falls by 5%.", min=0),
    ] = None,
    exact_layers: Annotated[
        int | None, _in(_SPEED, "The first blocks, without sparsity. Default: 1.", min=0)
    ] = None,
    exact_text: Annotated[
        bool | None, _in(_SPEED, "Keep the text's attention out of sparsity. Default: yes.")
    ] = None,
) -> None:
    """Generate images or videos on all GPUs, or on two ranks of a CPU."""
    require_libraries()
    registry.require(backend, "--backend")
    exact = {"exact_text": exact_text, "exact_steps": exact_steps, "exact_layers": exact_layers}
    ranks, degrees = _ranks(cfg, ring, ulysses)
    job = Job(
        model=model,
        dtype=dtype and dtype.value,
        loras=[_with_number("--lora", x, 1.0) for x in lora or ()],
        cache=_cache(cache),
        fp8_weights=fp8_weights,
        ranks=ranks,
        degrees=degrees,
        parallel_vae=parallel_vae,
        shard_weights=shard_weights,
        backend=backend,
        quantize=quantize,
        sparsity=_sparsity(sparsity, exact, backend),
        compile=compile,
        verify=verify,
    )
    if torchrun_ranks() and os.environ["RANK"] != "0":  # Other nodes needn't have the files.
        start_ranks(job.ranks)
    if not prompt and prompts is None:
        prompt = ["A cat holding a sign that says hello" if model else "a red circle"]
    is_single = prompts is None and len(prompt or ()) == 1
    _check_verify(job, is_single)
    settings = {"negative_prompt": negative_prompt, "image": image or None, "mask": mask}
    sizes = {"steps": steps, "height": height, "width": width, "frames": frames}
    if getattr(context.get_parameter_source("fps"), "name", None) != "DEFAULT":
        sizes["fps"] = fps
    given = settings | sizes | {"guidance": guidance, "seed": seed} | read_pairs(pairs or [])
    if output:
        importlib.import_module(".saving", __package__).check_output(output)
    if fp8_weights:
        check = importlib.import_module("...diffusers.fp8_weights", __package__).check_fp8_weights
        check(torch.device(device_type()))
    try:
        with contextlib.closing(start_ranks(job.ranks)) as driver:
            from .batch import Batch  # It takes seconds, in which the ranks import the same.

            batch = Batch(driver, job, given, output, is_single)
            batch.run(prompts_in(prompt or [], prompts), is_stream=prompts == "-")
    except KeyboardInterrupt:
        print("Interrupted. All ranks have ended.", file=sys.stderr)
        raise SystemExit(130) from None


def _with_number(flag: str, text: str, default: Any) -> tuple[str, Any]:
    """Of NAME[:NUMBER]. A file's own name may have a colon."""
    name, colon, number = text.rpartition(":")
    if not colon or os.path.exists(text):
        name, number = text, default
    elif not (number.lstrip("+-").replace(".", "", 1).isdecimal() and math.isfinite(float(number))):
        raise ValueError(f"{flag} is {text!r}. After the colon, write a number, such as 0.5.")
    is_file = name.endswith((".safetensors", ".bin", ".pt")) or name.startswith((".", "/"))
    if is_file and not os.path.exists(name):
        raise ValueError(f"{flag} is {text!r}, but there is no {name}. Name a file or a Hub id.")
    return name, number and float(number)


def _cache(text: str | None) -> tuple[str, dict[str, float]] | None:
    if text is None:
        return None
    name, threshold = _with_number("--cache", text, None)
    if name not in _CACHES or (threshold or 0) < 0:
        raise ValueError(
            f"--cache is {text!r}. Use first-block, or with a threshold, first-block:0.1."
        )
    return _CACHES[name], {} if threshold is None else {"threshold": threshold}


def _sparsity(share: float, exact: dict[str, Any], backend: str) -> dict[str, Any]:
    given = {name: value for name, value in exact.items() if value is not None}
    check_sparsity(Sparsity(sparsity_share(share), **given), backend)
    for name, value in () if share else given.items():
        flag = f"--{name.replace('_', '-')}"
        raise ValueError(f"{flag} is {value}, which is for sparse attention. Add --sparsity 0.8.")
    return {"sparsity": share, **given} if share else {}


def _check_verify(job: Job, is_single: bool) -> None:
    if job.verify and not is_single:
        raise ValueError("--verify ends the parallelism, so it serves one prompt. Give only one.")
    if job.verify and job.cache:
        raise ValueError("--verify repeats single steps, which --cache may skip. Leave one out.")


def _ranks(
    cfg: int | None, ring: int | None, ulysses: int | None
) -> tuple[int, tuple[int, int, int] | None]:
    """How many, and their degrees, unless those are left to be chosen."""
    world = torchrun_ranks()
    everyone = world or accelerators() or 2
    if not (cfg or ring or ulysses):
        return everyone, None
    cfg = cfg or 1
    if world and ulysses and not ring:
        ring = max(world // cfg // ulysses, 1)
    if not ulysses and (world or not ring):
        ulysses = max(everyone // cfg // (ring or 1), 1)
    degrees = cfg, ring or 1, ulysses or 1
    if world not in (None, ranks := math.prod(degrees)):
        raise ValueError(
            f"--cfg {cfg} x --ring {degrees[1]} x --ulysses {degrees[2]} is {ranks} ranks, but "
            f"torchrun started {world}. Choose degrees whose product is {world}."
        )
    return ranks, degrees
