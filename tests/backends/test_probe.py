"""The check that an untried Triton must pass, on a stand-in for the kernel."""

import math

import pytest
import torch

import ringlet
from ringlet.backends import probe
from ringlet.backends.reference import Reference

SIZES = {"batch": 1, "queries": 1, "keys": 1, "heads": 1, "kv_heads": 1}


class Faulty(Reference):
    def __init__(self, fault):
        self.fault = fault

    def forward(self, q, k, v, call):
        out, lse = super().forward(q, k, v, call)
        out[0, -1, -1] *= 1.1 if self.fault == "one row" else 1
        lse[0, -1, -1] += 0.01 if self.fault == "one LSE" else 0
        return out.to(q.dtype), lse

    def forward_onto(self, q, k, v, call, out, lse):
        out.copy_(super().forward(q, k, v, call)[0] / 2)
        lse += 0 if self.fault == "merged LSE" else math.log(2)


@pytest.mark.parametrize("fault", [None, "one row", "one LSE", "merged LSE"])
def test_a_single_wrong_row_fails_it(monkeypatch, fault):
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    problem = ringlet.Problem(
        device=torch.device("cpu"),
        dtype=torch.bfloat16,
        head_size=64,
        value_size=64,
        features=frozenset({"packed", "causal"} if fault is None else ()),
        **SIZES,
    )
    reason = probe.why_untrusted(Faulty(fault), problem)
    assert "fails its check" in reason if fault else reason is None
