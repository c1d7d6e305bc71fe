"""The command's arguments, and the checks that need no model."""

import importlib.util
import os
from pathlib import Path
from typing import Annotated, Any

import torch.distributed as dist
from typer import Argument, Option

from ...backends import registry
from ...common.sparsity import Sparsity
from ...dispatch.arguments import sparsity_share
from ...models.calls import check_sparsity
from ...shapes.pictures import read_prompt
from ..devices import accelerators
from ..failure import one_line
from .job import Job
from .launch import launch


def generate(
    model: Annotated[
        str | None, Argument(help="A Hub id or a folder. Default: a small FLUX that draws shapes.")
    ] = None,
    prompt: Annotated[
        str | None, Option(help="What to draw. Default: a red circle, or with a MODEL, a cat.")
    ] = None,
    ring: Annotated[int | None, Option(min=1, help="The ring degree.")] = None,
    ulysses: Annotated[
        int | None, Option(min=1, help="The Ulysses degree. Default: all GPUs, or 2 on a CPU.")
    ] = None,
    backend: Annotated[str, Option(help="A name from `ringlet info`.")] = "auto",
    quantize: Annotated[
        bool, Option("--quantize", help="Approximate 8-bit attention and transfer, where faster.")
    ] = False,
    compile: Annotated[
        bool | None,
        Option(help="Compile, and replay steps. Default: on a GPU, for video or from 200 steps."),
    ] = None,
    steps: Annotated[int | None, Option(min=1, help="Default: the model's own.")] = None,
    height: Annotated[int | None, Option(min=1, help="In pixels.")] = None,
    width: Annotated[int | None, Option(min=1, help="In pixels.")] = None,
    frames: Annotated[int | None, Option(min=1, help="Of a video.")] = None,
    fps: Annotated[int, Option(min=1, help="Of a video.")] = 16,
    seed: Annotated[int, Option(min=0, max=2**63 - 1, help="Of the starting noise.")] = 0,
    verify: Annotated[
        bool, Option("--verify", help="Also run on one device, and fail if the results differ.")
    ] = False,
    output: Annotated[
        Path | None,
        Option("--output", "-o", readable=False, help="Default: ringlet.png, or ringlet.mp4."),
    ] = None,
    sparsity: Annotated[
        float, Option(help="Approximate this share of attention's blocks, where faster. Try 0.8.")
    ] = 0.0,
    exact_steps: Annotated[
        int | None,
        Option(min=0, help="The first steps, without sparsity. Default: until noise falls by 5%."),
    ] = None,
    exact_layers: Annotated[
        int | None, Option(min=0, help="The first blocks, without sparsity. Default: 1.")
    ] = None,
    exact_text: Annotated[
        bool | None, Option(help="Keep the text's attention out of sparsity. Default: yes.")
    ] = None,
) -> None:
    """Generate an image or a video, sharing each step among ranks."""
    for package in ("diffusers", "transformers", "PIL"):
        if importlib.util.find_spec(package) is None:
            raise ImportError(f"{package} is missing. Run `pip install 'ringlet[models]'`.")
    registry.require(backend, "--backend")
    exact = {"exact_text": exact_text, "exact_steps": exact_steps, "exact_layers": exact_layers}
    sparse = _sparsity(sparsity, exact, backend)
    ring, ulysses = _degrees(ring, ulysses)
    if output and os.environ.get("RANK", "0") == "0":  # Other nodes needn't have the folder.
        from .saving import check_output

        check_output(output)
    if prompt is None:
        prompt = "A cat holding a sign that says hello" if model else "a red circle"
    if model is None:
        read_prompt(prompt)
    job = Job(
        model,
        prompt,
        ring,
        ulysses,
        backend,
        quantize,
        compile,
        steps,
        height,
        width,
        frames,
        fps,
        seed,
        verify,
        str(output) if output else None,
        sparse,
    )
    # If NCCL registers a CUDA graph's buffers, it can hang on torch's expandable segments.
    os.environ.setdefault("NCCL_GRAPH_REGISTER", "0")
    if dist.is_torchelastic_launched() or ring * ulysses == 1:
        from .rank import run  # Importing diffusers takes seconds, which the launcher can spare.

        try:
            run(job)
        except Exception as error:  # A model whose parts don't fit can raise anything.
            raise RuntimeError(one_line(error)) from error
    else:
        launch(job)


def _sparsity(share: float, exact: dict[str, Any], backend: str) -> dict[str, Any]:
    given = {name: value for name, value in exact.items() if value is not None}
    check_sparsity(Sparsity(sparsity_share(share), **given), backend)
    for name, value in () if share else given.items():
        flag = f"--{name.replace('_', '-')}"
        raise ValueError(f"{flag} is {value}, which is for sparse attention. Add --sparsity 0.8.")
    return {"sparsity": share, **given} if share else {}


def _degrees(ring: int | None, ulysses: int | None) -> tuple[int, int]:
    if not dist.is_torchelastic_launched():
        return ring or 1, ulysses or (1 if ring else accelerators() or 2)
    world = int(os.environ["WORLD_SIZE"])
    ring = ring or (max(world // ulysses, 1) if ulysses else 1)
    ulysses = ulysses or max(world // ring, 1)
    if ring * ulysses != world:
        raise ValueError(
            f"--ring {ring} x --ulysses {ulysses} is {ring * ulysses} ranks, but torchrun started "
            f"{world}. Choose degrees whose product is {world}."
        )
    return ring, ulysses
