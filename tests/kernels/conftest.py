import math

import pytest
import torch


@pytest.fixture
def poisoned(monkeypatch):
    """Every uninitialised tensor is full of NaN, so that what a kernel doesn't write is seen."""

    def poisoning(allocate):
        def allocate_poisoned(*args, **kwargs):
            x = allocate(*args, **kwargs)
            return x.fill_(math.nan if x.is_floating_point() else 127)

        return allocate_poisoned

    from ringlet.kernels.hopper.host import arguments

    for owner, name in [
        (torch.Tensor, "new_empty"),
        (torch, "empty_like"),
        (arguments, "allocate"),
    ]:
        monkeypatch.setattr(owner, name, poisoning(getattr(owner, name)))
