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
