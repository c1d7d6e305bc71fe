"""Fused kernels are used where the arithmetic is theirs, and nowhere else."""

import collections
import functools
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from diffusers.models.embeddings import apply_rotary_emb
from hypothesis import given, settings
from hypothesis import strategies as st

import ringlet
from ringlet import ContextParallelConfig as Config
from ringlet.compiler import _compiled, _inductor_pass, fx_nodes
from ringlet.compiler.inductor_pass import InductorPass
from ringlet.diffusers.flux.rewrites import REWRITES
from ringlet.diffusers.flux.rope_op import rope
from ringlet.dispatch.prepared import forget_prepared_calls
from ringlet.execution import overlap
from ringlet.parallel import even_ulysses
from tests.support import oracle
from tests.support.cases import GPU, noise
from tests.support.flux import step_input, tiny_pipeline

pytest.importorskip("triton")

# Without a GPU the kernel runs in Triton's interpreter, which has no bf16.
DEVICE, DTYPE = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float16)
EPS = torch.finfo(DTYPE).eps
pytestmark = [GPU] if DEVICE == "cuda" else []


def random(*shape, seed=0, dtype=DTYPE):
    return noise(*shape, seed=seed).to(DEVICE, dtype)


def turned(x, cos, sin):
    """Each pair of channels, times its own 2 x 2 matrix."""
    cos, sin = (angles.double()[:, None].unflatten(2, (-1, 2)) for angles in (cos, sin))
    matrix = torch.stack([cos[..., 0], -sin[..., 0], sin[..., 1], cos[..., 1]], -1)
    return (matrix.unflatten(-1, (2, 2)) @ x.unflatten(3, (-1, 2, 1))).flatten(3)


@settings(max_examples=12)
@given(
    batch=st.integers(1, 2),
    lengths=st.lists(st.integers(0, 3), min_size=1, max_size=2).filter(sum),
    heads=st.integers(1, 3),
    size=st.sampled_from([6, 64, 128]),
    pack=st.sampled_from([None, [2, 1, 0], [3, 2, 0], [2, 2, 1]]),
    seed=st.integers(0, 99),
)
def test_the_op_matches_float64(batch, lengths, heads, size, pack, seed):
    heads *= pack[0] * pack[1] if pack else 1
    cos, sin = random(2, sum(lengths), size, dtype=torch.float32)
    streams, whole = [], []
    for n, length in enumerate(lengths * (3 if pack else 1), seed):
        x = random(batch, length, 2, heads, size, seed=n)[:, :, 1]  # as from a fused projection
        bias = random(heads * size, seed=n + 1) if n % 3 else None
        weight = random(size, seed=n + 2) if n % 4 else None
        streams.append((x, bias, weight, 0.1 * (n % 5 + 1)))
        x = x.double() + (0 if bias is None else bias.view(heads, size))
        if weight is not None:
            x = x / (x.square().mean(3, keepdim=True) + streams[-1][3]).sqrt() * weight
        whole.append(x)
    q, *others = torch.cat(whole, 1).split(sum(lengths), 1)
    expected = turned(q, cos, sin)
    if pack:
        expected = even_ulysses.pack([expected, turned(others[0], cos, sin), others[1]], *pack[:2])[
            pack[2]
        ]
    lists = map(list, zip(*streams, strict=True))
    out = rope(*lists, cos, sin, list(q.shape), pack, DTYPE)
    torch.testing.assert_close(out.double(), expected, rtol=EPS, atol=1e-5)


def compiling_to(seen, targets=None):
    """`torch.compile` with our pass. It notes each fused op's streams, biases, norms and pack."""

    def noting(graph):
        with mock.patch.object(fx_nodes, "suits_gpu_kernels", return_value=True):
            InductorPass(REWRITES)(graph)
        if targets is not None:
            targets.update(str(node.target) for node in graph.nodes)
        for op in graph.find_nodes(op="call_function", target=torch.ops.ringlet.rope.default):
            counts = [sum(x is not None for x in own) for own in op.args[:3]]
            seen.append((*counts, op.args[7] and tuple(op.args[7])))

    # Inductor pads a GEMM if it times that as faster, and a padded one keeps its bias.
    real, options = torch.compile, {"post_grad_custom_post_pass": noting, "shape_padding": False}
    return lambda function, **_: real(function, dynamic=False, options=options)


@torch.no_grad()
def fused_flux(config, groups=1):
    model, seen = tiny_pipeline().transformer.to(DEVICE, torch.float64), []
    del model.transformer_blocks[1], model.single_transformer_blocks[1]
    for n, (name, weight) in enumerate(model.named_parameters()):
        if ".attn.norm_" in name:
            weight += noise(*weight.shape, seed=n).to(weight) / 2
    expected = model(**step_input(model)).sample
    given = step_input(model.to(DTYPE))
    eager = oracle.relative_error(model(**given).sample, expected)
    if config:
        ringlet.enable_parallelism(model, config)
    _compiled.cache_clear()
    with mock.patch("torch.compile", compiling_to(seen)):
        ringlet.compile(model)
    _compiled.cache_clear()
    with mock.patch.object(overlap, "best_groups", lambda *_: groups):
        assert oracle.relative_error(model(**given).sample, expected) < 1.25 * eager
    forget_prepared_calls()
    return seen


def test_flux_on_one_device():
    assert fused_flux(None) == [(2, 2, 2, None)] * 2 + [(1, 1, 1, None)] * 2


