"""Keeping a module's hooks traceable once their order has changed."""

from typing import Any


def store_in_order(*tables: Any) -> None:
    """Dynamo in torch 2.11 finds a hook by when it was stored, which `move_to_end` leaves as is."""
    for table in tables:
        hooks = list(table.items())
        table.clear()
        table.update(hooks)
