"""Process groups, held weakly, so that `destroy_process_group` frees their sockets and threads."""

import atexit
import functools
import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist

Partition = list[list[int]]  # the ranks of each group
_caches: dict[int, dict[Any, Any]] = {}


def cache_for_world() -> dict[Any, Any]:
    """It ends with the default group. Nothing in it may hold a group strongly."""
    world = dist.group.WORLD
    if id(world) not in _caches:
        _caches[id(world)] = {}
        weakref.finalize(world, _caches.pop, id(world))
    return _caches[id(world)]


def alive(reference: "weakref.ref[dist.ProcessGroup]") -> Any:
    if (group := reference()) is None:
        raise RuntimeError(
            "The process group of this Sharding or parallel model has been destroyed. After "
            "init_process_group, build the Sharding, or call ringlet.enable_parallelism, again."
        )
    return group


def own_group(partition: Partition) -> Any:
    """This rank's group, or None if it is alone. Every rank of the world must call this."""
    if len(partition[0]) == 1:
        return None
    if len(partition) == 1:
        return dist.group.WORLD
    return dist.new_subgroups_by_enumeration(partition, timeout_of(dist.group.WORLD))[0]


def group_among(members: list[int]) -> Any:
    """Only these ranks call this."""
    world: Any = dist.group.WORLD
    if len(members) == world.size():
        return world
    return dist.new_group(members, timeout_of(world), use_local_synchronization=True)


def group_without_clusters(partition: Partition) -> Any:
    """The same, for NCCL beside a persistent kernel.

    On Hopper, NCCL launches clusters of four blocks, and each needs four free SMs in one GPC. The
    few SMs that attention leaves free are scattered, so a cluster would wait for its end.
    """
    options = dist.ProcessGroupNCCL.Options()
    options.config.cga_cluster_size = 1
    options._timeout = timeout = timeout_of(dist.group.WORLD)  # torch warns if they differ.
    return dist.new_subgroups_by_enumeration(partition, timeout, pg_options=options)[0]


@functools.cache
def before_groups_end(action: Callable[[], None]) -> None:
    """Run it before each process group shuts down, and at exit.

    torch has no supported hook there: those of a group run round its collectives or on an abort,
    and a finalizer would run only after the shutdown has waited.
    """
    atexit.register(action)
    shutdown = dist.ProcessGroup.shutdown

    def act_and_shut_down(group: Any) -> None:
        action()
        shutdown(group)

    dist.ProcessGroup.shutdown = act_and_shut_down  # type: ignore[method-assign, assignment]


def timeout_of(group: Any) -> timedelta:
    options = getattr(group._get_backend(group._device_types[0]), "options", None)
    return getattr(options, "_timeout", None) or group.get_group_store().timeout
