from hypothesis import given
from hypothesis import strategies as st

from ringlet.backends.cpu import Cpu
from ringlet.masks.band import Block, cut

RANGES = st.builds(lambda start, n: range(start, start + n), st.integers(0, 9), st.integers(0, 12))
BLOCKS = st.builds(
    lambda queries, keys, lo, width: Block(queries, keys, lo, lo + width),
    RANGES,
    RANGES,
    st.integers(-20, 20),
    st.integers(0, 40),
)


def pairs(block):
    if block is None:
        return []
    return [(i, j) for i in block.queries for j in block.keys if block.lo <= j - i <= block.hi]


@given(BLOCKS, RANGES, RANGES)
def test_clip_keeps_exactly_the_pairs_inside(block, queries, keys):
    inside = [(i, j) for i, j in pairs(block) if i in queries and j in keys]
    clipped = block.clip(queries, keys)
    assert pairs(clipped) == inside
    if clipped:
        assert clipped.area == len(inside)
        assert clipped.is_full == (len(inside) == len(clipped.queries) * len(clipped.keys))


@given(BLOCKS)
def test_cut_gives_each_pair_once_in_shapes_that_the_kernel_accepts(block):
    trimmed = block.clip(block.queries, block.keys)
    parts = list(cut(trimmed, Cpu().accepts)) if trimmed else []
    assert sorted(pair for part in parts for pair in pairs(part)) == pairs(block)
    assert all(part.is_full or Cpu().accepts(part) for part in parts)
