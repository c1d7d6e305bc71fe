"""The command's arguments, and its report."""

import dataclasses
import enum
import itertools
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import torch
import torch.distributed as dist
from rich.console import Console
from typer import Argument, Option

from ...backends.registry import canonical
from ...dispatch.arguments import sparsity_share
from ...dispatch.calls import explain
from ..info import machine
from .all_gpus import measure_each, points_on_all_gpus
from .baselines import Implementation, in_fp8, installed_peers, ringlet_on
from .chart import check_chart, draw_chart
from .decoders import DECODERS, STOCK, measure_decoder
from .measure import measure
from .scaling import Point, check_point, degrees_of_job, degrees_to_measure, measure_point
from .table import JOB_COLUMNS, KERNEL_COLUMNS, show
from .workloads import EAGER, PRESETS, Workload, parse

_ON_CPU = "1x4x1024x64"  # A preset would take hours there.


class Dtype(str, enum.Enum):
    bfloat16 = "bfloat16"
    float16 = "float16"
    float32 = "float32"


def bench(
    shapes: Annotated[
        list[str] | None,
        Argument(
            help=f"Batch x heads x tokens x head size, as {_ON_CPU}, or a preset: "
            f"{', '.join([*PRESETS, *EAGER])}, eager, sweep. Heads may be 32:8, tokens "
            "queries:keys, and the head size q's:v's. Or a .pt file of a model's own q, k and v."
        ),
    ] = None,
    backend: Annotated[list[str] | None, Option(help="Ours to measure; may be repeated.")] = None,
    peer: Annotated[
        list[str] | None, Option(help="Peers to measure, by name; may be repeated. Default: all.")
    ] = None,
    dtype: Annotated[Dtype | None, Option(help="Default: bfloat16, or float32 on a CPU.")] = None,
    causal: Annotated[bool, Option("--causal")] = False,
    backward: Annotated[bool, Option("--backward", help="Time the backward pass alone.")] = False,
    graph: Annotated[bool, Option("--graph", help="Replay from a CUDA graph.")] = False,
    eager: Annotated[
        bool,
        Option("--eager", help="Wall time of a loop, host included. With --backward, both passes."),
    ] = False,
    fp8: Annotated[bool, Option("--fp8", help="Add those that take FP8, on FP8 input.")] = False,
    quantize: Annotated[
        bool, Option("--quantize", help="Add quantize=True, and FP8 with its rounding.")
    ] = False,
    model: Annotated[
        bool,
        Option(
            "--model",
            help="Time a whole step: of flux-1024, flux-2048, wan-480p, wan-720p, tiny or wan-tiny "
            "beside diffusers, or of llama-1b or llama-tiny beside sdpa.",
        ),
    ] = False,
    generation: Annotated[
        bool,
        Option(
            "--generation",
            help="Time a whole pipeline, with its text encoders and VAE: flux-1024, flux-2048, "
            "wan-480p, wan-720p or tiny.",
        ),
    ] = False,
    vae: Annotated[bool, Option("--vae", help="Time that pipeline's decoding alone.")] = False,
    cfg: Annotated[int | None, Option(min=1, help="A generation's cfg_degree.")] = None,
    layers: Annotated[int | None, Option(min=1, help="Cut the model's lists of blocks.")] = None,
    ring: Annotated[list[int] | None, Option(min=1, help="A degree; may be repeated.")] = None,
    ulysses: Annotated[
        list[int] | None, Option(min=1, help="The same. For a model, the default is 1, 4 and 8.")
    ] = None,
    rounds: Annotated[int, Option(min=1)] = 7,
    json_file: Annotated[
        Path | None, Option("--json", dir_okay=False, help="Also save here.")
    ] = None,
    chart: Annotated[Path | None, Option(dir_okay=False, help="Also draw here.")] = None,
    sparsity: Annotated[
        float, Option(help="Add that sparsity. A model's step is then past the exact first ones.")
    ] = 0.0,
    all_gpus: Annotated[
        bool,
        Option("--all-gpus", help="Time attention, steps, VAEs and generations on real ranks."),
    ] = False,
) -> None:
    """Measure Ringlet beside every installed peer. With no shape, a GPU runs all presets."""
    on_gpu = torch.cuda.is_available()
    device = torch.device("cuda" if on_gpu else "cpu")
    dtype = dtype or (Dtype.bfloat16 if on_gpu else Dtype.float32)
    backends = [canonical(name) for name in backend or ["auto"]]
    flags: dict[str, Any] = {"causal": causal, "backward": backward, "graph": graph}
    flags |= {
        "fp8": fp8,
        "quantize": quantize,
        "eager": eager,
        "sparsity": sparsity_share(sparsity),
    }
    for name, file in (("--json", json_file), ("--chart", chart)):
        if file and not file.parent.is_dir():
            raise ValueError(f"{name} {file} isn't in an existing folder. Create the folder first.")
    if chart:
        check_chart(chart)
    jobs = [name for name, given in {"generation": generation, "vae": vae}.items() if given]
    if all_gpus:
        others = {"ring": ring, "ulysses": ulysses, "cfg": cfg, "peer": peer, "model": model}
        others = flags | others | dict.fromkeys(jobs, True) | {"backend twice": len(backends) > 1}
        if given := ["shapes"] * bool(shapes) + [f"--{x}" for x, value in others.items() if value]:
            raise ValueError(f"--all-gpus has jobs of its own. Leave out {given[0]}.")
    model = model or bool(jobs)
    if cfg and not generation:
        raise ValueError(f"--cfg is {cfg}, which is for a whole generation. Add --generation.")
    if sparsity and (jobs or backward):
        raise ValueError(
            f"--sparsity is {sparsity}, which is timed in one forward. Leave out "
            f"--{jobs[0] if jobs else 'backward'}."
        )
    if layers and not (model or all_gpus):
        raise ValueError(f"--layers is {layers}, which is for a model. Add --model.")

    console = Console(markup=False, highlight=False, quiet=os.environ.get("RANK", "0") != "0")
    report: dict[str, Any] = {**machine(), "dtype": dtype.value, "rounds": rounds}
    peer_names = {"diffusers", "diffusers on one device", STOCK}
    if all_gpus:
        points = points_on_all_gpus(layers, backends[0], dtype.value, rounds)
        for point in points:
            check_point(point)
        measured = _show_steps(console, measure_each(points))
    elif model or ring or ulysses:
        unused = {"backward": backward, "graph": graph, "fp8": fp8, "peer": peer, "eager": eager}
        unused |= {"causal": causal and model, "backend twice": len(backends) > 1}
        if given := [f"--{name}" for name, value in unused.items() if value]:
            raise ValueError(f"{given[0]} doesn't go with a model or degrees. Leave it out.")
        shapes = shapes or (["flux-1024"] if on_gpu else ["tiny" if model else _ON_CPU])
        decoders = [shape for shape in shapes if model and shape in DECODERS and not jobs]
        if decoders and (ring or ulysses or quantize or sparsity):
            raise ValueError(
                f"{decoders[0]} is timed on one device, exactly. Leave out degrees, --quantize "
                "and --sparsity."
            )
        settings = causal, quantize, layers, backends[0], dtype.value, rounds
        points = [
            Point._make([shape, model, *degrees, *settings, "step", 1, sparsity])
            for shape in shapes
            if shape not in decoders and not jobs
            for degrees in degrees_to_measure(ring or [], ulysses or [])
        ]
        points += [
            Point._make([shape, model, *degrees, *settings, job, branches, 0.0])
            for shape, job in itertools.product(shapes, jobs)
            for branches, *degrees in degrees_of_job(shape, cfg, ring or [], ulysses or [])
        ]
        for point in points:
            check_point(point)
        shared = device, getattr(torch, dtype.value), layers, backends[0], rounds
        of_decoders = (each for name in decoders for each in measure_decoder(name, *shared))
        measured = _show_steps(console, itertools.chain(of_decoders, map(measure_point, points)))
    else:
        chosen = {flag: given for flag, given in flags.items() if given}
        chosen |= {"graph": False} if eager else {}  # Some presets have it.
        workloads = {
            name: workload._replace(**chosen)
            for shape in shapes or (PRESETS if on_gpu else [_ON_CPU])
            for name, workload in parse(shape).items()
        }
        for name, workload in workloads.items():
            if workload.eager and graph:
                raise ValueError(f"{name} is timed eager, which --graph isn't. Leave that out.")
            if workload.grows and workload.backward:
                raise ValueError(f"{name} decodes, and so has no backward. Leave out --backward.")
            if workload.graph and not on_gpu:
                raise ValueError(
                    f"{name} runs in a CUDA graph, which needs a GPU. Give another shape."
                )
        peers = _chosen_peers(installed_peers(device), peer)
        peer_names = {each.name for each in peers}
        setting = device, getattr(torch, dtype.value), rounds
        measured = _measure_kernels(console, workloads, backends, peers, *setting)

    console.print(", ".join(f"{name} {value}" for name, value in report.items()))
    report["workloads"] = list(measured)
    if json_file and not console.quiet:
        json_file.write_text(json.dumps(report, indent=1) + "\n", "utf-8")
    if chart and not console.quiet:
        draw_chart(report, chart, peer_names)


