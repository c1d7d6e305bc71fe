"""FlexAttention's `BlockMask` on our kernels. tests/dispatch/test_flex_mask.py has its checks."""

import contextlib
import dataclasses

import pytest
import torch
from hypothesis import given, settings
from torch.nn.attention.flex_attention import create_block_mask

import ringlet
from ringlet.kernels.common import tile_lists
from ringlet.kernels.common.call import Call
from ringlet.kernels.common.sizes import sizes_of
from ringlet.masks.block_sparse import PartialBlocks
from tests.support import oracle
from tests.support.cases import GPU, Case, noise, offsets, on
from tests.support.flex import FULL, HIDDEN, PARTIAL, FlexMask
from tests.support.interpreter import checking_addresses
from tests.support.strategies import cases
from tests.support.threads import simulate

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
KERNELS = [on("triton", torch.float16 if DEVICE == "cpu" else None), on("hopper")]
ON_GPU = pytest.mark.parametrize("backend", ["hopper", "triton"])
checked = checking_addresses if DEVICE == "cpu" else contextlib.nullcontext


@pytest.mark.usefixtures("poisoned")
@pytest.mark.parametrize("place", KERNELS)
def test_with_every_option(place):
    """The lists are shared, so only the mask_mod tells the heads of a GQA group apart."""
    mask = FlexMask.random((1, 1), (1, 2), 150, 150, (64, 128))
    mask.kinds[0, 0] = torch.tensor([[PARTIAL, FULL], [FULL, HIDDEN], [PARTIAL, PARTIAL]])
    options = {"mask": mask, "window": (120, 90), "key_mask": noise(1, 150) > -1, "softcap": 4.0}
    options |= {"cu_seqlens_q": offsets(0, 9, 145), "sinks": noise(2)}
    options |= {"dropout_p": 0.3, "seed": torch.tensor([5])}
    with checked():
        Case(150, heads=2, kv_heads=1, size=16, options=options, **place).check()


