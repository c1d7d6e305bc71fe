"""A block as our kernels see it: rows, which a program owns, and columns, which it visits."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from .call import Call


class Sizes(NamedTuple):
    rows: Any
    columns: Any
    heads: Any
    group: Any  # query heads for each K/V head
    lo: Any  # the band of column - row
    hi: Any
    first_head: Any  # global positions of the corner
    first_row: Any
    first_column: Any
    threshold: Any  # of dropout


def sizes_of(q_shape: Sequence[int], k_shape: Sequence[int], call: Call, by_keys: bool) -> Sizes:
    """The rows are queries, or with `by_keys`, keys."""
    (_, queries, heads, _), (_, keys, kv_heads, _) = q_shape, k_shape
    lo = -queries if call.lo is None else call.lo
    hi = keys if call.hi is None else call.hi
    top, left, group = call.first_query, call.first_key, heads // kv_heads
    threshold = call.dropout.threshold if call.dropout else 0
    if by_keys:
        return Sizes(keys, queries, heads, group, -hi, -lo, call.first_head, left, top, threshold)
    return Sizes(queries, keys, heads, group, lo, hi, call.first_head, top, left, threshold)


def tile_widths(head_size: int, value_size: int) -> tuple[int, int]:
    """The columns of a tile of K and of V in a Triton kernel: powers of 2 that a GEMM can take.

    Tiles under 64 wide each have a swizzle of their own. If two that differ in it take turns at one
    address in shared memory, ptxas 12.8 builds a wgmma's descriptor from a stale register, and the
    result is wrong. So the narrower one is widened to the other's swizzle.
    """
    widths = [max(1 << (size - 1).bit_length(), 16) for size in (head_size, value_size)]
    least = min(max(widths), 64)
    return max(widths[0], least), max(widths[1], least)
