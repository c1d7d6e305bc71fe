"""`ringlet plan`."""

from dataclasses import replace
from typing import Annotated

import torch.distributed as dist
from rich.console import Console
from rich.table import Table
from typer import Argument, Option

from ..parallel.cost import Choice, Work, cheapest, choices, cost_of
from ..parallel.speeds import Topology
from ..parallel.topology import measure_topology
from .bench.workloads import parse
from .devices import join_ranks, take_device

_FLUX = Work(heads=24, kv_heads=24, head_size=128, tokens=4608, layers=57, parameters=6.5e9)
MODELS = {
    "flux-1024": _FLUX,
    "flux-2048": replace(_FLUX, tokens=16896),
    "wan-480p": Work(
        heads=12, kv_heads=12, head_size=128, tokens=32760, layers=30, parameters=1.3e9
    ),
    "hunyuan-720p": replace(_FLUX, tokens=119056, layers=60, parameters=6.8e9),
    "llama-8b-128k": Work(
        heads=32, kv_heads=8, head_size=128, tokens=131072, causal=True, layers=32, parameters=7e9
    ),
}


def plan(
    shape: Annotated[
        str,
        Argument(
            help=f"A model's step ({', '.join(MODELS)}), or one attention as batch x heads x "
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
) -> None:
    """Project the cost of each choice of degrees. Under torchrun, the links are measured."""
    work = _work(shape)
    work = replace(
        work, causal=causal or work.causal, window=work.window if window is None else window
    )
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
        "Compute, bytes and memory are the busiest rank's, in one layer's attention. "
        "* is what auto() picks."
    )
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
    for ranks in gpus or (1, 2, 4, 8, 16, 32, 64):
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
    console.print(table)


def _work(shape: str) -> Work:
    if shape in MODELS:
        return MODELS[shape]
    try:
        [workload] = parse(shape).values()
    except ValueError:
        workload = None
    if workload is None or workload.queries or workload.sequences:
        raise ValueError(f"SHAPE is {shape!r}. Give {', '.join(MODELS)}, or one as 1x24x4608x128.")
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
