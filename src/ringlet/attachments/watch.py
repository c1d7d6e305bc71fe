"""Noticing that something has been attached to some modules, or taken off them."""

import itertools
from typing import Any

from torch import nn

FORWARD_TABLES = ("_forward_pre_hooks", "_forward_hooks")
TABLES = (*FORWARD_TABLES, "_backward_pre_hooks", "_backward_hooks")


def global_tables() -> dict[str, Any]:
    return {name: getattr(nn.modules.module, f"_global{name}") for name in TABLES}


class Watch:
    """Each forward asks it, so it is a few flat lists, which Python compares without a loop."""

    def __init__(self, modules: list[nn.Module]) -> None:
        self._attributes = [vars(module) for module in modules]
        names = ("_modules", "lora_variant", *TABLES)
        tables = [x[name] for x in self._attributes for name in names if name in x]
        tables += [vars(module) for module in modules if isinstance(module, nn.Dropout)]
        tables += global_tables().values()
        self._empty = [table for table in tables if not table]
        self._tables = [table for table in tables if table]
        self._copies = [dict(table) for table in self._tables]
        self._forwards = self._read_forwards()

    def _read_forwards(self) -> list[Any]:
        return list(map(dict.get, self._attributes, itertools.repeat("forward")))

    def has_changed(self) -> bool:
        same = self._tables == self._copies and self._forwards == self._read_forwards()
        return any(self._empty) or not same
