"""A user's own kernel."""

import pytest
import torch

import ringlet
from ringlet import conformance
from tests.support.cases import Case, noise
from tests.support.threads import simulate


class Dense(ringlet.Backend):
    name = "dense"

    def forward(self, q, k, v, call):
        k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], 2) for x in (k, v))
        scores = torch.einsum("bqhd,bkhd->bhqk", q, k) * call.scale
        return torch.einsum("bhqk,bkhd->bqhd", scores.softmax(3), v), scores.logsumexp(3)


@pytest.fixture(autouse=True)
def registered():
    ringlet.register_backend(Dense())
    yield
    del ringlet.backends.registry.BACKENDS["dense"]


@pytest.mark.parametrize("strategy", [(1, 1), (3, 1), (1, 3), (2, 2), (2, 2, "allgather")], ids=str)
def test_it_gets_every_strategy(strategy):
    case = Case(queries=29, heads=4, kv_heads=2, backend="dense", backward=False)
    case.check(simulate(case.run, *strategy))


def test_what_it_does_not_declare_is_refused():
    with pytest.raises(ringlet.UnsupportedError, match=r"'dense'.* gradients or causal=True"):
        Case(backend="dense", options={"causal": True}).run()


def test_the_conformance_suite_finds_a_dropped_option():
    report = conformance.check("dense", "cpu", torch.float32, cases=["gqa", "causal"])
    assert report.passed and report.right == ["gqa"] and "causal" in report.refused
    ringlet.register_backend(type("Careless", (Dense,), {"features": {"causal"}})())
    report = conformance.check("dense", "cpu", torch.float32, cases=["gqa", "causal"])
    assert not report.passed and "out is off by" in report.wrong["causal"]


def test_it_runs_only_when_named():
    assert ringlet.explain(*noise(3, 1, 4, 2, 8)).passed_over["dense"] == "it runs only when named"


@pytest.mark.parametrize("change", [{"name": "cudnn"}, {"features": {"casual"}}])
def test_a_malformed_backend_is_refused(change):
    with pytest.raises(ValueError, match=f"backend.{next(iter(change))}"):
        ringlet.register_backend(type("Bad", (Dense,), change)())
