"""`torch.compile`, activation checkpointing and CUDA graphs."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import ringlet
from ringlet.dispatch.calls import normalize
from ringlet.dispatch.prepared import forget_prepared_calls
from tests.support.cases import GPU, Case, each_option, noise

DEVICES = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=GPU)])


def dtype_on(device):
    return torch.bfloat16 if device == "cuda" else torch.float32


@pytest.fixture(autouse=True)
def cold():
    torch.compiler.reset()
    forget_prepared_calls()


@pytest.mark.parametrize("option", ["full", "causal", "value_size", "everything"])
@pytest.mark.parametrize("layout", ["bshd", "bhsd"])
def test_opcheck(option, layout):
    given, dout, dlse = Case(**each_option(tokens=12)[option]).tensors(torch.float32)
    for name in "qkv" if layout == "bhsd" else "":
        given[name] = given[name].detach().transpose(1, 2).contiguous().requires_grad_()
    inputs, options = normalize(**given, layout=layout, return_lse=True)
    report = torch.library.opcheck(torch.ops.ringlet.attention, (*inputs, *options))
    assert set(report.values()) == {"SUCCESS"}

    inputs = [x if x is None else x.detach() for x in inputs]
    backward = (dout, dlse, *torch.ops.ringlet.attention(*inputs, *options), *inputs, *options)
    report = torch.library.opcheck(torch.ops.ringlet.attention_backward, backward)
    assert set(report.values()) == {"SUCCESS"}


@pytest.mark.parametrize("training", [False, True])
@DEVICES
def test_compiled_cold_equals_eager_at_two_lengths(device, training):
    def attend(x):
        options = {"window": (50, 0), "deterministic": True} if training else {}
        return ringlet.attention(*x, **options)

    compiled = torch.compile(attend, fullgraph=True)
    for tokens in (128, 200):
        x = noise(3, 1, tokens, 2, 64).to(device, dtype_on(device)).requires_grad_(training)
        results = [compiled(x), attend(x)]
        assert torch.equal(*results)
        if training:
            assert torch.equal(*(torch.autograd.grad(out.sum(), x)[0] for out in results))


def test_a_compiled_function_follows_use_backend():
    x = noise(1, 9, 2, 8)
    compiled = torch.compile(lambda: ringlet.attention(x, x, x), fullgraph=True, backend="eager")
    compiled()
    with ringlet.use_backend("cudnn"), pytest.raises(ringlet.UnsupportedError, match="cudnn"):
        compiled()


def dropped(v, p=0.5):
    """With v the identity, the weights that dropout leaves."""
    return ringlet.attention(torch.zeros_like(v), torch.zeros_like(v), v, dropout_p=p)


def identity(device, heads=2):
    return torch.eye(64)[None, :, None].repeat(1, 1, heads, 1).to(device, dtype_on(device))


RECOMPUTING = {
    "compiled": lambda f: torch.compile(f, fullgraph=True),
    "checkpoint": lambda f: lambda v: checkpoint(f, v, use_reentrant=False),
    "reentrant": lambda f: lambda v: checkpoint(f, v, use_reentrant=True),
    "compiled checkpoint": lambda f: RECOMPUTING["compiled"](RECOMPUTING["checkpoint"](f)),
}


@pytest.mark.parametrize("how", RECOMPUTING)
@DEVICES
def test_recomputation_keeps_the_dropout_mask(device, how):
    twice = RECOMPUTING[how](lambda v: (dropped(v), dropped(v)))
    v = identity(device).requires_grad_()
    first, second = twice(v)
    first.backward(v.detach())
    torch.testing.assert_close(v.grad.transpose(1, 3), first)
    assert not first.equal(second)
    assert not first.equal(twice(v)[0])


def captured(function):
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        function()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=side):
        return graph, function()


@GPU
@pytest.mark.parametrize("backend", ["hopper", "triton", "cudnn", "torch_flash", "reference"])
def test_a_replay_sees_new_input(backend):
    x = noise(3, 1, 1500, 2, 128).cuda().bfloat16()
    graph, out = captured(lambda: ringlet.attention(*x, backend=backend))
    for seed in (1, 2):
        x.copy_(noise(*x.shape, seed=seed))
        graph.replay()
        assert out.equal(ringlet.attention(*x, backend=backend))


@GPU
@pytest.mark.parametrize("backend", ["hopper", "triton"])
@pytest.mark.parametrize("name", ["cu_seqlens_q", "key_mask"])
def test_packed_lengths_and_the_key_mask_may_change_between_replays(name, backend):
    packed, x = name == "cu_seqlens_q", noise(3, 1, 600, 2, 64).cuda().bfloat16()
    cuts, masks = (
        torch.tensor([[0, 100, 600], [0, 450, 580]]),
        torch.arange(600) // 300 == torch.eye(2)[:, :1, None],
    )
    changing, later = (cuts if packed else masks).cuda()
    options = {name: changing, "layout": "thd" if packed else "bshd", "backend": backend}

    def step():
        qkv = (x[:, 0] if packed else x).clone().requires_grad_()
        out = ringlet.attention(*qkv, **options, deterministic=True)
        return out, torch.autograd.grad(out, qkv, out.detach())[0]

    graph, results = captured(step)
    changing.copy_(later)
    graph.replay()
    torch.testing.assert_close(results, step(), rtol=0, atol=0)


@GPU
@pytest.mark.parametrize("p", [0.5, 0.02])
def test_each_replay_draws_a_new_mask_for_both_passes(p):
    ones = identity("cuda", heads=32)

    def step():
        v = ones.clone().requires_grad_()
        out = dropped(v, p)
        return out, torch.autograd.grad(out, v, ones)[0]

    graph, (out, dv) = captured(step)
    masks = []
    for replay in range(6):
        if replay % 3 == 0:
            torch.manual_seed(0)
        graph.replay()
        torch.testing.assert_close(dv.transpose(1, 3), out)
        masks.append(out == 0)
    assert not any(masks[a].equal(masks[b]) for a, b in [(0, 1), (0, 2), (1, 2)])
    assert all(masks[n].equal(masks[n + 3]) for n in range(3))
    assert torch.stack(masks).float().mean().item() == pytest.approx(p, abs=0.002)
