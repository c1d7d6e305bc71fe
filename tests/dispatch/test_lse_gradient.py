"""The gradient through the LSE takes one pass of any backend's kernel, except in fp16."""

from unittest import mock

import pytest
import torch

import ringlet
from ringlet.backends.registry import BACKENDS
from tests.support import oracle
from tests.support.cases import ALL_BACKENDS, Case, on

HALVES = [
    on(name, dtype) for name in ("cpu", "hopper") for dtype in (torch.bfloat16, torch.float16)
]


@pytest.mark.parametrize("rows", ["all", "some", "none", "tiny"])  # that the output's loss reads
@pytest.mark.parametrize("place", [*ALL_BACKENDS, *HALVES])
def test_whatever_the_outputs_gradient_is(place, rows):
    case, backend = Case(queries=20, options={"causal": True}, **place), BACKENDS[place["backend"]]

    def gradients(attend, dtype):
        given, dout, dlse = case.tensors(dtype)
        dout[:, ::2] *= rows != "some"
        dout *= {"none": 0, "tiny": 2**-10}.get(rows, 1)
        out, lse = attend(**given)
        return torch.autograd.grad([out, lse], [given[x] for x in "qkv"], [dout, dlse.to(lse)])

    def ours(**given):
        return ringlet.attention(**given, return_lse=True, backend=case.backend)

    with mock.patch.object(backend, "backward", wraps=backend.backward) as backward:
        found = gradients(ours, case.dtype)
    assert backward.call_count == 1 + (case.dtype == torch.float16)
    exact, plain = (gradients(oracle.attention, dtype) for dtype in (torch.float64, case.dtype))
    for results in zip(found, exact, plain, strict=True):
        oracle.assert_accurate(*results)
    assert rows != "none" or not found[2].any()
