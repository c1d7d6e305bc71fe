"""A forward that checkpointing repeats runs on the backend that it had the first time."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import ringlet
from ringlet.backends.registry import BACKENDS
from tests.support import oracle
from tests.support.cases import GPU, noise

MODES = pytest.mark.parametrize("reentrant", [False, True], ids=["hooks", "reentrant"])


@pytest.fixture
def forwards(monkeypatch):
    """The name of the backend of each kernel call."""
    names = []
    for name in ("reference", "cpu"):

        class Noting(type(BACKENDS[name])):
            def forward(self, *arguments, name=name):
                names.append(name)
                return BACKENDS[name].forward(*arguments)

        Noting.name = f"noting_{name}"
        ringlet.register_backend(Noting())
    monkeypatch.setenv("RINGLET_BACKEND", "noting_cpu")
    yield names
    del BACKENDS["noting_reference"], BACKENDS["noting_cpu"]


def layer(x):
    return ringlet.attention(x, x, x).square()


def on_another_thread(function):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function).result()


@MODES
@pytest.mark.parametrize("where", ["after the block", "in another block", "on another thread"])
def test_each_layer_is_repeated_on_its_own_backend(forwards, reentrant, where):
    x = noise(1, 5, 2, 8).double().requires_grad_()
    with ringlet.use_backend("noting_reference"):
        y = checkpoint(layer, x, use_reentrant=reentrant)
    loss = checkpoint(layer, y, use_reentrant=reentrant).sum()
    is_inside = where == "in another block"
    with ringlet.use_backend("reference") if is_inside else contextlib.nullcontext():
        on_another_thread(loss.backward) if where == "on another thread" else loss.backward()
    assert forwards == ["reference", "cpu", "cpu", "reference"]
    expected = x
    for _ in range(2):
        expected = oracle.attention(expected, expected, expected)[0].square()
    torch.testing.assert_close(x.grad, torch.autograd.grad(expected.sum(), x)[0])


@MODES
def test_a_block_inside_the_function_covers_only_itself(forwards, reentrant):
    def two_layers(x):
        x = layer(x)
        with ringlet.use_backend("noting_reference"):
            return layer(x)

    checkpoint(
        two_layers, noise(1, 5, 2, 8).requires_grad_(), use_reentrant=reentrant
    ).sum().backward()
    assert forwards == ["cpu", "reference"] * 2


@MODES
def test_a_compiled_layer(forwards, monkeypatch, reentrant):
    monkeypatch.delenv("RINGLET_BACKEND")
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    with ringlet.use_backend("noting_reference"):
        y = checkpoint(compiled, noise(1, 5, 2, 8).requires_grad_(), use_reentrant=reentrant)
    y.sum().backward()
    torch._dynamo.reset()
    assert forwards == ["reference"] * 2


@GPU
@MODES
def test_on_autograds_own_thread(plans, reentrant):
    x = noise(1, 64, 2, 64).cuda().bfloat16().requires_grad_()
    with ringlet.use_backend("reference"):
        checkpoint(layer, x, use_reentrant=reentrant).sum().backward()
    assert [plan.backend.name for plan in plans] == ["reference"] * 2
