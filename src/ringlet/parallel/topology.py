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
    """With every rank sending to the next in its ring, all at once.

    On NVLink the transfer lasts only about 0.2 ms, so launching it and waiting for it would show.
    The cost model counts latency apart, so the time of a transfer of one byte is taken off.
    """
    collectives, device = Collectives(dist.group.WORLD), torch.device("cpu")
    if dist.get_backend() != "gloo":
        device = torch.accelerator.current_accelerator(check_available=True) or device
    [ring] = [ring for ring in rings if collectives.rank in ring]
    place = ring.index(collectives.rank)
    size = _TRIAL_BYTES["cpu" if device.type == "cpu" else "accelerator"]
    sent, received = torch.zeros(2, size, dtype=torch.uint8, device=device)
    after, before = ring[(place + 1) % len(ring)], ring[place - 1]

    def seconds_for(count: int) -> float:
        collectives.all_gather(sent[:1]).cpu()  # so that all start together
        start = time.perf_counter()
        if len(ring) > 1:
            collectives.start([(sent[:count], after)], [(received[:count], before)])()
        received[:1].cpu()
        return time.perf_counter() - start

    whole, latency = (min(seconds_for(count) for _ in range(4)) for count in (size, 1))
    seconds = max(whole - latency, whole / 4)  # On a busy host, the difference is mostly noise.
    return size / collectives.all_gather(torch.tensor(seconds, device=device)).max().item()
