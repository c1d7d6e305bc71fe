"""A parameter as a DTensor of which each rank holds some rows, and the way back."""

import contextlib
import functools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DeviceMesh, DTensor, Shard

from ...parallel.agreement import Agreement, Header
from ...parallel.collectives import Collectives
from ...parallel.groups import cache_for_world, timeout_of
from ...parallel.mesh import Mesh

Place = tuple[nn.Module, str]  # a parameter's module, and its name there


def by_parameter(places: Iterable[Place]) -> dict[Any, list[Place]]:
    """A tied weight has several places."""
    found: dict[Any, list[Place]] = {}
    for module, name in places:
        if (x := module._parameters.get(name)) is not None:
            found.setdefault(x, []).append((module, name))
    return found


def places_in(model: nn.Module) -> list[Place]:
    return [(module, name) for module in model.modules() for name in module._parameters]


def put(x: Any, places: list[Place]) -> None:
    for module, name in places:
        module._parameters[name] = x


def is_shard(x: Any) -> bool:
    return isinstance(x, DTensor)


@contextlib.contextmanager
def outside_autograd() -> Iterator[None]:
    """A weight that is made in inference mode couldn't be written outside it."""
    with torch.inference_mode(False), torch.no_grad():
        yield


class Group:
    """The ranks that hold the shards. All of them must build it."""

    def __init__(self, mesh: Mesh) -> None:
        self.mesh = mesh
        # The gathers have a process group and an agreement to themselves, so that they stay in
        # step when a rank leaves attention's collectives by an exception.
        world: Any = dist.group.WORLD
        built, key = cache_for_world(), ("weights", *mesh.members)
        if key not in built:
            is_part = mesh.size < world.size()
            group: Any = dist.new_group(
                mesh.members, timeout_of(world), use_local_synchronization=is_part
            )
            agreement = mesh.agreement and Agreement(world, mesh.members)
            built[key] = Mesh(Collectives(None), Collectives(group), "ring", agreement)
        self._own: Mesh = built[key]

    def agree(self, fields: dict[str, Any]) -> None:
        """Raise on every rank unless all have come to the same operation."""
        if self.mesh.agreement:
            self.mesh.agreement.check(Header(fields))

    def share(self, value: Any) -> list[Any]:
        """Every rank's value, through the store."""
        agreement = self._own.agreement
        return list(agreement.share(value).values()) if agreement else [value]

    def serves(self, device: torch.device) -> bool:
        return f"{device.type}:" in dist.get_backend_config(self._own.ulysses.group)

    def device_for(self, device: torch.device) -> torch.device:
        """Where a tensor has to be to travel."""
        if self.serves(device):
            return device
        return torch.device(self._own.ulysses.group._device_types[0].type)

    def device_mesh(self, device: torch.device) -> DeviceMesh:
        return DeviceMesh.from_group(self._own.ulysses.group, self.device_for(device).type)

    def scatter(self, places: Iterable[Place]) -> None:
        """Keep this rank's rows of each parameter, on the device where it is. Nothing is sent."""
        device_mesh = functools.cache(self.device_mesh)
        waiting = list(by_parameter(places).values())
        with outside_autograd():
            for of_one in waiting:
                [x] = by_parameter(of_one)
                rows = self.rows_of(x).clone(memory_format=torch.contiguous_format)
                # `from_local` would move real rows to the device of the mesh.
                layout = DTensor.from_local(
                    rows.to("meta"),
                    device_mesh(x.device),
                    [Shard(0)],
                    shape=x.shape,
                    stride=torch.empty(x.shape, device="meta").stride(),
                )
                shard = DTensor(rows, layout._spec, requires_grad=False)
                put(nn.Parameter(shard, x.requires_grad), of_one)

    def rows_of(self, whole: Tensor) -> Tensor:
        count = -(-len(whole) // self.mesh.size)
        return whole[self.mesh.rank * count :][:count]

    def gather(self, shard: Any, device: torch.device | None = None) -> nn.Parameter:
        """The whole parameter, by default on its shard's device."""
        with outside_autograd():
            rows, count = shard._local_tensor, -(-len(shard) // self.mesh.size)
            padded = rows.new_zeros(count, *shard.shape[1:], device=self.device_for(rows.device))
            padded[: len(rows)] = rows
            whole = self._own.ulysses.all_gather(padded).flatten(0, 1)[: len(shard)]
            return nn.Parameter(whole.to(device or rows.device, copy=True), shard.requires_grad)

    def gather_for_good(self, model: nn.Module) -> None:
        """Each shard is freed as soon as its weight is whole."""
        for places in list(by_parameter(places_in(model)).values()):
            [x] = by_parameter(places)
            if is_shard(x):
                put(self.gather(x), places)

    @contextlib.contextmanager
    def gathered(
        self, module: nn.Module, device: torch.device | None = None
    ) -> Iterator[dict[Any, Tensor]]:
        """For a while the module has whole weights. This yields them by their shards."""
        shards = {x: at for x, at in by_parameter(places_in(module)).items() if is_shard(x)}
        wholes: dict[Any, Tensor] = {x: self.gather(x, device) for x in shards}
        try:
            for x, places in shards.items():
                put(wholes[x], places)
            yield wholes
        finally:
            for x, places in shards.items():
                put(x, places)

    def average(self, gradient: Tensor) -> Tensor:
        total = gradient.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=self._own.ulysses.group)
        return total / self.mesh.size