def _show_steps(console: Console, measurements: Iterator[Any]) -> Iterator[dict[str, Any]]:
    for measured in filter(None, measurements):
        show(
            console,
            measured["name"],
            measured["results"],
            JOB_COLUMNS[measured.get("job", "step")],
        )
        yield measured
    if dist.is_initialized():
        dist.destroy_process_group()


def _measure_kernels(
    console: Console,
    workloads: dict[str, Workload],
    backends: list[str],
    peers: list[Implementation],
    device: torch.device,
    dtype: torch.dtype,
    rounds: int,
) -> Iterator[dict[str, Any]]:
    # A backward runs on the stream of its forward, and the default stream can't be captured.
    stream = torch.cuda.Stream() if device.type == "cuda" else None
    for name, workload in workloads.items():
        with torch.cuda.stream(None if workload.eager else stream):
            tensors = workload.tensors(device, dtype)
            entered = [each for backend in backends for each in _ours(backend, workload, tensors)]
            entered += peers
            if workload.fp8 or workload.quantize:
                entered += [in_fp8(x, exact=workload.fp8) for x in peers if "FA3" in x.name]
            rows = list(map(dataclasses.asdict, measure(workload, tensors, entered, rounds)))
        show(
            console,
            f"{name}: {workload}" if name in PRESETS | EAGER else str(workload),
            rows,
            KERNEL_COLUMNS,
        )
        yield {"name": name, **workload._asdict(), "results": rows}


