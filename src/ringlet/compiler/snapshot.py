"""All of a model that a CUDA graph has baked in, so that a change to any of it shows."""

from typing import Any

from torch import Tensor, nn

from ..parallel.inner_tensors import InnerTensors


class Snapshot:
    """Every attribute of every module and processor, and the address of every weight.

    It is compared on each step, so it is a few flat lists, which Python compares without a loop.
    """

    def __init__(self, model: nn.Module) -> None:
        modules = list(model.modules())
        processors = [getattr(module, "processor", None) for module in modules]
        owners = [x for x in (*modules, *processors) if hasattr(x, "__dict__")]
        attributes = [vars(owner) for owner in owners]
        values = [value for table in attributes for value in table.values()]
        self._tables: list[Any] = attributes + [x for x in values if type(x) in _CONTAINERS]
        self._empty = [table for table in self._tables if not table]
        self._tables = [table for table in self._tables if table]
        self._copies = [table.copy() for table in self._tables]
        others = [x for x in values if isinstance(x, Tensor)]
        self._tensors = [*model.parameters(), *model.buffers(), *others]
        self._inner = InnerTensors(self._tensors)
        self._addresses = self._read_addresses()

    def is_current(self) -> bool:
        try:
            same = not any(self._empty) and self._tables == self._copies
        except (RuntimeError, ValueError):  # A tensor or an array has been replaced by another.
            return False
        return same and self._read_addresses() == self._addresses

    def _read_addresses(self) -> list[int]:
        return list(map(Tensor.data_ptr, self._tensors + self._inner(self._tensors)))


_CONTAINERS = {dict, list, set, type(nn.Module()._forward_hooks)}
