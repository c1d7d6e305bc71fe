"""Block masks and bool masks, whose hidden tiles our kernels skip."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._pytree import tree_leaves

import ringlet
from ringlet import BlockSparseMask, ContextParallelConfig
from ringlet.kernels.common import tile_lists
from ringlet.kernels.common.call import Call
from ringlet.kernels.common.sizes import sizes_of
from tests.support import oracle
from tests.support.cases import GPU, Case, noise, offsets, on
from tests.support.threads import simulate

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# In fp16 the tiles are larger, which Triton's interpreter runs far sooner.
KERNELS = [on("triton", torch.float16 if DEVICE == "cpu" else None), on("hopper")]
BACKENDS = pytest.mark.parametrize("place", [on("reference"), *KERNELS])


def blocks(*rows):
    return torch.tensor([[mark == "x" for mark in row] for row in rows])


def on_ranks(ranks, case, degrees):
    """Threads stand in for ranks, except under Triton's interpreter, which has global state."""
    if case.backend == "triton" and DEVICE == "cpu" and degrees != (1, 1):
        return ranks(math.prod(degrees)).run(case.run, ContextParallelConfig(*degrees))
    return simulate(case.run, *degrees)


@pytest.mark.usefixtures("poisoned")
@BACKENDS
@pytest.mark.parametrize("degrees", [(1, 1), (2, 1)], ids=str)
def test_an_empty_row_or_column_of_blocks(ranks, place, degrees):
    mask = BlockSparseMask(blocks("xx.", "...", ".x."))
    case = Case(384, heads=1, options={"mask": mask}, **place)
    found = case.check(on_ranks(ranks, case, degrees))
    assert (found["lse"][..., 128:256] == -math.inf).all()
    assert not any(found[name][:, 128:256].any() for name in ("out", "dq"))
    assert not any(found[name][:, 256:].any() for name in ("dk", "dv"))


@BACKENDS
def test_the_last_block_is_ragged(place):
    q, k = (noise(1, n, 1, 64).to(place["device"], place["dtype"]) for n in (129, 200))
    mask = BlockSparseMask(torch.ones(2, 2, dtype=torch.bool, device=q.device))
    _, lse = ringlet.attention(q * 0, k, k, mask=mask, return_lse=True, backend=place["backend"])
    torch.testing.assert_close(lse, torch.full_like(lse, math.log(200)))


@BACKENDS
@pytest.mark.parametrize("size", [64, 128])
def test_backward_reads_the_mask_transposed(place, size):
    mask = BlockSparseMask(blocks("xx..", "x.x.", "x..x", "x..."))
    Case(512, heads=1, size=size, options={"mask": mask}, **place).check()


def per_head_case(place, order):
    mask = BlockSparseMask(noise(1, 6, 5, 5) > 0.3)
    return Case(600, heads=6, kv_heads=2, size=16, options={"mask": mask}, order=order, **place)


@pytest.mark.parametrize(
    ("degrees", "order"), [((1, 4), "contiguous"), ((4, 1), "zigzag"), ((2, 2), "zigzag")], ids=str
)
def test_a_mask_is_read_in_global_positions(ranks, degrees, order):
    case = per_head_case({"backend": "reference"}, order)
    case.check(ranks(4).run(case.run, ContextParallelConfig(*degrees)))


