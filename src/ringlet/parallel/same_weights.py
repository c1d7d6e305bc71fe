"""Noticing that a model's weights or adapters have been replaced, and comparing them by rank."""

import hashlib
import operator
from typing import Any

import torch
from torch import Tensor, nn

from .agreement import Agreement
from .digests import checksum

_ADAPTER_STATE = ("_active_adapter", "_disable_adapters", "merged_adapters", "scaling")  # PEFT's
_WORDS_IN_A_RUN = 256
_VERSION = operator.attrgetter("_version")


class WeightWatch:
    """Each forward asks it, so it is a few flat lists, which Python compares without a loop.

    It can't see a write through `.data`, which leaves no trace in a tensor.
    """

    def __init__(self, model: nn.Module) -> None:
        modules = list(model.modules())
        tables: list[Any] = [
            table for x in modules for table in (x._modules, x._parameters) if table
        ]
        for layer in filter(_has_adapters, modules):
            states = [getattr(layer, name, None) for name in _ADAPTER_STATE]
            tables += [vars(layer), *(x for x in states if isinstance(x, (dict, list)))]
        self._tables, self._copies = tables, [table.copy() for table in tables]
        self._weights = [x for x in model.parameters() if _is_whole(x)]
        self._versioned = [x for x in self._weights if not x.is_inference()]
        self._marks = self._read_marks()

    def _read_marks(self) -> tuple[list[int], list[int]]:
        return list(map(Tensor.data_ptr, self._weights)), list(map(_VERSION, self._versioned))

    def has_changed(self) -> bool:
        try:
            return self._tables != self._copies or self._marks != self._read_marks()
        except (RuntimeError, ValueError):  # A tensor has been replaced by another.
            return True


def difference_in_weights(model: nn.Module, agreement: Agreement, is_new_call: bool) -> str | None:
    """The same answer on every rank."""
    ours = _describe(model)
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


def _describe(model: nn.Module) -> dict[str, str | None]:
    """None stands for a weight that is sharded, quantized or offloaded, and so can't be read."""
    tensors: dict[str, Tensor] = dict(model.named_parameters())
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
    whole = {name: x for name, x in tensors.items() if _is_whole(x)}
    sums = [checksum(x.detach(), _WORDS_IN_A_RUN) for x in whole.values()]
    values = torch.stack([x.to(sums[0].device) for x in sums]).tolist() if sums else []
    described = {
        name: f"{list(x.shape)} of {x.dtype} with checksum {value % 2**64:016x}"
        for (name, x), value in zip(whole.items(), values, strict=True)
    }
    return {name: described.get(name) for name in tensors} | table


def _has_adapters(module: nn.Module) -> bool:
    return hasattr(type(module), "adapter_layer_names")


def _is_whole(x: Tensor) -> bool:
    return (
        type(x) in (Tensor, nn.Parameter)
        and x.layout == torch.strided
        and not (x.is_meta or x.is_quantized or hasattr(x, "_fsdp_flattened"))
        and x.untyped_storage().nbytes() > 0
    )
