"""FlexAttention's `BlockMask` as `mask`: what it means, what is refused, and what it costs."""

import dataclasses
import math
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.nn.attention.flex_attention import BlockMask, and_masks, create_block_mask, create_mask

import ringlet
from ringlet.backends import hopper, probe
from ringlet.backends.reference import Reference
from ringlet.dispatch.calls import describe, normalize
from ringlet.masks import block_lists
from tests.support import oracle
from tests.support.cases import Case, noise
from tests.support.eight_bit import Fp8Case, QuantizedCase
from tests.support.flex import FULL, HIDDEN, PARTIAL, FlexMask


def causal(b, h, i, j):
    return i >= j


def made(mask_mod=causal, queries=200, keys=200, batch=None, heads=None, size=64):
    return create_block_mask(mask_mod, batch, heads, queries, keys, "cpu", size)


def check(mask, dense, batch=2, heads=2, attend=ringlet.attention):
    q, k, v = (
        noise(batch, dense.shape[-2 if n == 0 else -1], heads, 8, seed=n).double() for n in range(3)
    )
    expected = oracle.attention(q, k, v, mask=dense)[0]
    torch.testing.assert_close(attend(q, k, v, mask=mask), expected, rtol=1e-11, atol=1e-11)


def tril(queries=200, keys=200):
    return torch.ones(queries, keys, dtype=torch.bool).tril()


def blocks_of(mask, batch=2, heads=4):
    q, k = (torch.empty(batch, length, heads, 8) for length in mask.seq_lengths)
    return normalize(q, k, k, mask=mask)[0].partial_blocks


@pytest.mark.parametrize("size", [64, (128, 64), (192, 256), 1000], ids=str)
def test_documents_whose_last_block_is_ragged(size):
    documents = torch.arange(200).expand(2, -1) // torch.tensor([[70], [150]])
    mask_mod = and_masks(causal, lambda b, h, i, j: documents[b][i] == documents[b, j])
    dense = tril() & (documents[:, None, :, None] == documents[:, None, None])
    check(made(mask_mod, batch=2, size=size), dense)


def test_a_mask_mod_that_takes_only_single_positions():
    points = noise(200, 3)
    mask = made(lambda b, h, i, j: torch.dot(points[i], points[j]).sum() > 0.1)
    check(mask, points @ points.T > 0.1)


def test_shared_lists_get_the_real_batch_entry_and_head():
    def mask_mod(b, h, i, j):
        return (i + j) % (2 + b + 2 * h) == 0

    check(made(mask_mod), create_mask(mask_mod, 2, 2, 200, 200, "cpu"))


