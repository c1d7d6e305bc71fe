"""The mesh of ranks that share a sequence: rings along one dimension, Ulysses along the other."""

import contextlib
import itertools
import logging
import pickle
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..common.errors import UnsupportedError
from .agreement import Agreement, Header, agreement_among
from .collectives import Collectives
from .config import ContextParallelConfig, ParallelConfig, unwrap, wrap
from .groups import Partition, cache_for_world, group_among, group_without_clusters, own_group
from .speeds import Topology
from .topology import grid_of, known_topology, nodes_of

# A custom op can't take an object, so it takes a mesh's name.
MESHES: dict[str, "Mesh"] = {}
_numbers = itertools.count()


class Mesh:
    """A grid of ranks. Each row is a Ulysses group, inside one node if it fits."""

    def __init__(
        self,
        ring: Collectives,
        ulysses: Collectives,
        rotate_method: str,
        agreement: Agreement | None,
    ) -> None:
        self.ring, self.ulysses, self.rotate_method = ring, ulysses, rotate_method
        self.rank = ring.rank * ulysses.size + ulysses.rank
        self.size = ring.size * ulysses.size
        self.name = f"mesh{next(_numbers)}" if self.size > 1 else ""
        self.ulysses_speed = Topology().inside_node  # It decides whether transfers overlap compute.
        self.agreement = agreement  # None on one device, and on torch's fake process group
        self.failure: Exception | None = None  # see Note [A kernel fails on one rank]
        self.partitions: dict[str, Partition] = {}  # of the world, unless the groups are a user's
        # The ranks in this one's place in each guidance branch. Its rank there is its branch.
        self.branches = Collectives(None)
        self.members: list[int] = []  # the world's ranks that work together, in all branches
        self._connected: set[torch.device] = set()
        MESHES[self.name] = self

    def __deepcopy__(self, memo: Any) -> "Mesh":
        return self  # A copy of a model, such as its moving average, runs on the same ranks.

    def __reduce__(self) -> Any:
        if self is SINGLE_DEVICE:
            return "SINGLE_DEVICE"
        raise pickle.PicklingError(
            "A parallel model or a Sharding is tied to its ranks, and can't be pickled. Save the "
            "model's state_dict(), or call ringlet.disable_parallelism(model) first."
        )

    def header(self, fields: dict[str, Any]) -> Header:
        """See Note [Headers]."""
        strategy = {
            "ring_degree": self.ring.size,
            "ulysses_degree": self.ulysses.size,
            "rotate_method": self.rotate_method,
        }
        return Header(strategy | fields)

    def operation(self, header: Header, device: torch.device) -> Any:
        """A context for collectives. Entering it raises on every rank unless all have `header`."""
        if self.agreement is None:
            return contextlib.nullcontext()
        return self.agreement.operation(header, device)

    def refuse(self, error: Exception) -> None:
        """In place of an operation, have the peers raise this error too."""
        if self.agreement is not None:
            self.agreement.refuse(error, is_new_call=not self.agreement.is_in_a_call)

    def connect(self, device: torch.device, overlaps_ulysses: bool) -> None:
        """Prepare the group whose transfers run beside attention, before its first."""
        is_ring = self.ring.size > 1 and self.rotate_method == "ring"
        if not (is_ring or overlaps_ulysses) or device in self._connected:
            return
        name = "ring" if is_ring else "ulysses"
        backends = dist.get_backend_config(getattr(self, name).group)
        if is_ring and device.type != "cpu" and f"{device.type}:gloo" in backends:
            raise UnsupportedError(
                f"q is on {device}, and gloo can pass only CPU tensors round a ring. "
                "Call init_process_group with the device's own backend, such as 'nccl'."
            )
        if self.partitions and f"{device.type}:nccl" in backends:
            setattr(self, name, Collectives(group_without_clusters(self.partitions[name])))
        # NCCL needs every rank in a group's first operation, and a ring step may skip some.
        getattr(self, name).all_gather(torch.zeros(1, device=device))
        self._connected.add(device)

    def gather_all(self, x: Tensor) -> Tensor:
        """Every rank's copy of a small tensor, along a new first dimension."""
        copies = x.contiguous()
        for collectives in (self.ulysses, self.ring):
            copies = collectives.all_gather(copies) if collectives.size > 1 else copies
        return copies.view(self.size, *x.shape)


SINGLE_DEVICE = Mesh(Collectives(None), Collectives(None), "ring", None)


