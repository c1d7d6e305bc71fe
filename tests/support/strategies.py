"""Hypothesis strategies for calls and degrees."""

import torch
from hypothesis import strategies as st

from ringlet import BlockSparseMask
from tests.support.cases import Case, noise, offsets
from tests.support.flex import FlexMask

LENGTHS = st.sampled_from([0, 1, 2, 3, 5, 7, 13, 16, 31, 37, 48, 53])
LENGTHS_OF_BLOCKS = st.sampled_from([129, 192, 200, 257, 321])
DEGREES = st.sampled_from([(r, u) for r in range(1, 17) for u in range(1, 16 // r + 1)])


@st.composite
def block_masks(draw, batch, heads, queries, keys):
    def perhaps_shared():
        return [draw(st.sampled_from([n, 1])) for n in (batch, heads)]

    size = draw(st.tuples(*[st.sampled_from([64, 128, 192])] * 2))
    seed = draw(st.integers(0, 9))
    mask = FlexMask.random(perhaps_shared(), perhaps_shared(), queries, keys, size, seed)
    return BlockSparseMask(mask.kinds > 0, size) if draw(st.integers(0, 2)) == 2 else mask


@st.composite
def cases(draw, most_heads=9, has_block_mask=False):
    def sometimes():
        return draw(st.integers(0, 3)) == 3

    lengths, reach = (LENGTHS_OF_BLOCKS, 150) if has_block_mask else (LENGTHS, 20)
    queries = draw(lengths)
    keys = draw(lengths) if sometimes() else queries
    batch, heads = draw(st.integers(1, 2)), draw(st.integers(1, most_heads))
    kv_heads = draw(st.sampled_from([n for n in range(1, heads + 1) if heads % n == 0]))
    options = {"causal": draw(st.booleans())}
    if sometimes():
        sequences, batch = draw(st.integers(1, 4)), 1
        for name, tokens in [("cu_seqlens_q", queries), ("cu_seqlens_k", keys)]:
            if name == "cu_seqlens_q" or keys != queries or sometimes():
                ends = st.lists(st.integers(0, tokens), min_size=sequences, max_size=sequences)
                options[name] = offsets(0, *sorted(draw(ends)))
    if sometimes():
        options["window"] = draw(st.tuples(*[st.none() | st.integers(-1, reach)] * 2))
    if sometimes():
        options["key_mask"] = noise(batch, keys) > draw(st.sampled_from([-1, 0, 1, 9]))
    if has_block_mask:
        options["mask"] = draw(block_masks(batch, heads, queries, keys))
    elif sometimes():
        mask = noise(*(draw(st.sampled_from([n, 1])) for n in (batch, heads, queries, keys)))
        additive = mask.masked_fill(mask < -1, -torch.inf)
        options["mask"] = mask > 0 if draw(st.booleans()) else additive
    if sometimes():
        options["softcap"] = 2.0
    if sometimes():
        options["sinks"] = noise(heads)
    if sometimes():
        options["dropout_p"] = draw(st.sampled_from([0.001, 0.3, 0.9, 1]))
        options["seed"] = torch.tensor([draw(st.integers(-(2**63), 2**63 - 1))])
    return Case(
        queries=queries,
        keys=keys,
        batch=batch,
        heads=heads,
        kv_heads=kv_heads,
        size=8,
        value_size=5 if sometimes() else 8,
        options=options,
        dtype=torch.float64,
        layout=draw(st.sampled_from(["bshd", "bhsd", "sbhd"])),
        order=draw(st.sampled_from(["contiguous", "zigzag", "striped"])),
        through_lse=sometimes(),
        deterministic=sometimes(),
    )
