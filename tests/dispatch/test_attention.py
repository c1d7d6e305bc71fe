"""The public calls on one device: bad input, the choice of backend, and memory."""

import logging
import subprocess
import sys

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as torch_attention

import ringlet
from benchmarks.peak_memory import peak_mib
from tests.support.cases import GPU, OURS, Case, noise, offsets, probe

X = noise(1, 6, 2, 8)
FP8 = dict.fromkeys("qkv", X.to(torch.float8_e4m3fn))
PACKED = {"q": X[0], "k": X[0], "v": X[0], "layout": "thd"}


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"q": X.numpy()}, TypeError, "q is a ndarray"),
        ({"q": X[0]}, ValueError, r"q has shape \[6, 2, 8\]"),
        ({"k": X.half()}, TypeError, "k is torch.float16"),
        ({name: X.long() for name in "qkv"}, TypeError, "q is torch.int64"),
        ({"v": X[:, :5]}, ValueError, "k has length 6 but v has length 5"),
        ({"k": X.to("meta")}, ValueError, "k is on meta"),
        ({"q": noise(1, 6, 3, 8)}, ValueError, "q has 3 heads"),
        ({"layout": "bsdh"}, ValueError, "layout is 'bsdh'"),
        ({"scale": float("nan")}, ValueError, "scale is nan"),
        ({"window": 4}, TypeError, "window is 4"),
        ({"window": (-2, 0)}, ValueError, r"window is \(-2, 0\)"),
        ({"key_mask": torch.ones(1, 6)}, TypeError, "key_mask is torch.float32"),
        ({"key_mask": torch.ones(1, 5) > 0}, ValueError, r"key_mask has shape \[1, 5\]"),
        ({"mask": torch.ones(6, 6).long()}, TypeError, "mask is torch.int64"),
        ({"mask": torch.ones(3, 6, 6)}, ValueError, "mask has shape"),
        ({"softcap": -1}, ValueError, "softcap is -1"),
        ({"sinks": torch.ones(3)}, ValueError, r"sinks has shape \[3\]"),
        ({"dropout_p": 1.5}, ValueError, "dropout_p is 1.5"),
        ({"dropout_p": 0.5, "seed": 3}, TypeError, "seed is a int"),
        ({"cu_seqlens_q": offsets(0, 6)}, ValueError, "layout='thd'"),
        (PACKED, ValueError, "needs cu_seqlens_q"),
        (PACKED | {"cu_seqlens_q": offsets(1, 6)}, ValueError, "must start at 0"),
        (PACKED | {"cu_seqlens_q": offsets(0, 4, 3)}, ValueError, "never decrease"),
        (PACKED | {"cu_seqlens_q": offsets(0, 7)}, ValueError, "the 6 tokens"),
        (PACKED | {"cu_seqlens_q": torch.tensor([0.0, 6])}, TypeError, "int32 or int64"),
        ({"backend": "fastest"}, ValueError, "'fastest' is unknown. Choose from auto"),
        ({"backend": "hopper"}, ringlet.UnsupportedError, "'hopper' can't .* Use backend='cpu'"),
        ({"backend": "sage_hub"}, ringlet.UnsupportedError, "'sage_hub' can't run"),
        ({"quantize": "int4"}, ValueError, "quantize is 'int4'"),
        ({"quantize": True, "backend": "cpu"}, ringlet.UnsupportedError, "'cpu'.*quantize=True"),
        ({"q_descale": torch.ones(())}, TypeError, "q_descale is given, but q is torch.float32"),
        (FP8 | {"v": X.bfloat16()}, TypeError, "v is torch.bfloat16 but q is torch.float8_e4m3fn"),
        (dict.fromkeys("qkv", X.to(torch.float8_e5m2)), TypeError, "q is torch.float8_e5m2"),
        (FP8 | {"k_descale": 2.0}, TypeError, "k_descale is a float"),
        (FP8 | {"v_descale": torch.ones(2)}, ValueError, r"v_descale has shape \[2\]"),
        (FP8 | {"quantize": True}, ValueError, "Leave quantize out"),
        (FP8 | {"q": FP8["q"].clone().requires_grad_()}, ringlet.UnsupportedError, "no backward"),
        (FP8 | {"v_descale": torch.ones(1).requires_grad_()}, ringlet.UnsupportedError, "no backw"),
        ({"sharding": ringlet.ContextParallelConfig()}, TypeError, "Pass ringlet.Sharding"),
    ],
)
def test_bad_input(arguments, error, message):
    with pytest.raises(error, match=message):
        ringlet.attention(**{"q": X, "k": X, "v": X} | arguments)


def test_importing_needs_torch_alone():
    program = (
        "import sys, torch; before = set(sys.modules); import ringlet\n"
        "print(*set(sys.modules) - before); assert not torch.cuda.is_initialized()"
    )
    imported = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {"triton", "diffusers", "transformers", "typer", "rich"} & set(imported)
    assert "torch.nn.attention.flex_attention" not in imported