def test_only_partial_blocks_are_stored_and_only_by_the_indices_that_matter():
    assert blocks_of(made(queries=512, keys=512)).shape == (8, 1, 1, 64, 64)
    by_head = made(lambda b, h, i, j: i >= j + h, 512, 512)
    assert blocks_of(by_head).shape == (8, 1, 4, 64, 64)
    assert blocks_of(made(queries=512, keys=512, heads=4)).shape == (32, 1, 1, 64, 64)
    assert blocks_of(made(lambda b, h, i, j: i // 64 >= j // 64, 512, 512)) is None


def test_many_blocks_are_evaluated_in_parts(monkeypatch):
    calls = []

    def mask_mod(b, h, i, j):
        calls.append(None)
        return (i + j + h) % 3 == 0

    mask, dense = made(mask_mod), create_mask(mask_mod, 1, 2, 200, 200, "cpu")
    monkeypatch.setattr("ringlet.masks.mask_mod._PAIRS_AT_ONCE", 12 * 64 * 64)
    calls.clear()
    check(mask, dense)
    assert len(calls) == 4  # 3 blocks for each batch entry and head, and then 6 for each head


@pytest.mark.parametrize("mask_mod", [None, causal])
@pytest.mark.parametrize("leading", [(), (1,), (1, 1)], ids=str)
def test_lists_that_are_narrow_and_have_no_full_blocks(mask_mod, leading):
    counts = torch.tensor([1, 0, 2], dtype=torch.int32).view(*leading, 3)
    indices = torch.tensor([[0, -1], [7, 1], [2, 0]], dtype=torch.int32).view(*leading, 3, 2)
    mask = BlockMask.from_kv_blocks(
        counts, indices, None, None, 64, mask_mod, (150, 190), compute_q_blocks=False
    )
    keep = torch.tensor([[1, 0, 0], [0, 0, 0], [1, 0, 1]]).bool()
    check(mask, oracle.blocks_as_dense(keep, 64, 150, 190) & (tril(150, 190) if mask_mod else True))
    assert (blocks_of(mask) is None) == (mask_mod is None)


def test_a_slice_once_it_has_its_lengths_and_its_mask_mod():
    piece = made()[:, :, 2]
    piece.seq_lengths = 200, 200  # as torch leaves them before 2.14
    with pytest.raises(ValueError, match=r"lists 1 blocks.*200 queries need 4.*seq_lengths"):
        check(piece, tril())
    piece.seq_lengths = 1, 200
    with pytest.raises(RuntimeError, match="sliced BlockMask"):
        check(piece, tril()[140:141])
    piece.mask_mod = lambda b, h, i, j: causal(b, h, i + 140, j)
    check(piece, tril()[140:141])


@pytest.mark.parametrize("layout", ["bhsd", "sbhd"])
def test_other_layouts(layout):
    options = {"mask": FlexMask.random((2, 1), (1, 3), 70, 130)}
    Case(70, 130, batch=2, heads=3, size=8, options=options, layout=layout).check()


@pytest.mark.parametrize("kind", [Fp8Case, QuantizedCase])
def test_on_8_bits(kind):
    options = {"mask": FlexMask.random((1, 1), (1, 2), 150, 150)}
    kind(150, options=options, backend="reference", backward=False).check()


def test_a_row_that_the_mask_mod_empties():
    mask = FlexMask(torch.tensor([[[[PARTIAL, HIDDEN], [FULL, PARTIAL]]]]), tril()[None, None])
    mask.table[..., [5, 130], :] = False
    found = Case(200, size=8, options={"mask": mask}).check()
    assert (found["lse"] == -math.inf).nonzero()[:, 2].unique().tolist() == [5]


def test_backward_has_the_values_that_forward_had():
    reach, q = torch.tensor(30), noise(1, 200, 1, 8).requires_grad_()
    mask = made(lambda b, h, i, j: (i - j).abs() <= reach)
    out = ringlet.attention(q, q, q, mask=mask)
    reach.fill_(3)
    expected = ringlet.attention(q, q, q, window=(30, 30))
    torch.testing.assert_close(*(torch.autograd.grad(x.sum(), q) for x in (out, expected)))
    check(mask, torch.ones(200, 200).tril(3).triu(-3).bool())


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"queries": 512, "keys": 512}, "512 queries and 512 keys.*200 queries"),
        ({"keys": 199}, "199 keys, but the call has 200 queries and 200 keys"),
        ({"heads": 4}, r"\[1, 4\], but q's are \[2, 2\].*None"),
        ({"batch": 3}, r"\[3, 1\], but q's are \[2, 2\]"),
    ],
)
def test_a_mask_for_another_call_is_named(arguments, words):
    with pytest.raises(ValueError, match=words):
        check(made(**arguments), tril())


def test_other_faults_are_named():
    mask = made()
    with pytest.raises(ValueError, match=r"on meta but q is on cpu. Pass mask.to\('cpu'\)"):
        check(mask.to("meta"), tril())
    with pytest.raises(ringlet.UnsupportedError, match=r"'cpu'.*BlockMask"):
        ringlet.attention(*[noise(1, 200, 1, 8)] * 3, mask=mask, backend="cpu")
    mask.mask_mod = lambda b, h, i, j: i - j
    with pytest.raises(TypeError, match=r"mask_mod that returns torch.int64.*torch.bool"):
        check(mask, tril())
    mask.full_kv_num_blocks = mask.full_kv_num_blocks.expand(2, 1, -1)
    with pytest.raises(ValueError, match=r"\[1, 1, 4\], but full_kv_num_blocks of shape \[2, 1, 4"):
        check(mask, tril())


def test_small_blocks_are_refused_with_a_way_out():
    with pytest.raises(ringlet.UnsupportedError, match=r"is \(32, 32\).*BLOCK_SIZE=128"):
        check(made(size=32), tril())
    check(made(size=128), tril())


