"""Process groups, held weakly, so that `destroy_process_group` frees their sockets and threads."""

import weakref
from datetime import timedelta
from typing import Any

import torch.distributed as dist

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


def timeout_of(group: Any) -> timedelta:
    options = getattr(group._get_backend(group._device_types[0]), "options", None)
    return getattr(options, "_timeout", None) or group.get_group_store().timeout
