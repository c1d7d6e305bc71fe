"""`ringlet.compile`: compiled blocks, and the whole step replayed from a CUDA graph."""

import contextlib
import functools
import importlib
import logging
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from .cuda_graphs import Around, Replayer, has_own_forward

_GENERAL = f"{__name__}.rewrites"


def compile_model(
    model: Any, any_length: bool, around: Around = contextlib.nullcontext, rewrites: str = _GENERAL
) -> None:
    """Kernels for any length are slower, but a decoder meets a new length with each token.

    Each forward that isn't a replay runs inside `around(model)`. `rewrites` names a module whose
    `REWRITES` are applied to the blocks' graphs. It is imported late, because that takes seconds.
    """
    if isinstance(model._compiled_call_impl, Replayer):
        return
    for block in _blocks(model):
        if has_own_forward(block):  # Offloading replaces it, and can't be traced.
            # Bound as a method, it follows a copy of the block. Hooks stay outside.
            compiled = _compiled(type(block).forward, any_length, rewrites)
            block.forward = types.MethodType(compiled, block)
    model._compiled_call_impl = Replayer(model, around)  # Where `nn.Module.compile` puts its own.


def uncompile_model(model: Any) -> None:
    if isinstance(model._compiled_call_impl, Replayer):
        model._compiled_call_impl = None
        for block in _blocks(model):
            if "forward" in vars(block) and has_own_forward(block):
                del block.forward


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        if isinstance(module, nn.ModuleList) and next(child.children(), None):
            yield child
        else:
            yield from _blocks(child)


@functools.cache
def _compiled(forward: Callable[..., Any], any_length: bool, rewrites: str) -> Callable[..., Any]:
    options: dict[str, Any] = {
        "post_grad_custom_post_pass": _inductor_pass(rewrites),
        # An order that follows sizes could give ranks different orders of collectives.
        "reorder_for_peak_memory": False,
    }
    return torch.compile(forward, dynamic=None if any_length else False, options=options)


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