def test_explain_gives_a_reason_for_every_other_backend():
    explanation = ringlet.explain(X, X, X, softcap=2.0)
    assert explanation.backend == "reference"
    assert explanation.passed_over["cpu"] == "it doesn't support softcap"
    assert {"hopper", "triton", "cudnn", "torch_flash"} < explanation.passed_over.keys()


def test_the_argument_beats_use_backend_which_beats_the_environment(monkeypatch):
    monkeypatch.setenv("RINGLET_BACKEND", "reference")
    assert ringlet.explain(X, X, X).backend == "reference"
    with ringlet.use_backend("cpu"):
        assert ringlet.explain(X, X, X).backend == "cpu"
        assert ringlet.explain(X, X, X, backend="reference").backend == "reference"
    assert ringlet.explain(X, X, X).backend == "reference"


def test_the_choice_is_logged_once(caplog):
    with caplog.at_level(logging.INFO, "ringlet"):
        for tokens in (3, 3, 4):
            ringlet.attention(*noise(3, 1, tokens, 1, 11))
    assert caplog.messages == ["auto chose cpu for torch.float32 on cpu, head size 11"]


@pytest.mark.parametrize(
    ("shapes", "options"),
    [
        ([(2, 3, 5, 8), (2, 3, 7, 8)], {}),
        ([(2, 3, 5, 8), (2, 3, 7, 8)], {"is_causal": True, "scale": 0.2}),
        ([(2, 3, 7, 8), (2, 3, 5, 8)], {"is_causal": True}),
        ([(2, 4, 5, 8), (2, 2, 7, 8)], {"enable_gqa": True}),
        ([(2, 3, 5, 8), (1, 1, 7, 8)], {"attn_mask": noise(2, 1, 1, 7) > 0}),
        ([(5, 8), (7, 8)], {"attn_mask": noise(5, 7)}),
        ([(3, 5, 8), (3, 7, 8)], {"attn_mask": noise(3, 5, 7) > 0.5}),
        ([(2, 2, 3, 5, 8), (2, 3, 7, 8)], {"attn_mask": noise(2, 1, 1, 5, 7)}),
    ],
)
def test_the_drop_in_has_torchs_meaning(shapes, options):
    q, k, v = (noise(*shapes[min(n, 1)], seed=n).requires_grad_() for n in range(3))
    results = []
    for attend in (ringlet.scaled_dot_product_attention, torch_attention):
        out = attend(q, k, v, **options)
        results.append([out, *torch.autograd.grad(out.square().sum(), (q, k, v))])
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("place", OURS)
def test_packed_padding_is_zero_whatever_memory_holds(place):
    case = Case(queries=40, options={"cu_seqlens_q": offsets(0, 10, 10, 37)}, **place)
    case.check()
    given, dout, _ = case.tensors(case.dtype)
    leaves = [given.pop(name) for name in "qkv"]
    for x in [*leaves, dout]:
        x.data[:, 37:] = torch.nan
    freed = [torch.full_like(dout, torch.nan) for _ in range(20)]
    del freed
    out = ringlet.attention(*(x[0] for x in leaves), layout="thd", backend=case.backend, **given)
    for x in [out, *(x[0] for x in torch.autograd.grad(out, leaves, dout[0]))]:
        assert x[:37].isfinite().all() and not x[37:].any()


@pytest.mark.parametrize(("p", "rate"), [(1e-9, 1 / 256), (0.02, 5 / 256), (0.999, 255 / 256)])
def test_dropout_is_scaled_by_the_rate_that_it_uses(p, rate):
    weights = probe(512, 512, dropout_p=p, seed=torch.tensor([0]))
    assert (weights == 0).float().mean().item() == pytest.approx(rate, abs=5e-4)
    assert weights.max().item() == pytest.approx(1 / 512 / (1 - rate))


@pytest.mark.parametrize(
    ("device", "tokens"), [("cpu", 2048), pytest.param("cuda", 16384, marks=GPU)]
)
def test_no_fallback_is_quadratic(device, tokens):
    def extra(tokens, size, value_size):
        dtype = torch.bfloat16 if device == "cuda" else torch.float32
        shapes = [(16, size), (4, size), (4, value_size)]
        q, k, v = (torch.randn(1, tokens, *s, device=device, dtype=dtype) for s in shapes)
        key_mask = torch.arange(tokens, device=device)[None] % 7 > 0
        return peak_mib(lambda: ringlet.attention(q, k, v, key_mask=key_mask), device)

    assert extra(tokens, 64, 64) < 256 * tokens / 16384
    for sizes in [(64, 64), (512, 512), (64, 32)]:
        assert extra(tokens, *sizes) < 2.1 * extra(tokens // 2, *sizes)