def call_with_a_stale_mask_on_rank_1():
    sharding, x = ringlet.Sharding(ringlet.ContextParallelConfig(2), 200), noise(1, 100, 1, 8)
    mask = made(keys=200 - 100 * dist.get_rank())
    ringlet.attention(x, x, x, mask=mask, sharding=sharding)


def test_a_fault_on_one_rank_reaches_its_peer(ranks):
    for _, failure in ranks(2).attempt(call_with_a_stale_mask_on_rank_1):
        assert "for 200 queries and 100 keys" in failure
    case = Case(queries=23)
    case.check(ranks(2).run(case.run, ringlet.ContextParallelConfig(2)))


def test_a_device_is_asked_for_the_count_only_when_it_may_have_changed(monkeypatch):
    monkeypatch.setattr(block_lists, "_is_free_to_read", lambda _: False)
    few, many = (FlexMask(torch.full((1, 1, 4, 4), n), tril()[None, None], 64) for n in (2, 1))
    mask = few.on("cpu")
    lists = mask.kv_num_blocks, mask.kv_indices, mask.full_kv_num_blocks, mask.full_kv_indices

    def write(pattern, is_seen):
        for old, new in zip(lists, pattern.lists("cpu"), strict=True):
            (old if is_seen else old.data).copy_(new)

    with monkeypatch.context() as patch:
        patch.setattr(block_lists, "is_capturing", lambda _: True)
        with pytest.raises(ringlet.UnsupportedError, match="one call with it, before the capture"):
            check(mask, tril())
    check(mask, tril() | True)
    write(many, is_seen=False)
    with pytest.raises(RuntimeError, match="more partial blocks than when they were counted"):
        check(mask, tril())
    write(many, is_seen=True)
    check(mask, tril())
    monkeypatch.setattr(block_lists, "is_capturing", lambda _: True)
    write(few, is_seen=True)
    check(mask, tril() | True)
    assert len(blocks_of(mask)) == 16


@torch._dynamo.config.patch(error_on_recompile=True)
def test_it_compiles_as_one_graph_for_any_lists():
    shifts = torch.zeros(2, 200, dtype=torch.int64)

    def mask_mod(b, h, i, j):
        return i + shifts[1, i] * h >= j

    torch.compiler.reset()
    compiled = torch.compile(ringlet.attention, fullgraph=True, dynamic=True, backend="aot_eager")
    q = noise(1, 200, 2, 8).requires_grad_()
    for value, pattern in [(0, causal), (9, lambda b, h, i, j: (i + j) % 2 == 0)]:
        mask = made(pattern)
        mask.mask_mod = mask_mod
        shifts.fill_(value)
        outs = [f(q, q, q, mask=mask) for f in (compiled, ringlet.attention)]
        gradients = [torch.autograd.grad(out.square().sum(), q)[0] for out in outs]
        assert torch.equal(*outs) and torch.allclose(*gradients, atol=1e-5)


def test_under_vmap_and_grad():
    q, mask = noise(2, 1, 200, 1, 8), made()

    def gradients(**options):
        return torch.vmap(torch.func.grad(lambda x: ringlet.attention(x, x, x, **options).sum()))(q)

    torch.testing.assert_close(gradients(mask=mask), gradients(causal=True))


def test_the_probe_finds_a_kernel_that_ignores_partial_blocks():
    class Careless(Reference):
        def forward(self, q, k, v, call):
            return super().forward(q, k, v, dataclasses.replace(call, partial_blocks=None))

    _, problem = describe(*[noise(1, 200, 2, 8)] * 3, mask=made())
    assert probe.probe(Reference(), problem, "advice") is None
    assert "is off by" in probe.probe(Careless(), problem, "advice")


def test_hopper_is_probed_for_partial_blocks_on_any_triton(monkeypatch):
    monkeypatch.setattr(hopper, "_host", lambda: SimpleNamespace(TESTED_ON_GPU=True))
    monkeypatch.setattr(hopper, "why_not_gpu", lambda *_: None)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    monkeypatch.setattr(hopper, "probe", lambda *_: "it is wrong")
    for mask, reason in [(made(), "it is wrong"), (None, None)]:
        _, problem = describe(*[noise(1, 200, 2, 16)] * 3, mask=mask)
        assert hopper.Hopper().why_not(problem) == reason
        assert hopper.Hopper().reads(torch.int8, problem) == (reason is None)
