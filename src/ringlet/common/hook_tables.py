"""Changing the order of a module's hooks, so that they can still be traced."""

from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle


def move_hooks(table: Any, *keys: int, last: bool = True) -> None:
    """Each in turn goes to the table's end, or to its start."""
    for key in keys:
        table.move_to_end(key, last)
    # Dynamo in torch 2.11 finds a hook by when it was stored, which `move_to_end` leaves as is.
    hooks = list(table.items())
    table.clear()
    table.update(hooks)


def make_innermost(module: nn.Module, before: RemovableHandle, after: RemovableHandle) -> None:
    """The pre-hook `before` becomes the last, and the forward hook `after` the first."""
    move_hooks(module._forward_pre_hooks, before.id)
    move_hooks(module._forward_hooks, after.id, last=False)
