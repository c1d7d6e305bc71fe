"""Triton's interpreter, with less overhead and with a memory checker."""

import contextlib
import dataclasses
import importlib.util
import os

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves


def trim_interpreter():
    """Spare it two kinds of work that have no effect, and that take most of its time."""
    if os.environ.get("TRITON_INTERPRET") != "1" or not importlib.util.find_spec("triton"):
        return
    from triton.runtime import interpreter

    # It repeats all integer arithmetic in 64 bits, for an assertion that only `debug` turns on.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)

    # It patches the whole language at every call of a helper, though that lasts for the launch.
    launch, patch, patched = interpreter.GridExecutor.__call__, interpreter._patch_lang, set()

    def launch_unpatched(*arguments, **options):
        patched.clear()
        return launch(*arguments, **options)

    def patch_once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            return patch(function)

    interpreter.GridExecutor.__call__, interpreter._patch_lang = launch_unpatched, patch_once


@contextlib.contextmanager
def checking_addresses():
    """Fail if a kernel touches memory outside the tensors that it was given."""
    from triton.runtime.interpreter import GridExecutor, InterpreterBuilder

    spans, launch = [], GridExecutor.__call__

    def launch_noting_spans(executor, *arguments, **options):
        storages = [x.untyped_storage() for x in tree_leaves(arguments) if torch.is_tensor(x)]
        spans[:] = [(s.data_ptr(), s.data_ptr() + s.nbytes()) for s in storages]
        return launch(executor, *arguments, **options)

    def checked(name, pointers_at, mask_at):
        access = getattr(InterpreterBuilder, name)

        def check_and_access(builder, *arguments):
            touched = arguments[pointers_at].data[arguments[mask_at].data.astype(bool)]
            inside = np.any([(start <= touched) & (touched < stop) for start, stop in spans], 0)
            assert inside.all(), f"{name} is out of bounds"
            return access(builder, *arguments)

        return check_and_access

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(GridExecutor, "__call__", launch_noting_spans)
        for name, *places in [
            ("create_masked_load", 0, 1),
            ("create_masked_store", 0, 2),
            ("create_atomic_rmw", 1, 3),
        ]:
            patch.setattr(InterpreterBuilder, name, checked(name, *places))
        yield
