"""Block masks on `cpu`."""

import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import ringlet
from ringlet import BlockSparseMask
from ringlet.backends import kept_keys
from ringlet.backends.registry import BACKENDS
from tests.support.cases import Case, noise
from tests.support.threads import simulate

CPU = BACKENDS["cpu"]
DEGREES = st.sampled_from([(1, 1), (2, 1), (1, 2), (3, 1), (2, 2)])


@pytest.fixture
def kernel_calls(monkeypatch):
    """The pairs of queries and keys in each call of the kernel, and the size of its bias."""
    calls, forward, backward = [], CPU.kernel_forward, CPU.kernel_backward

    def note(q, k, call):
        bias = 0 if call.mask is None else call.mask.numel()
        calls.append((q.shape[:3].numel() * k.shape[1], bias))

    monkeypatch.setattr(CPU, "kernel_forward", lambda *x: note(*x[:2], x[-1]) or forward(*x))
    monkeypatch.setattr(CPU, "kernel_backward", lambda *x: note(*x[1:3], x[-1]) or backward(*x))
    return calls


@st.composite
def block_cases(draw):
    queries = draw(st.sampled_from([1, 64, 130, 257, 300]))
    keys = draw(st.sampled_from([queries, queries, 7, 200]))
    batch, kv_heads = draw(st.integers(1, 2)), draw(st.sampled_from([1, 2, 4]))
    size = draw(st.tuples(*[st.sampled_from([64, 128, 192])] * 2))
    shape = batch, 4, math.ceil(queries / size[0]), math.ceil(keys / size[1])
    keep = noise(*(draw(st.sampled_from([n, n, 1])) for n in shape), seed=draw(st.integers(0, 9)))
    keep = (keep > -0.2).expand(shape) if draw(st.booleans()) else keep > -0.2
    options = {"mask": BlockSparseMask(keep, size), "causal": draw(st.booleans())}
    if draw(st.booleans()):
        options["key_mask"] = (noise(batch, keys) > -0.3) & (torch.arange(keys) // 70 != 1)
    order = draw(st.sampled_from(["contiguous", "zigzag"]))
    layout = draw(st.sampled_from(["bshd", "bhsd"]))
    case = Case(queries, keys, batch, 4, kv_heads, 8, options=options, order=order, layout=layout)
    return replace(case, backend="cpu", dtype=torch.float64, through_lse=draw(st.booleans()))


@settings(max_examples=30)
@given(block_cases(), DEGREES)
def test_any_block_mask_under_any_strategy(case, degrees):
    case.check(simulate(case.run, *degrees))


def test_tall_blocks_and_many_heads_are_cut_into_several_calls(monkeypatch, kernel_calls):
    monkeypatch.setattr(kept_keys, "_MOST_QUERIES", 50)
    monkeypatch.setattr(kept_keys, "_MOST_COPIED", 1)
    mask = BlockSparseMask(noise(2, 4, 1, 3) > -0.5, (256, 64))
    Case(190, None, 2, 4, 2, 16, options={"mask": mask, "causal": True}, backend="cpu").check()
    assert max(bias for _, bias in kernel_calls) == 50 * 192


def test_only_the_kept_blocks_are_computed_or_read(kernel_calls, plans):
    keep = torch.eye(8, dtype=torch.bool).repeat(2, 1, 1)
    keep[1, :, 0], keep[:, 5] = True, False
    q, k, v = noise(3, 1, 512, 2, 8)
    k[:, 320:384] = v[:, 320:384] = math.nan
    qkv = [x.requires_grad_() for x in (q, k, v)]
    out = ringlet.attention(*qkv, mask=BlockSparseMask(keep, 64))
    assert all(x.isfinite().all() for x in (out, *torch.autograd.grad(out.sum(), qkv)))
    assert plans[0].backend is CPU
    assert sum(pairs for pairs, _ in kernel_calls) == 2 * keep.sum() * 64**2


def test_hidden_keys_in_a_kept_block_may_hold_nan():
    key_mask, mask = noise(2, 150) > 0, BlockSparseMask(noise(2, 3, 3) > -1, 64)

    def results(filling):
        q, k, v = noise(3, 2, 150, 2, 8)
        k[~key_mask] = v[~key_mask] = filling
        qkv = [x.requires_grad_() for x in (q, k, v)]
        out = ringlet.attention(*qkv, mask=mask, key_mask=key_mask, backend="cpu")
        return out, *torch.autograd.grad(out.square().sum(), qkv)

    assert all(map(torch.equal, results(math.nan), results(0)))