@pytest.mark.usefixtures("poisoned")
@pytest.mark.parametrize(
    ("tiles", "corner", "of_lists", "of_blocks"),
    [
        (tile_lists.Tiles(128, 128, 0, 0, False), (0, 0), (1, 2), (1, 1)),
        (tile_lists.Tiles(128, 128, 5, 3, False), (37, 99), (1, 1), (2, 1)),
        (tile_lists.Tiles(128, 64, 0, 0, True), (100, 1), (1, 1), (1, 2)),
    ],
)
def test_the_bits_that_hopper_reads(tiles, corner, of_lists, of_blocks):
    """At its tile sizes, wherever a shard starts. A key mask gives each batch entry its lists."""
    lengths, size = (260, 300), (128, 192)
    kinds = FlexMask.random(of_lists, (1, 1), *lengths, size, seed=1).kinds
    count = int((kinds == PARTIAL).sum())
    places = torch.full_like(kinds, -1).masked_scatter(kinds == PARTIAL, torch.arange(count))
    blocks = noise(count, *of_blocks, *size) > 0
    shown = torch.ones(2, 2, 3 * size[0], 2 * size[1], dtype=torch.bool)
    for block, (_, h, i, j) in zip(blocks, (kinds == PARTIAL).nonzero().tolist(), strict=True):
        heads = slice(h, h + 1) if of_lists[1] > 1 else slice(None)
        shown.unflatten(3, (2, -1)).unflatten(2, (3, -1))[:, heads, i, :, j] = block
    shown = shown[..., corner[0] : lengths[0], corner[1] : lengths[1]]
    kept = oracle.blocks_as_dense(kinds > 0, size, *lengths)[..., corner[0] :, corner[1] :]
    call = Call(
        scale=1.0,
        block_mask=ringlet.BlockSparseMask((kinds > 0).to(DEVICE), size),
        partial_blocks=PartialBlocks(places.to(DEVICE, torch.int32), blocks.to(DEVICE)),
        key_mask=torch.ones(2, shown.shape[3], dtype=torch.bool, device=DEVICE),
        first_query=corner[0],
        first_key=corner[1],
    )
    sizes = sizes_of((2, shown.shape[2], 2, 8), (2, shown.shape[3], 2, 8), call, tiles.by_keys)
    with checked():
        lists = tile_lists.tile_lists(call, sizes, tiles, None, wants_bits=False)
    assert tile_lists.differs_by_head(call) == (2 in (of_lists[1], of_blocks[1]))

    expected = (shown & kept).mT if tiles.by_keys else shown & kept
    entries, slots = (x.cpu().expand(2, 2, -1, -1) for x in (lists.entries, lists.slots))
    bits, column = lists.slot_bits.cpu().expand(-1, 2, 2, -1, -1), torch.arange(tiles.columns)
    found = torch.zeros(2, 2, 3, tiles.rows, 6, tiles.columns, dtype=torch.bool)
    for b, h, row in torch.ones(entries.shape[:3]).nonzero().tolist():
        full, listed, *rest = entries[b, h, row].tolist()
        for step, (entry, slot) in enumerate(
            zip(rest[:listed], slots[b, h, row, 2:], strict=False)
        ):
            assert slot == -1 or (step >= full and entry & tile_lists.PARTIAL.value)
            words = bits[slot, b, h] if slot >= 0 else torch.tensor([[-1] * 4])
            tile = words[:, column // 2 % 4] >> (column // 8 * 2 + column % 2) & 1
            found[b, h, row, :, entry >> tile_lists.INDEX_SHIFT.value] = tile
    found = found.flatten(4).flatten(2, 3)[..., tiles.row_skew :, tiles.column_skew :]
    found = found[..., : sizes.rows, : sizes.columns] & (kept.mT if tiles.by_keys else kept)
    assert found.equal(expected)


@pytest.mark.parametrize("place", KERNELS)
def test_in_a_ring_whose_borders_fall_inside_blocks(ranks, place):
    options = {"mask": FlexMask.random((1, 1), (1, 1), 150, 150, seed=2)}
    case = Case(150, heads=1, size=16, options=options, **place)
    if DEVICE == "cpu":  # Triton's interpreter has global state, so threads can't stand in.
        case.check(ranks(2).run(case.run, ringlet.ContextParallelConfig(2)))
    else:
        case.check(simulate(case.run, 2, 1))


@GPU
@ON_GPU
@pytest.mark.usefixtures("poisoned")
@pytest.mark.parametrize("degrees", [(1, 1), (3, 1), (2, 2)], ids=str)
@settings(max_examples=4)  # Each compiles kernels of its own.
@given(case=cases(most_heads=4, has_block_mask=True))
def test_any_call_under_any_strategy(backend, degrees, case):
    place = {"backend": backend, "device": "cuda", "dtype": torch.bfloat16}
    case = dataclasses.replace(case, **place, size=64, value_size=64, through_lse=False)
    case.check(simulate(case.run, *degrees))


@GPU
@ON_GPU
@pytest.mark.parametrize("of_lists", [(1, 1), (2, 4)], ids=str)
@pytest.mark.parametrize("of_table", [(1, 1), (2, 4)], ids=str)
@pytest.mark.parametrize("queries", [1, 1500])
def test_many_tiles_and_split_keys(backend, of_lists, of_table, queries):
    keys = 1500 if queries > 1 else 9000
    options = {"mask": FlexMask.random(of_lists, of_table, queries, keys, (128, 128))}
    place = {"backend": backend, "device": "cuda", "dtype": torch.bfloat16}
    Case(queries, keys, batch=2, heads=4, kv_heads=2, size=128, options=options, **place).check()


@GPU
@pytest.mark.parametrize("precision", ["int8", "fp8"])
def test_on_8_bits(precision):
    mask = FlexMask.random((1, 1), (1, 2), 1000, 1000, (128, 128))
    dtype = torch.float8_e4m3fn if precision == "fp8" else torch.bfloat16
    qkv = [noise(1, 1000, 2, 128, seed=n).to("cuda", dtype) for n in range(3)]
    options = {"quantize": "always"} if precision == "int8" else {}
    out = ringlet.attention(*qkv, mask=mask.on("cuda"), backend="hopper", **options)
    exact = oracle.attention(*[x.double() for x in qkv], mask=mask)[0]
    assert oracle.relative_error(out, exact) < (0.03 if precision == "int8" else 0.006)


@GPU
@ON_GPU
@pytest.mark.parametrize("is_compiled", [False, True])
def test_the_lists_and_a_captured_tensor_may_change_inside_a_cuda_graph(backend, is_compiled):
    q, graph = noise(1, 700, 2, 128).to("cuda", torch.bfloat16), torch.cuda.CUDAGraph()
    patterns = [FlexMask.random((1, 2), (1, 1), 700, 700, (128, 128), seed) for seed in range(3)]
    patterns.sort(key=lambda each: -(each.kinds == PARTIAL).sum())
    table = patterns[0].table.cuda()
    mask = dataclasses.replace(patterns[0], table=table).on("cuda")
    lists = mask.kv_num_blocks, mask.kv_indices, mask.full_kv_num_blocks, mask.full_kv_indices

    def attend(mask):
        return ringlet.attention(q, q, q, mask=mask, backend=backend)

    captured = torch.compile(attend, fullgraph=True) if is_compiled else attend
    captured(mask)
    with torch.cuda.graph(graph):
        out = captured(mask)
    for pattern in patterns:
        for old, new in zip((table, *lists), (pattern.table, *pattern.lists("cuda")), strict=True):
            old.copy_(new)
        graph.replay()
        assert torch.equal(out, attend(pattern.on("cuda")))


@GPU
@ON_GPU
def test_a_long_mask_takes_little_memory_and_no_second_wait(backend):
    tokens = 2**16
    mask = torch.compile(create_block_mask)(lambda b, h, i, j: i >= j, None, None, tokens, tokens)
    q = torch.zeros(1, tokens, 8, 64, device="cuda", dtype=torch.bfloat16)
    ringlet.attention(q, q, q, mask=mask, return_lse=True, backend=backend)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    torch.cuda.set_sync_debug_mode("error")
    try:
        _, lse = ringlet.attention(q, q, q, mask=mask, return_lse=True, backend=backend)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.cuda.max_memory_allocated() - before < tokens**2 / 16
    torch.testing.assert_close(lse[0, -1], torch.arange(1, tokens + 1, device="cuda").log())
