"""A memory checker for Triton's interpreter, which would otherwise write anywhere."""

import contextlib

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves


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