def mesh_for(config: ContextParallelConfig | ParallelConfig) -> Mesh:
    """The ranks that share a sequence with this one. All ranks must call it: it may make groups."""
    config, cfg = unwrap(config), wrap(config).cfg_degree
    ring, ulysses = config.ring_degree, config.ulysses_degree
    degrees, ranks = f"ring_degree={ring} x ulysses_degree={ulysses}", cfg * ring * ulysses
    degrees = f"cfg_degree={cfg} x {degrees}" if cfg > 1 else degrees
    if ranks == 1 and config.mesh is None:
        return SINGLE_DEVICE
    if not dist.is_initialized():
        raise ValueError(
            f"{degrees} needs a process group, and there is none. Start the program with `torchrun "
            f"--nproc-per-node {ranks}`, and call torch.distributed.init_process_group()."
        )
    world: Any = dist.group.WORLD
    layout = None if config.mesh is None else hash(config.mesh)  # A DeviceMesh holds its groups.
    built, key = cache_for_world(), ("mesh", layout, cfg, ring, ulysses, config.rotate_method)
    if key in built:
        return built[key]

    wanted = {"cfg": cfg} if cfg > 1 else {}
    wanted |= {"ring": ring, "ulysses": ulysses}
    if config.mesh is not None:
        groups, grid = _groups_of_mesh(config.mesh, wanted, degrees)
        members = sorted(grid.flatten().tolist())
    elif ranks != world.size():
        raise ValueError(
            f"{degrees} is {ranks} ranks, but the world has {world.size()}. Choose "
            f"degrees whose product is {world.size()}, or pass a `mesh` of the ranks to use."
        )
    else:
        members = list(range(world.size()))
    if (agreement := agreement_among(members)) is not None:
        agreement.check(Header({f"{name}_degree": n for name, n in wanted.items()}))
    nodes, partitions = nodes_of(members), {}
    if config.mesh is None:
        grid = torch.tensor(grid_of(nodes, ulysses), device="cpu").view(cfg, ring, ulysses)
        for name, dim in {"cfg": 0, "ring": 1, "ulysses": 2}.items():
            partitions[name] = grid.movedim(dim, -1).flatten(0, 1).tolist()
        groups = {name: own_group(partition) for name, partition in partitions.items()}
    [branch] = [x for x in grid.flatten(1).tolist() if world.rank() in x]
    mesh = built[key] = Mesh(
        Collectives(groups["ring"]),
        Collectives(groups["ulysses"]),
        config.rotate_method,
        agreement_among(sorted(branch)) if len(branch) > 1 else None,
    )
    mesh.branches, mesh.members = Collectives(groups.get("cfg")), members
    mesh.partitions, mesh.ulysses_speed = partitions, known_topology().inside_node
    if not all(any(set(row) <= set(x) for x in nodes) for row in grid.flatten(0, 1).tolist()):
        mesh.ulysses_speed = known_topology().between_nodes
        logging.getLogger("ringlet").info(f"With {degrees}, Ulysses crosses nodes.")
    return mesh


def flat_mesh_for(config: ContextParallelConfig | ParallelConfig) -> Mesh:
    """All the config's ranks as one Ulysses group, in their order. All of them must call this.

    With no degree above 1 and no mesh, a shared VAE and sharded weights take the whole world.
    """
    members, config = mesh_for(config).members, wrap(config)
    if not members and (config.parallel_vae or config.shard_weights) and dist.is_initialized():
        members = list(range(dist.get_world_size()))
    if len(members) < 2:
        return SINGLE_DEVICE
    built, key = cache_for_world(), ("flat mesh", *members)
    if key not in built:
        group = Collectives(group_among(members))
        built[key] = Mesh(Collectives(None), group, "ring", agreement_among(members))
        built[key].members = members
    return built[key]


def _groups_of_mesh(
    device_mesh: Any, wanted: dict[str, int], degrees: str
) -> tuple[dict[str, Any], Tensor]:
    """This rank's groups by name, and the ranks that it works with, as [cfg, ring, Ulysses]."""
    names = list(device_mesh.mesh_dim_names or [None] * device_mesh.ndim)
    if device_mesh.ndim == 1 and names[0] not in wanted:
        names = [next((name for name, degree in wanted.items() if degree > 1), "ulysses")]
    sizes = dict(zip(names, device_mesh.shape, strict=True))
    if any(sizes.get(name, 1) != degree for name, degree in wanted.items()):
        raise ValueError(
            f"mesh has shape {tuple(device_mesh.shape)} and names {device_mesh.mesh_dim_names}, "
            f"which doesn't fit {degrees}. Give it dimensions named "
            f"{' and '.join(map(repr, wanted))} of those sizes."
        )
    groups = {
        name: device_mesh.get_group(names.index(name)) if degree > 1 else None
        for name, degree in wanted.items()
    }
    place = zip(names, device_mesh.get_coordinate(), strict=True)
    members = device_mesh.mesh[tuple(slice(None) if name in wanted else at for name, at in place)]
    kept = [name for name in names if name in wanted]
    members = members.permute([kept.index(name) for name in wanted if name in kept])
    return groups, members.reshape(-1, wanted["ring"], wanted["ulysses"])