def _chosen_peers(installed: list[Implementation], names: list[str] | None) -> list[Implementation]:
    by_name = {peer.name: peer for peer in installed}
    for name in names or []:
        if name not in by_name:
            raise ValueError(f"--peer {name!r} isn't installed. Choose from {', '.join(by_name)}.")
    return [by_name[name] for name in names or by_name]


def _ours(backend: str, workload: Workload, tensors: list[torch.Tensor]) -> list[Implementation]:
    qkv = [x[0] if workload.sequences else x for x in tensors[:3]]
    qkv = [x.detach().requires_grad_(workload.backward) for x in qkv]
    chosen = explain(*qkv, **workload.options(qkv[0].device, qkv[0].dtype)).backend
    label = f"auto: {chosen}" if backend == "auto" else backend
    ours = [ringlet_on(backend, label)]
    if workload.quantize:  # A file is for seeing the error, however small its tensors are.
        quantize = "always" if workload.file else True
        ours.append(ringlet_on(backend, f"{label}, quantize={quantize}", quantize=quantize))
    if workload.sparsity:
        ours.append(ringlet_on(backend, f"{label}, sparse", sparsity=workload.sparsity))
    if workload.quantize or workload.fp8:
        ours.append(in_fp8(ours[0], exact=workload.fp8))
    return ours