def test_flux_under_ulysses(ranks):
    expected = [(*counts, (2, 2, n)) for counts in [(6, 6, 4), (3, 3, 2)] for n in range(2)]
    assert ranks(2, DEVICE).run(fused_flux, Config(1, 2), 2) == [expected] * 2


def rotated(x, cos, sin, add=torch.add):
    even, odd = x.reshape(*x.shape[:3], -1, 2).unbind(-1)
    swapped = torch.stack([-odd, even], -1).flatten(3)
    return add(x.float() * cos[None, :, None], swapped.float() * sin[None, :, None]).to(x.dtype)


LOOKALIKES = {  # Each comes with how many streams, biases and norms may be fused.
    "scaled sum": (functools.partial(rotated, add=functools.partial(torch.add, alpha=2)), None),
    "halves": (lambda x, *angles: apply_rotary_emb(x, angles, True, -2, sequence_dim=1), None),
    "one angle": (lambda x, cos, sin: rotated(x, cos[:1], sin[:1]), None),
    "joined heads": (lambda x, *angles: rotated(torch.cat([x, -x], 2), *angles), (1, 0, 0)),
    "bias by token": (lambda x, *angles: rotated(x + x[..., :1], *angles), (1, 0, 0)),
    "norm over heads": (
        lambda x, *angles: rotated(F.rms_norm(x, x.shape[2:], x[0, 0], 0.1), *angles),
        (1, 0, 0),
    ),
}


@torch.no_grad()
def test_lookalikes_keep_their_own_arithmetic():
    def run_all(x, cos, sin):
        return [function(x.roll(n, 1), cos, sin) for n, (function, _) in enumerate(cases, 1)]

    cases, seen = LOOKALIKES.values(), []
    given = random(2, 8, 4, 8), *random(2, 8, 8, seed=1, dtype=torch.float32)
    outputs = compiling_to(seen)(run_all)(*given)
    assert seen == [(*counts, None) for _, counts in cases if counts]
    for out, expected in zip(outputs, run_all(*given), strict=True):
        assert oracle.relative_error(out, expected.double()) < EPS


@torch.no_grad()
def attend_after_reshape():
    def layer(x, cos, sin, sharding):
        q, k, v = (y.reshape(1, 8, 2, 16) for y in (rotated(x, cos, sin), rotated(-x, cos, sin), x))
        return ringlet.attention(q, k, v, sharding=sharding, backend="reference")

    angles, seen = random(2, 4, 16, dtype=torch.float32), []
    given = random(2, 4, 2, 16, seed=dist.get_rank()), *angles, ringlet.Sharding(Config(1, 2), 16)
    assert oracle.relative_error(compiling_to(seen)(layer)(*given), layer(*given).double()) < EPS
    return seen


def test_a_pack_of_other_tokens_than_were_rotated_stays_apart(ranks):
    assert ranks(2, DEVICE).run(attend_after_reshape) == [[(1, 0, 0, None)] * 2] * 2


def mlp_beside_attention(x, w, b):
    mlp = F.gelu(F.linear(x, w[:, :16], b), approximate="tanh")
    return F.linear(torch.cat([x.sin(), mlp], 2), w[:16], b[:16]) * x


def gemm_read_twice(x, w, b):
    gemm = F.linear(x, w[:, :16], b)
    return F.gelu(gemm, approximate="tanh") + gemm


def joined_by_tokens(x, w, b):
    mlp = F.gelu(F.linear(x, w[:16, :16], b[:16]), approximate="tanh")
    return F.linear(torch.cat([x, mlp], 1), w[:, :16], b).sin()


@pytest.mark.parametrize(
    ("layer", "fused", "joins"),
    [(mlp_beside_attention, 1, 0), (gemm_read_twice, 0, 0), (joined_by_tokens, 1, 1)],
)
@torch.no_grad()
def test_a_gelu_goes_into_its_gemm(layer, fused, joins):
    shapes, targets = [(2, 8, 16), (32, 48), (32,)], collections.Counter()
    given = [random(*shape, seed=n, dtype=torch.bfloat16) / 2 for n, shape in enumerate(shapes)]
    expected = layer(*(x.double() for x in given))
    out = compiling_to([], targets)(layer)(*given)
    assert (targets["ringlet.linear_gelu.default"], targets["aten.cat.default"]) == (fused, joins)
    errors = [oracle.relative_error(x, expected) for x in (out, layer(*given))]
    assert errors[0] < 1.25 * errors[1]


@pytest.mark.parametrize("moved", ["a name", "a method"])
@torch.no_grad()
def test_fusions_are_skipped_with_a_reason_if_inductor_changes(moved, monkeypatch, caplog):
    rewrites = "ringlet.diffusers.flux.rewrites"
    given = random(2, 8, 4, 8), *random(2, 8, 8, seed=1, dtype=torch.float32)
    _inductor_pass.cache_clear()
    with monkeypatch.context() as importing:  # Inductor itself needs the name when it compiles.
        if moved == "a name":
            importing.delattr("torch._inductor.pattern_matcher.MULTIPLE")
            for module in (rewrites, "ringlet.diffusers.flux.rope_fusion"):
                importing.delitem(sys.modules, module)
        else:
            monkeypatch.setattr(fx_nodes, "is_match", None)
        _inductor_pass(rewrites)
    compiled = _compiled.__wrapped__(lambda *x: rotated(*x), False, rewrites)
    _inductor_pass.cache_clear()
    with torch._inductor.config.patch(force_disable_caches=True):
        out = compiled(*given)
    assert "Inductor has changed" in caplog.text
    assert oracle.relative_error(out, rotated(*given).double()) < EPS
