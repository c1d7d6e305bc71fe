"""Noticing that a model's weights or adapters have been replaced, and comparing them by rank."""

import copy
import hashlib
import weakref
from collections.abc import Iterator
from itertools import chain, compress
from operator import attrgetter, methodcaller, ne
from typing import Any

import torch
from torch import Tensor, nn

from .agreement import Agreement
from .digests import checksum
from .inner_tensors import InnerTensors, inner_names

_ADAPTER_STATE = ("_active_adapter", "_disable_adapters", "merged_adapters", "scaling")  # PEFT's
_WORDS_IN_A_RUN = 256
_OFFLOADING = ("_hf_hook", "_diffusers_hook")  # accelerate's and diffusers' hooks on a module
_VERSION, _CHILDREN, _WEIGHTS = map(attrgetter, ("_version", "_modules", "_parameters"))
_VALUES = methodcaller("values")


class WeightWatch:
    """Each forward asks it, so it reads flat lists without a loop in Python.

    It keeps no weight alive, because quantizing and sharding replace them to free their memory. It
    can't see a write through `.data`, which leaves no trace in a tensor.
    """

    def __init__(self, model: nn.Module) -> None:
        modules = list(model.modules())
        self._modules = list(map(weakref.ref, modules))
        self._is_parent = [bool(x._modules) for x in modules]
        self._has_weights = [bool(x._parameters) for x in modules]
        self._has_adapters = list(map(_has_adapters, modules))
        weights = self._weights_of(modules)
        self._inner = InnerTensors(weights)
        weights += self._inner(weights)
        self._is_plain = [not inner_names(x) for x in weights]
        # A new weight may take a dead one's id. Its `__dict__` can't, while we hold the old one.
        self._identities = list(map(vars, compress(weights, self._is_plain)))
        moves = any(name in vars(x) for x in modules for name in _OFFLOADING)
        self._stays = [_is_whole(x) and not moves for x in weights]
        self._has_version = [
            (_is_whole(x) or not is_plain) and not x.is_inference()
            for x, is_plain in zip(weights, self._is_plain, strict=True)
        ]
        self._marks = list(self._read_marks(modules))
        self._marks[-1] = list(map(copy.copy, self._marks[-1]))

    def has_changed(self) -> bool:
        modules: list[Any] = [reference() for reference in self._modules]
        return None in modules or any(map(ne, self._marks, self._read_marks(modules)))

    def _weights_of(self, modules: list[nn.Module]) -> list[Tensor]:
        tables = map(_WEIGHTS, compress(modules, self._has_weights))
        return [x for x in chain.from_iterable(map(_VALUES, tables)) if x is not None]

    def _read_marks(self, modules: list[nn.Module]) -> Iterator[list[Any]]:
        """Each is read only if the earlier ones are unchanged."""
        tables = map(_CHILDREN, compress(modules, self._is_parent))
        yield list(map(id, chain.from_iterable(map(_VALUES, tables))))
        weights = self._weights_of(modules)
        yield list(map(type, weights))
        weights += self._inner(weights)
        yield list(map(id, map(vars, compress(weights, self._is_plain))))
        yield list(map(Tensor.data_ptr, compress(weights, self._stays)))
        yield list(map(_VERSION, compress(weights, self._has_version)))
        layers = map(vars, compress(modules, self._has_adapters))
        yield [layer.get(name) for layer in layers for name in _ADAPTER_STATE]


def difference_in_weights(model: nn.Module, agreement: Agreement, is_new_call: bool) -> str | None:
    """The same answer on every rank."""
    ours = describe_weights(model)
    digest = hashlib.sha256(repr(ours).encode()).hexdigest()
    if len(set(agreement.share(digest, is_new_call).values())) == 1:
        return None
    everyone = agreement.share(ours, is_new_call=False)
    for name in {name: None for table in everyone.values() for name in table}:
        if lacking := [rank for rank, table in everyone.items() if name not in table]:
            return f"ranks {lacking} have no {name}"
        known = {rank: table[name] for rank, table in everyone.items() if table[name] is not None}
        if len(set(known.values())) > 1:
            found = ", ".join(f"rank {rank} has {value}" for rank, value in known.items())
            return f"for {name}, {found}"
    return None


def has_sharded_weights(model: nn.Module) -> bool:
    """Whether `shard_weights` is on for it."""
    return "_ringlet_gathering" in vars(model)


def mark_as_gathered(x: Tensor) -> None:
    """Its memory is new in each forward, which is no change of the weights."""
    vars(x)["_ringlet_gathered"] = True


def is_gathered(x: Tensor) -> bool:
    return "_ringlet_gathered" in vars(x)


def describe_weights(model: nn.Module) -> dict[str, str | None]:
    """None stands for a weight that is sharded or offloaded, say, and so can't be read."""
    tensors: dict[str, Tensor] = {}
    for name, weight in model.named_parameters():
        inner = {f"{name}.{part}": attrgetter(part)(weight) for part in inner_names(weight)}
        tensors |= inner or {name: weight}
    table: dict[str, str | None] = {}
    for path, module in model.named_modules():
        for name, x in module.named_buffers(path, recurse=False):
            if name.rpartition(".")[2] not in module._non_persistent_buffers_set:
                tensors[name] = x
        if _has_adapters(module):
            state: dict[str, Any] = {x.strip("_"): getattr(module, x, None) for x in _ADAPTER_STATE}
            if isinstance(state["scaling"], dict):  # Scaling and unscaling leave some rounding.
                state["scaling"] = {x: f"{float(y):.6g}" for x, y in state["scaling"].items()}
            table[f"adapter in {path}"] = repr(state)
    is_readable = not any(map(_offloads_to_disk, model.modules()))
    whole = {name: x for name, x in tensors.items() if is_readable and _is_whole(x)}
    sums = [checksum(x.detach(), _WORDS_IN_A_RUN) for x in whole.values()]
    values = torch.stack([x.to(sums[0].device) for x in sums]).tolist() if sums else []
    described = {
        name: f"{list(x.shape)} of {x.dtype} with checksum {value % 2**64:016x}"
        for (name, x), value in zip(whole.items(), values, strict=True)
    }
    return {name: described.get(name) for name in tensors} | table


def _offloads_to_disk(module: nn.Module) -> bool:
    """diffusers then leaves uninitialised memory in the weights."""
    hooks = getattr(vars(module).get("_diffusers_hook"), "hooks", {}).values()
    return any(getattr(getattr(x, "group", None), "offload_to_disk_path", None) for x in hooks)


def _has_adapters(module: nn.Module) -> bool:
    return hasattr(type(module), "adapter_layer_names")


def _is_whole(x: Tensor) -> bool:
    return (
        type(x) in (Tensor, nn.Parameter)
        and x.layout == torch.strided
        and not (x.is_meta or x.is_quantized or hasattr(x, "_fsdp_flattened") or is_gathered(x))
        and x.untyped_storage().nbytes() > 0
    )
