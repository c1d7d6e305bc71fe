"""The command's arguments, and its table and JSON."""

import dataclasses
import enum
import json
from pathlib import Path
from typing import Annotated, Any

import torch
from rich.console import Console
from rich.table import Table
from typer import Argument, Option

from ...backends.registry import canonical
from ...functional import explain
from ..info import machine
from .contestants import Contestant, in_fp8, installed_peers, ringlet_on
from .measure import Result, measure
from .workloads import PRESETS, Workload, parse

_ON_CPU = "1x4x1024x64"  # A preset would take hours there.
_COLUMNS = {
    "ms": ("ms", ".3f"),
    "tflops": ("TFLOP/s", ".3g"),
    "speedup": ("vs peers", ".2f"),
    "error": ("error", ".1e"),
    "host_us": ("host us", ".0f"),
    "memory_mib": ("MiB", ".1f"),
}


class Dtype(str, enum.Enum):
    bfloat16 = "bfloat16"
    float16 = "float16"
    float32 = "float32"


def bench(
    shapes: Annotated[
        list[str] | None,
        Argument(
            help=f"Batch x heads x tokens x head size, as {_ON_CPU}, or a preset: "
            f"{', '.join(PRESETS)}, sweep. Heads may be 32:8, and tokens queries:keys. "
            "Or a .pt file of a model's own q, k and v."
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
    fp8: Annotated[bool, Option("--fp8", help="Add those that take FP8, on FP8 input.")] = False,
    quantize: Annotated[
        bool, Option("--quantize", help="Add quantize=True, and FP8 with its rounding.")
    ] = False,
    rounds: Annotated[int, Option(min=1)] = 7,
    json_file: Annotated[
        Path | None, Option("--json", dir_okay=False, help="Also save here.")
    ] = None,
) -> None:
    """Measure Ringlet beside every installed peer. With no shape, a GPU runs all presets."""
    on_gpu = torch.cuda.is_available()
    device = torch.device("cuda" if on_gpu else "cpu")
    dtype = dtype or (Dtype.bfloat16 if on_gpu else Dtype.float32)
    backends = [canonical(name) for name in backend or ["auto"]]
    flags: dict[str, Any] = {"causal": causal, "backward": backward, "graph": graph}
    flags |= {"fp8": fp8, "quantize": quantize}
    workloads = {
        name: workload._replace(**{flag: given for flag, given in flags.items() if given})
        for shape in shapes or (PRESETS if on_gpu else [_ON_CPU])
        for name, workload in parse(shape).items()
    }
    for name, workload in workloads.items():
        if workload.graph and not on_gpu:
            raise ValueError(f"{name} runs in a CUDA graph, which needs a GPU. Give another shape.")
    if json_file and not json_file.parent.is_dir():
        raise ValueError(
            f"--json {json_file} isn't in an existing folder. Create the folder first."
        )
    peers = _chosen_peers(installed_peers(device), peer)

    console = Console(markup=False, highlight=False)
    report: dict[str, Any] = {**machine(), "dtype": dtype.value, "rounds": rounds}
    console.print(", ".join(f"{name} {value}" for name, value in report.items()))
    report["workloads"] = []
    # A backward runs on the stream of its forward, and the default stream can't be captured.
    stream = torch.cuda.Stream() if on_gpu else None
    for name, workload in workloads.items():
        with torch.cuda.stream(stream):
            tensors = workload.tensors(device, getattr(torch, dtype.value))
            entered = [each for backend in backends for each in _ours(backend, workload, tensors)]
            entered += peers
            if fp8 or quantize:
                entered += [in_fp8(peer, exact=fp8) for peer in peers if "FA3" in peer.name]
            results = measure(workload, tensors, entered, rounds)
        _show(console, f"{name}: {workload}" if name in PRESETS else str(workload), results)
        rows = [dataclasses.asdict(result) for result in results]
        report["workloads"].append({"name": name, **workload._asdict(), "results": rows})
    if json_file:
        json_file.write_text(json.dumps(report, indent=1) + "\n", "utf-8")


def _chosen_peers(installed: list[Contestant], names: list[str] | None) -> list[Contestant]:
    by_name = {peer.name: peer for peer in installed}
    for name in names or []:
        if name not in by_name:
            raise ValueError(f"--peer {name!r} isn't installed. Choose from {', '.join(by_name)}.")
    return [by_name[name] for name in names or by_name]


def _ours(backend: str, workload: Workload, tensors: list[torch.Tensor]) -> list[Contestant]:
    qkv = [x[0] if workload.sequences else x for x in tensors[:3]]
    qkv = [x.detach().requires_grad_(workload.backward) for x in qkv]
    chosen = explain(*qkv, **workload.options(qkv[0].device)).backend
    label = f"auto: {chosen}" if backend == "auto" else backend
    ours = [ringlet_on(backend, label)]
    if workload.quantize:  # A file is for seeing the error, however small its tensors are.
        quantize = "always" if workload.file else True
        ours.append(ringlet_on(backend, f"{label}, quantize={quantize}", quantize=quantize))
    if workload.quantize or workload.fp8:
        ours.append(in_fp8(ours[0], exact=workload.fp8))
    return ours


def _show(console: Console, title: str, results: list[Result]) -> None:
    table = Table("", title=title, title_justify="left", box=None)
    for heading, _ in _COLUMNS.values():
        table.add_column(heading, justify="right")
    for result in results:
        values = [(getattr(result, field), form) for field, (_, form) in _COLUMNS.items()]
        if not result.skipped:
            table.add_row(result.name, *("-" if x is None else format(x, f) for x, f in values))
    console.print()
    console.print(table)
    for result in results:
        if result.skipped:
            console.print(f" {result.name} skipped: {result.skipped}")
