"""`ringlet info`."""

from importlib.metadata import version

import torch
from rich.console import Console
from rich.table import Table

from ..backends.registry import BACKENDS
from ..launcher.devices import device_type


def machine() -> dict[str, str]:
    kind = device_type()
    device = "CPU" if kind == "cpu" else torch.get_device_module(kind).get_device_name()
    return {"ringlet": version("ringlet"), "torch": torch.__version__, "device": device}


def info() -> None:
    """List the backends, and for each missing one, why it is missing and how to get it."""
    table = Table("Backend", "Status", "Options", show_lines=True)
    for name, backend in BACKENDS.items():
        reason = backend.why_unavailable()
        status = f"missing: {reason}" if reason else "ready"
        table.add_row(name, status, ", ".join(sorted(backend.features)))
    console = Console(markup=False, highlight=False)
    console.print(", ".join(f"{name} {value}" for name, value in machine().items()))
    console.print(table)
