"""The table of one workload's results."""

from typing import Any

from rich.console import Console
from rich.table import Table

KERNEL_COLUMNS = {
    "ms": ("ms", ".3f"),
    "tflops": ("TFLOP/s", ".3g"),
    "speedup": ("vs peers", ".2f"),
    "error": ("error", ".1e"),
    "host_us": ("host us", ".0f"),
    "memory_mib": ("MiB", ".1f"),
}
_SCALING_COLUMNS = {
    "ms": ("ms", ".2f"),
    "over_ringlet": ("over Ringlet's", ".2f"),
}
JOB_COLUMNS = {
    "step": _SCALING_COLUMNS | {"difference": ("from the first", ".1e")},
    "vae": _SCALING_COLUMNS | {"memory_mib": ("MiB", ".0f")},
    "generation": _SCALING_COLUMNS
    | {f"{part.lower()}_ms": (part, ".1f") for part in ("text", "steps", "VAE", "output")}
    | {"first_call_s": ("first call, s", ".1f")},
}


def show(
    console: Console, title: str, rows: list[dict[str, Any]], columns: dict[str, tuple[str, str]]
) -> None:
    table = Table("", box=None)
    for heading, _ in columns.values():
        table.add_column(heading, justify="right")
    for row in rows:
        values = [(row.get(field), form) for field, (_, form) in columns.items()]
        if not row.get("skipped"):
            table.add_row(row["name"], *("-" if x is None else format(x, f) for x, f in values))
    console.print(f"\n{title}", table, sep="\n")
    for row in rows:
        if row.get("skipped"):
            console.print(f" {row['name']} skipped: {row['skipped']}")
