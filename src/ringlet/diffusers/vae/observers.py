"""Torch's hooks inside a VAE. One that only observes may see shards. Any other needs whole rows."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ...attachments.effects import tensors_in
from ...attachments.known import is_known_hook
from ...attachments.watch import FORWARD_TABLES, global_tables
from .operations import OnRows

Place = tuple[dict[int, Any], int]  # one of torch's tables of hooks, and a key in it


def unknown_hooks(coder: nn.Module) -> list[Place]:
    tables = [vars(layer)[name] for layer in coder.modules() for name in FORWARD_TABLES]
    tables += [global_tables()[name] for name in FORWARD_TABLES]
    return [(table, key) for table in tables for key in table if not is_known_hook(table[key])]


@contextlib.contextmanager
def only_observing(places: list[Place], mode: OnRows) -> Iterator[list[Any]]:
    """On shards, the hooks get copies. Those that try to change anything end up in the list."""
    meddlers: list[Any] = []
    hooks = [table[key] for table, key in places]
    for table, key in places:
        table[key] = functools.partial(_observe, table[key], mode, meddlers)
    try:
        yield meddlers
    finally:
        for (table, key), hook in zip(places, hooks, strict=True):
            if key in table:
                table[key] = hook


def _observe(hook: Any, mode: OnRows, meddlers: list[Any], layer: nn.Module, *given: Any) -> Any:
    if (rows := mode.rows) is None:
        return hook(layer, *given)
    copies, mode.rows = tree_map_only(Tensor, Tensor.clone, given), None
    try:
        result = hook(layer, *copies)
        is_idle = result is None or any(result is x for x in copies)
        is_idle = is_idle and all(map(torch.equal, tensors_in(copies), tensors_in(given)))
    except Exception:  # It may expect the whole shape. If it always raises, it will do so again.
        is_idle = False
    mode.rows = rows
    if not is_idle:
        meddlers.append(hook)
    return None
