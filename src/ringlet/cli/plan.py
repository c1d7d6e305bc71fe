"""`ringlet plan`."""

from dataclasses import replace
from typing import Annotated

import torch.distributed as dist
from rich.console import Console
from rich.table import Table
from typer import Argument, Option

from ..launcher.devices import join_ranks, take_device
from ..parallel.cost import Choice, Work, cheapest, choices, cost_of
from ..parallel.generation import Degrees, Generation, degrees_for, fastest, seconds_of
from ..parallel.speeds import Topology
from ..parallel.topology import measure_topology
from .bench.workloads import parse
from .known_jobs import GENERATIONS, STEPS


def plan(
    shape: Annotated[
        str,
        Argument(
            help=f"A model's step ({', '.join(STEPS)}), or one attention as batch x heads x "
            "tokens x head size. Heads may be 32:8."
        ),
    ] = "flux-1024",
    gpus: Annotated[
        list[int] | None, Option(min=1, help="May be repeated. Default: 2 to 64, or torchrun's.")
    ] = None,
    causal: Annotated[bool, Option("--causal")] = False,
    window: Annotated[int | None, Option(min=0, help="The earlier keys that a query sees.")] = None,
    node_size: Annotated[int | None, Option(min=1, help="GPUs in a node.")] = None,
    inside_node: Annotated[float | None, Option(min=0.001, help="GB/s that a GPU sends.")] = None,
    between_nodes: Annotated[float | None, Option(min=0.001, help="The same.")] = None,
    generation: Annotated[
        bool, Option("--generation", help="A whole one: text, steps with guidance, and the VAE.")
    ] = False,
    steps: Annotated[int | None, Option(min=1, help="Of the generation.")] = None,
) -> None:
    """Project the cost of each choice of degrees. Under torchrun, the links are measured."""
    work = _work(shape)
    work = replace(
        work, causal=causal or work.causal, window=work.window if window is None else window
    )
    if generation and shape not in GENERATIONS:
        raise ValueError(f"With --generation, SHAPE is {shape!r}. Give {', '.join(GENERATIONS)}.")
    if steps and not generation:
        raise ValueError(f"--steps is {steps}, which is for a generation. Add --generation.")
    topology, sources = Topology(), dict.fromkeys(("inside_node", "between_nodes"), "assumed")
    if dist.is_torchelastic_launched():
        join_ranks(take_device())
        topology, ranks, rank = measure_topology(), dist.get_world_size(), dist.get_rank()
        dist.destroy_process_group()
        if rank:
            return
        gpus = gpus or [ranks]
        exist = {"inside_node": topology.node_size > 1, "between_nodes": ranks > topology.node_size}
        sources |= {name: "measured" for name in exist if exist[name]}
    topology = Topology(
        inside_node * 1e9 if inside_node else topology.inside_node,
        between_nodes * 1e9 if between_nodes else topology.between_nodes,
        node_size or topology.node_size,
    )
    given = {"inside_node": inside_node, "between_nodes": between_nodes}
    sources |= {name: "given" for name in given if given[name]}

    console = Console(markup=False, highlight=False)
    console.print(
        f"A projection for H100s in bf16, {topology.node_size} to a node. A GPU sends "
        f"{topology.inside_node / 1e9:.3g} GB/s inside its node ({sources['inside_node']}) and "
        f"{topology.between_nodes / 1e9:.3g} GB/s to another ({sources['between_nodes']}). "
        "* is what auto() picks."
    )
    gpus = gpus or [1, 2, 4, 8, 16, 32, 64]
    if generation:
        job = replace(GENERATIONS[shape], branch=work, steps=steps or GENERATIONS[shape].steps)
        guidance = " with guidance" * (job.branches > 1)
        console.print(f"Times are in ms, for {job.steps} steps{guidance} and a shared VAE.")
        console.print(_generation_table(job, gpus, topology))
    else:
        console.print("Compute, bytes and memory are the busiest rank's, in one layer's attention.")
        console.print(_step_table(work, gpus, topology))


def _generation_table(job: Generation, gpus: list[int], topology: Topology) -> Table:
    table = Table(box=None)
    for heading in ("GPUs", "cfg", "ring", "Ulysses", "text", "steps", "VAE", "all", "gain"):
        table.add_column(heading, justify="right")
    alone = sum(seconds_of(job, Degrees(1, 1, 1), topology))
    for ranks in gpus:
        best = fastest(job, ranks, topology)
        for degrees in degrees_for(job, ranks):
            parts = seconds_of(job, degrees, topology)
            table.add_row(
                f"{'* ' * (degrees == best)}{ranks}",
                *map(str, degrees),
                *(f"{seconds * 1e3:,.0f}" for seconds in (*parts, sum(parts))),
                f"{alone / sum(parts):.2f}",
            )
    return table


def _step_table(work: Work, gpus: list[int], topology: Topology) -> Table:
    table = Table(box=None)
    for heading in (
        "GPUs",
        "ring",
        "Ulysses",
        "method",
        "GFLOP",
        "bytes sent",
        "MiB",
        "ms",
        "gain",
    ):
        table.add_column(heading, justify="right")
    alone = cost_of(work, Choice(1, 1), topology).seconds
    for ranks in gpus:
        best = cheapest(work, ranks, topology)
        for choice in choices(ranks):
            cost = cost_of(work, choice, topology)
            table.add_row(
                f"{'* ' * (choice == best)}{ranks}",
                str(choice.ring),
                str(choice.ulysses),
                choice.rotate_method if choice.ring > 1 else "-",
                f"{cost.operations / 1e9:,.0f}",
                f"{cost.sent:,}",
                f"{cost.memory / 2**20:,.0f}",
                f"{cost.seconds * 1e3:,.2f}",
                f"{alone / cost.seconds:.2f}",
            )
    return table


def _work(shape: str) -> Work:
    if shape in STEPS:
        return STEPS[shape]
    try:
        [workload] = parse(shape).values()
    except ValueError:
        workload = None
    if workload is None or workload.queries or workload.sequences:
        raise ValueError(f"SHAPE is {shape!r}. Give {', '.join(STEPS)}, or one as 1x24x4608x128.")
    batch, heads, tokens, head_size = workload.shape
    return Work(
        heads=heads,
        kv_heads=workload.kv_heads or heads,
        head_size=head_size,
        tokens=tokens,
        batch=batch,
        causal=workload.causal,
        window=workload.window,
    )