@st.composite
def sparse_cases(draw, longest, is_dense=None, has_options=None, shortest=1):
    """Fixing the last two fixes the kernels that have to be compiled."""

    def sometimes(fixed=None):
        return draw(st.integers(0, 3)) == 3 if fixed is None else fixed

    queries = longest - draw(st.integers(0, longest - shortest))
    keys = draw(st.integers(shortest, longest)) if sometimes() and not has_options else queries
    batch, (heads, kv_heads) = draw(st.integers(1, 2)), draw(st.sampled_from([(1, 1), (2, 1)]))
    options = {"causal": sometimes()}
    if sometimes(has_options) and queries == keys:
        batch, options["cu_seqlens_q"] = 1, offsets(0, queries // 3, queries - queries // 9)
    if sometimes():
        options["window"] = draw(st.tuples(*[st.integers(shortest // 8, longest // 2)] * 2))
    if sometimes(has_options):
        options["key_mask"] = (noise(batch, keys) > -1) & (torch.arange(keys) // 130 != 1)
    if sometimes(has_options):
        options |= {"dropout_p": 0.3, "seed": torch.tensor([5])}
    size = draw(st.tuples(*[st.sampled_from([64, 128, 192])] * 2))
    shape = batch, heads, math.ceil(queries / size[0]), math.ceil(keys / size[1])
    keep = noise(*(1 if sometimes() else n for n in shape), seed=draw(st.integers(0, 9))) > -0.2
    options["mask"] = BlockSparseMask(keep, size)
    if sometimes(is_dense):  # It has full, partial and empty tiles.
        dense = oracle.blocks_as_dense(keep, size, queries, keys).clone()
        dense[..., : queries // 3, 1::3] = False
        options["mask"] = dense[..., : 1 if sometimes() else None, : 1 if sometimes() else None]
    fields = {"queries": queries, "keys": keys, "batch": batch, "heads": heads}
    fields |= {"kv_heads": kv_heads, "options": options, "deterministic": sometimes(has_options)}
    return fields | {"order": draw(st.sampled_from(["contiguous", "zigzag"]))}


DEGREES = st.sampled_from([(1, 1), (2, 1), (1, 2), (3, 1), (2, 2)])


@settings(max_examples=40)
@given(sparse_cases(600), DEGREES)
def test_any_sparse_call_under_any_strategy(fields, degrees):
    case = Case(**fields, size=8, dtype=torch.float64, backend="reference")
    case.check(simulate(case.run, *degrees))


@pytest.mark.usefixtures("poisoned")
@pytest.mark.parametrize("place", KERNELS)
@pytest.mark.parametrize("is_dense", [False, True])
@pytest.mark.parametrize("has_options", [False, True])
@settings(max_examples=12 if DEVICE == "cuda" else 2)
@given(st.data())
def test_any_sparse_call_on_our_kernels(ranks, place, is_dense, has_options, data):
    longest, strategies = (900, DEGREES) if DEVICE == "cuda" else (200, st.just((2, 1)))
    # If no query has two keys, dq is exactly 0, and has no relative error.
    fields = data.draw(sparse_cases(longest, is_dense, has_options, shortest=32))
    case = Case(**fields, size=64 if has_options else 128, **place)
    case.check(on_ranks(ranks, case, data.draw(strategies)))


@pytest.mark.parametrize("is_dense", [False, True])
def test_only_the_tiles_that_are_seen_are_listed(is_dense):
    """The block starts inside the mask's first blocks, so that its tiles straddle them."""
    keep, corner = blocks("xx...", "x..x.", "...xx")[None, None].to(DEVICE), (32, 64)
    dense = oracle.blocks_as_dense(keep, 128, 384, 640)[..., 32:, 64:]
    mask = {"mask": dense} if is_dense else {"block_mask": BlockSparseMask(keep)}
    call = Call(scale=1.0, first_query=corner[0], first_key=corner[1], **mask)
    sizes = sizes_of((1, 352, 1, 8), (1, 576, 1, 8), call, by_keys=False)
    lists = tile_lists.tile_lists(call, sizes, tile_lists.Tiles(64, 128, 0, 0, False), None, False)
    for top, (full, count, *entries) in enumerate(lists.entries[0, 0].tolist()):
        tiles = dense[0, 0, 64 * top : 64 * top + 64].split(128, 1)
        whole = [n for n, x in enumerate(tiles) if x.all() and x.shape[1] == 128]
        partial = [n for n, x in enumerate(tiles) if x.any() and n not in whole]
        listed = [entry >> tile_lists.INDEX_SHIFT.value for entry in entries[:count]]
        assert (full, listed) == (len(whole), whole + partial)


@pytest.mark.parametrize(
    ("arguments", "kind", "words"),
    [
        ((torch.ones(2, 2),), TypeError, r"keep is torch.float32. It must be torch.bool"),
        ((blocks("xxx"),), ValueError, r"keep has shape \[1, 1, 1, 3\].*\[1, 1, 2, 2\].*200 keys"),
        ((blocks("x"), 96), ValueError, "block_size is 96. Pass a multiple of 64"),
        ((blocks("x"), (64, 64, 64)), TypeError, r"block_size is \(64, 64, 64\)"),
        (([[True]],), TypeError, "keep is a list"),
    ],
)
def test_a_bad_mask_is_named(arguments, kind, words):
    q = noise(1, 200, 1, 8)
    with pytest.raises(kind, match=words):
        ringlet.attention(q, q, q, mask=BlockSparseMask(*arguments))


def test_lists_too_long_to_index_are_refused():
    keep = torch.ones(1, dtype=torch.bool).expand(1, 40, 8192, 8192)
    call = Call(scale=1.0, block_mask=BlockSparseMask(keep))
    sizes = sizes_of((1, 2**20, 40, 8), (1, 2**20, 40, 8), call, by_keys=False)
    with pytest.raises(ringlet.UnsupportedError, match=r"40 different patterns.*fewer heads"):
        tile_lists.tile_lists(call, sizes, tile_lists.Tiles(128, 128, 0, 0, False), None, False)


def test_a_backend_that_cannot_skip_blocks_refuses_them():
    q, mask = noise(1, 200, 1, 8), BlockSparseMask(blocks("x.", "xx"))
    with pytest.raises(ringlet.UnsupportedError, match="block masks"):
        ringlet.attention(q, q, q, mask=mask, backend="cudnn")
    assert "block masks" in ringlet.explain(q, q, q, mask=mask).passed_over["cudnn"]
    assert tree_leaves(mask) == [mask.keep]


def test_it_compiles_as_one_graph():
    def attend(q, keep):
        return ringlet.attention(q, q, q, mask=BlockSparseMask(keep, 64), backend="reference")

    compiled, q = torch.compile(attend, fullgraph=True, backend="aot_eager"), noise(1, 100, 1, 8)
    for keep in (blocks("x.", ".x"), blocks(".x", "xx")):
        outs = [f(q.requires_grad_(), keep) for f in (compiled, attend)]
        gradients = [torch.autograd.grad(out.square().sum(), q)[0] for out in outs]
        assert torch.equal(*outs) and torch.allclose(*gradients, atol=1e-6)


@GPU
@pytest.mark.parametrize("backend", ["hopper", "triton"])
@pytest.mark.parametrize("is_dense", [False, True])
def test_the_mask_may_change_inside_a_cuda_graph(backend, is_dense):
    q = noise(1, 700, 2, 128).to("cuda", torch.bfloat16)
    patterns = [noise(2, *[700 if is_dense else 6] * 2, seed=n).cuda() > 0 for n in range(3)]
    keep, graph = patterns[0].clone(), torch.cuda.CUDAGraph()

    def attend(keep):
        mask = keep if is_dense else BlockSparseMask(keep)
        return ringlet.attention(q, q, q, mask=mask, backend=backend)

    attend(keep)
    with torch.cuda.graph(graph):
        out = attend(keep)
    for pattern in patterns:
        keep.copy_(pattern)
        graph.replay()
        assert torch.equal(out, attend(pattern))


@GPU
@pytest.mark.parametrize("precision", ["int8", "fp8"])
@pytest.mark.parametrize("size", [64, 128])
def test_a_block_mask_on_8_bits(precision, size):
    mask = BlockSparseMask(noise(2, 1024 // size, 1024 // size).cuda() > 0, size)
    dtype = torch.float8_e4m3fn if precision == "fp8" else torch.bfloat16
    qkv = [noise(1, 1000, 2, 128, seed=n).to("cuda", dtype) for n in range(3)]
    options = {"quantize": "always"} if precision == "int8" else {}
    out = ringlet.attention(*qkv, mask=mask, backend="hopper", **options)
    exact = oracle.attention(*[x.double() for x in qkv], mask=mask)[0]
    assert oracle.relative_error(out, exact) < (0.03 if precision == "int8" else 0.006)
