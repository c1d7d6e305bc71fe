"""`ringlet.compile`: compiled blocks, and the whole step replayed from a CUDA graph."""

import contextlib
import functools
import importlib
import logging
import types
from collections.abc import Callable
from typing import Any

import torch

from .any_size import AnySize
from .cuda_graphs import Around, Replayer, Variant
from .forwards import blocks_of, place_of_own_forward
from .hooked_steps import Forward, StepReplayer, Tables

_GENERAL = f"{__name__}.rewrites"


def compile_model(
    model: Any,
    dynamic: bool | None,
    around: Around = contextlib.nullcontext,
    rewrites: str = _GENERAL,
    tables: Tables | None = None,
    variant: Variant | None = None,
) -> None:
    """`dynamic` is that of `ringlet.compile`. A model that has another is compiled anew.

    Each forward that isn't a replay runs inside `around(model)`. `rewrites` names a module whose
    `REWRITES` are applied to the blocks' graphs. It is imported late, because that takes seconds.
    With `tables`, blocks that have diffusers' hooks get graphs too: see Note [Beneath the hooks].
    Note [Any size] also needs them. Without, Dynamo itself finds the sizes that change.
    Calls for which `variant(model)` differs get graphs of their own.
    """
    if isinstance(present := model._compiled_call_impl, StepReplayer):
        if present.dynamic is dynamic:
            return
    elif isinstance(present, Replayer):
        return
    with_rewrites = functools.partial(_compiled, rewrites=rewrites)
    compiled: Callable[[Forward], Forward] = functools.partial(with_rewrites, dynamic=dynamic)
    if tables and dynamic is not False:
        compiled = AnySize(model, with_rewrites, tables, keeps_first_static=dynamic is None)
    for block in blocks_of(model):
        if place := place_of_own_forward(block):  # accelerate's offloading can't be traced.
            # Bound as a method, it follows a copy of the block. Hooks stay outside.
            table, name = place
            table[name] = types.MethodType(compiled(type(block).forward), block)
    # That is where `nn.Module.compile` puts its own.
    model._compiled_call_impl = StepReplayer(model, around, compiled, dynamic, tables, variant)


def uncompile_model(model: Any) -> None:
    if isinstance(model._compiled_call_impl, Replayer):
        model._compiled_call_impl = None
        for block in blocks_of(model):
            table, name = place_of_own_forward(block) or ({}, "")
            if table is vars(block):
                table.pop(name, None)
            else:
                table[name] = types.MethodType(type(block).forward, block)


@functools.cache
def _compiled(forward: Forward, dynamic: bool | None, rewrites: str) -> Forward:
    options: dict[str, Any] = {
        "post_grad_custom_post_pass": _inductor_pass(rewrites),
        # An order that follows sizes could give ranks different orders of collectives.
        "reorder_for_peak_memory": False,
    }
    return torch.compile(forward, dynamic=dynamic, options=options)


@functools.cache
def _inductor_pass(rewrites: str) -> Any:
    """The rewrites use private names of Inductor, and a block is right without them."""
    try:
        from .inductor_pass import InductorPass

        return InductorPass(importlib.import_module(rewrites).REWRITES)
    except (ImportError, AttributeError, TypeError) as error:
        logging.getLogger("ringlet").warning(
            f"Blocks are compiled without Ringlet's fusions, and run slower, because Inductor has "
            f"changed in torch {torch.__version__}: {error}"
        )
        return None
