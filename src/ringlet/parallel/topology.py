"""Which ranks share a node, and how fast their links are."""

import itertools
import socket
import time
import weakref
from typing import Any

import torch
import torch.distributed as dist

from .agreement import agreement_among
from .collectives import Collectives
from .speeds import Topology

_TRIAL_BYTES = {"cpu": 2**20, "accelerator": 2**26}
_measured: "weakref.WeakKeyDictionary[Any, Topology]" = weakref.WeakKeyDictionary()  # by world


def nodes_of(members: list[int]) -> list[list[int]]:
    """These ranks, node by node. All of them must call this."""
    agreement = agreement_among(members)
    if agreement is None:
        return [members]
    nodes: dict[str, list[int]] = {}
    for rank, host in agreement.share(socket.gethostname()).items():
        nodes.setdefault(host, []).append(rank)
    return list(nodes.values())


def grid_of(nodes: list[list[int]], width: int) -> list[list[int]]:
    """Rows of `width` ranks that lie inside nodes, even if a launcher placed them round-robin."""
    by_node = list(itertools.chain(*nodes))
    rows = sorted(by_node[first : first + width] for first in range(0, len(by_node), width))
    # A process group numbers its ranks in order, and the grid has to agree with its groups.
    if all(list(line) == sorted(line) for line in (*rows, *zip(*rows, strict=True))):
        return rows
    return grid_of([sorted(by_node)], width)


def known_topology() -> Topology:
    return _measured.get(dist.group.WORLD, Topology())


def measure_topology() -> Topology:
    """The slowest rank's speeds, the same on every rank. All of them must call this."""
    world: Any = dist.group.WORLD
    if world not in _measured and dist.get_backend() != "fake":
        nodes = nodes_of(list(range(world.size())))
        topology = Topology(node_size=min(map(len, nodes)))
        if topology.node_size > 1:
            topology = topology._replace(inside_node=_speed(nodes))
        if len(nodes) > 1:
            across = [
                [x for x in column if x is not None] for column in itertools.zip_longest(*nodes)
            ]
            topology = topology._replace(between_nodes=_speed(across))
        _measured[world] = topology
    return known_topology()


def _speed(rings: list[list[int]]) -> float:
    """With every rank sending to the next in its ring, all at once."""
    collectives, device = Collectives(dist.group.WORLD), torch.device("cpu")
    if dist.get_backend() != "gloo":
        device = torch.accelerator.current_accelerator(check_available=True) or device
    [ring] = [ring for ring in rings if collectives.rank in ring]
    place = ring.index(collectives.rank)
    size = _TRIAL_BYTES["cpu" if device.type == "cpu" else "accelerator"]
    sent, received = torch.zeros(2, size, dtype=torch.uint8, device=device)
    sends, receives = [(sent, ring[(place + 1) % len(ring)])], [(received, ring[place - 1])]
    times = []
    for _ in range(4):
        collectives.all_gather(sent[:1]).cpu()  # so that all start together
        start = time.perf_counter()
        if len(ring) > 1:
            collectives.start(sends, receives)()
        received[:1].cpu()
        times.append(time.perf_counter() - start)
    return size / collectives.all_gather(torch.tensor(min(times), device=device)).max().item()
