"""Any call of torch's attention, in a layer that has no processor, is shared and stays the same."""

import diffusers
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.attention.bias import causal_lower_right

import ringlet
from ringlet.diffusers import ContextParallelConfig as Config
from ringlet.diffusers.fallback.shares import gains
from ringlet.parallel.mesh import SINGLE_DEVICE
from tests.support.cases import noise
from tests.support.unplanned import sharing

MASKS = (None, "causal", "keys", "dense", "bias", "head bias", "2d")


class Attends(diffusers.ModelMixin):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(()))

    def forward(self, q, k, v, **options):
        return F.scaled_dot_product_attention(q * self.gain, k, v, **options)


def attend(batch, kv_heads, group, queries, keys, mask, config=None, **options):
    model, heads = Attends().eval(), kv_heads * group
    if config:
        ringlet.enable_parallelism(model, config)
    tensors = [noise(batch, heads, queries, 8), noise(batch, kv_heads, keys, 8, seed=1)]
    tensors.append(noise(batch, kv_heads, keys, 4, seed=2))
    shapes = {"keys": (batch, 1, 1, keys), "dense": (batch, heads, queries, keys)}
    shapes |= {"bias": (1, 1, queries, keys), "head bias": (heads, 1, keys), "2d": (queries, keys)}
    if mask in shapes:
        values = noise(*shapes[mask], seed=3)
        options["attn_mask"] = values if "bias" in mask else values > -0.5
    leaves = [x.requires_grad_() for x in (*tensors, *options.values()) if _is_floats(x)]
    with sharing(model) as work:
        out = model(*tensors, is_causal=mask == "causal", enable_gqa=True, scale=0.4, **options)
    return [out.detach(), *torch.autograd.grad(out, leaves, noise(*out.shape, seed=4))], work


def _is_floats(x):
    return isinstance(x, torch.Tensor) and x.is_floating_point()


def matches(ranks, config, *call):
    expected, whole = attend(*call)
    by_rank = ranks(config.ring_degree * config.ulysses_degree).run(attend, *call, config)
    for results, _ in by_rank:
        torch.testing.assert_close(results, expected, rtol=1e-5, atol=1e-5)
    return sum(work["scores"] for _, work in by_rank) / whole["scores"]


@settings(max_examples=10)
@given(
    st.sampled_from([Config(1, 2), Config(3, 1), Config(2, 2)]),
    *(st.integers(1, most) for most in (5, 3, 3, 9, 9)),
    st.sampled_from(MASKS),
)
@example(Config(2, 2), 1, 3, 1, 9, 5, "causal")
@example(Config(3, 1), 1, 2, 1, 1, 1, "causal")
def test_any_call_matches_with_its_gradients(ranks, config, batch, kv, group, queries, keys, mask):
    size = config.ring_degree * config.ulysses_degree
    work = matches(ranks, config, batch, kv, group, queries, keys, mask)
    assert work < size or min(queries, keys) < size


@pytest.mark.parametrize("mask", MASKS[2:])
@pytest.mark.parametrize(
    "sizes", [(1, 2, 3, 5, 7), (4, 2, 1, 2, 7), (2, 2, 2, 7, 5)], ids=["heads", "batch", "queries"]
)
def test_between_them_the_ranks_compute_each_score_once(ranks, sizes, mask):
    assert matches(ranks, Config(1, 3), *sizes, mask) == 1


def drop(config):
    """The heads are all alike, so only their masks tell them apart."""
    ringlet.enable_parallelism(model := Attends(), config)
    torch.manual_seed(dist.get_rank())
    q, v = torch.zeros(1, 4, 9, 8), torch.eye(9).expand(1, 4, 9, 9).clone().requires_grad_()
    out = model(q, q, v, dropout_p=0.5)
    return out.detach(), torch.autograd.grad(out.sum(), v)[0]


@pytest.mark.parametrize("config", [Config(1, 2), Config(2, 1)])
def test_dropout_has_one_mask_with_unlike_heads(ranks, config):
    (out, gradient), theirs = ranks(2).run(drop, config)
    torch.testing.assert_close((out, gradient), theirs)
    assert len(out[0].flatten(1).unique(dim=0)) == 4 and 0.4 < (out == 0).float().mean() < 0.6
    torch.testing.assert_close(gradient[..., 0], out.sum(2))


@torch.no_grad()
def unusual_calls(config=None):
    model = Attends().eval()
    if config:
        ringlet.enable_parallelism(model, config)
    q, k = noise(2, 3, 4, 5, 8), noise(2, 3, 4, 7, 8, seed=1)
    calls = [
        (q, k),
        (q[0, 0], k[0, 0]),
        (q[0, 0, 0], k[0, 0, 0]),
        (q[0], k[0, :1]),
        (q[0], k[0, :, :1]),
    ]
    outputs = [model(query, key, key) for query, key in calls]
    return [*outputs, model(q[0], k[0], k[0], attn_mask=causal_lower_right(5, 7))]


def test_calls_that_broadcast_or_have_other_dimensions_match(ranks):
    for outputs in ranks(2).run(unusual_calls, Config(1, 2)):
        torch.testing.assert_close(outputs, unusual_calls(), rtol=1e-5, atol=1e-5)


def test_on_an_accelerator_only_large_calls_are_shared():
    def is_shared(queries, keys, mesh):
        values = 2 * queries * 640
        return gains(mesh, 4 * values * keys, values, torch.empty(0, device="meta").bfloat16())

    eight = type("Mesh", (), {"size": 8, "ulysses_speed": 300e9})
    assert is_shared(16384, 16384, eight) and not is_shared(16384, 16384, SINGLE_DEVICE)
    assert not is_shared(16384, 77, eight) and not is_shared(256, 256, eight)
