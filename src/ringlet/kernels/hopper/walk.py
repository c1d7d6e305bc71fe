"""Which columns a tile of rows sees. Rows are queries, or for dK and dV, keys.

The band, packing and padding reduce to one range of columns for each row. A walk takes steps across
the union of those ranges, and only the steps that leave their intersection are edges:

    . e e i i i e . .        i  inner
    . . e i i i e e .        e  edge

With a key mask, steps come from a list of the runs of keys that aren't wholly hidden.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..sizes import Sizes
from .registers import ROWS
from .tables import BEFORE, LEFT, PARTLY_HIDDEN, RECORD

_FAR = gl.constexpr(2**30)


@dataclass(frozen=True)
class Variant:
    """All that is fixed when a kernel is compiled, beside dtypes."""

    width: int  # the head size, rounded up to 64, 128 or 256
    groups: int  # warpgroups, of 64 rows each
    columns: int  # in one step
    stages: int  # steps held in shared memory
    plain: bool = False  # a forward with no option at all
    rows_are_keys: bool = False
    adds_dq: bool = False  # see `shared_dq`
    skips_dk: bool = False  # see `gradients`
    skips_dv: bool = False
    merges_lse: bool = False  # see `host.forward.Earlier`
    merges_out: bool = False
    packed: bool = False
    key_mask: bool = False
    softcap: bool = False
    dropout: bool = False
    fp8: bool = False  # of q and k: see `scaling`
    int8: bool = False


class Extras(NamedTuple):
    """A call's options. Those that the variant lacks hold stand-ins."""

    scale: Any  # from scores, after any soft cap's tanh, to logits in base 2
    before_tanh: Any  # the factor on scores
    rescale: Any  # of dropout
    seed: Any
    bounds: Any  # of packed sequences: int32 [2, rows]
    key_mask: Any  # bytes [batch, keys]
    key_runs: Any  # see `tables.list_key_runs`


class Walk(NamedTuple):
    batch: Any
    head: Any
    top: Any  # the first row
    start: Any  # the first column, or with a list of runs, the first record
    steps: Any
    inner_begin: Any  # the columns that all rows see
    inner_end: Any
    end: Any  # no row sees this column, or any after it
    slot: Any  # the batch of the result, of which each split of the keys has its own


@gluon.constexpr_function
def lists_runs(variant: Variant) -> bool:
    return variant.key_mask and not variant.rows_are_keys


@gluon.constexpr_function
def is_scaled(variant: Variant) -> bool:
    return variant.fp8 or variant.int8


@gluon.constexpr_function
def skew_mask(variant: Variant) -> int:
    return 15 if variant.dropout else 0


@gluon.jit
def skew(first: gl.tensor, V: gl.constexpr) -> gl.tensor:
    """Tiles start this far before 0, so that they hold whole patches of dropout bits."""
    return first & skew_mask(V)


@gluon.jit
def shown_keys(extras: Extras, batch: gl.tensor, keys: gl.tensor, count: gl.tensor) -> gl.tensor:
    inside = (keys >= 0) & (keys < count)
    return gl.load(extras.key_mask + batch.to(gl.int64) * count + keys, inside, 0) != 0


@gluon.jit
def row_ranges(
    sizes: Sizes, extras: Extras, batch: gl.tensor, rows: gl.tensor, V: gl.constexpr
) -> gl.tuple:
    """The first column that each row sees, and the one after its last."""
    real = (rows >= 0) & (rows < sizes.rows)
    first = gl.maximum(rows + sizes.lo, 0)
    stop = gl.where(real, gl.minimum(rows + sizes.hi + 1, sizes.columns), 0)
    if V.packed:
        first = gl.maximum(first, gl.load(extras.bounds + rows, real, 0))
        stop = gl.minimum(stop, gl.load(extras.bounds + sizes.rows + rows, real, 0))
    if V.key_mask and V.rows_are_keys:
        stop = gl.where(shown_keys(extras, batch, rows, sizes.rows), stop, 0)
    return first, stop


@gluon.jit
def plan_walk(
    sizes: Sizes, extras: Extras, batch: gl.tensor, head: gl.tensor, top: gl.tensor, V: gl.constexpr
) -> Walk:
    """Run by one warp."""
    begin, end = gl.to_tensor(_FAR), gl.to_tensor(0)
    inner_begin, inner_end = end, begin
    for group in gl.static_range(gl.constexpr(V.groups)):
        rows = top + group * ROWS + gl.arange(0, ROWS, gl.BlockedLayout([1], [32], [1], [0]))
        first, stop = row_ranges(sizes, extras, batch, rows, V)
        begin = gl.minimum(begin, gl.min(gl.where(first < stop, first, _FAR), 0))
        end = gl.maximum(end, gl.max(gl.where(first < stop, stop, 0), 0))
        if not V.adds_dq:  # Rows outside the tensor aren't stored, so they needn't be masked.
            real = (rows >= 0) & (rows < sizes.rows)
            first, stop = gl.where(real, first, 0), gl.where(real, stop, _FAR)
        inner_begin = gl.maximum(inner_begin, gl.max(first, 0))
        inner_end = gl.minimum(inner_end, gl.min(stop, 0))

    ALIGN: gl.constexpr = V.columns if lists_runs(V) or V.adds_dq or V.int8 else skew_mask(V) + 1
    before = skew(sizes.first_column, V)
    start = (gl.minimum(begin, end) + before) // ALIGN * ALIGN
    steps = gl.where(begin < end, gl.cdiv(end + before - start, V.columns), 0)
    if lists_runs(V):
        records = batch * (gl.cdiv(sizes.columns + before, V.columns) + 1)
        counts = extras.key_runs + (records + start // V.columns) * RECORD + BEFORE
        skipped = gl.load(counts)
        start, steps = records + skipped, gl.load(counts + steps * RECORD) - skipped
    else:
        start -= before
    return Walk(batch, head, top, start, steps, inner_begin, inner_end, end, batch)


@gluon.jit
def split_walk(
    walk: Walk, split: gl.tensor, splits: gl.tensor, batches: gl.tensor, V: gl.constexpr
) -> Walk:
    """One of several runs of a walk's steps, as even as they can be."""
    first, stop = walk.steps * split // splits, walk.steps * (split + 1) // splits
    start = walk.start + first * (1 if lists_runs(V) else V.columns)
    inner = walk.inner_begin, walk.inner_end
    slot = split * batches + walk.batch
    return Walk(walk.batch, walk.head, walk.top, start, stop - first, *inner, walk.end, slot)


@gluon.jit
def run_record(extras: Extras, walk: Walk, step: gl.tensor) -> gl.tensor:
    return extras.key_runs + (walk.start + step) * RECORD


@gluon.jit
def left_of(extras: Extras, walk: Walk, step: gl.tensor, V: gl.constexpr) -> gl.tensor:
    """A step's first column."""
    if lists_runs(V):
        return gl.load(run_record(extras, walk, step) + LEFT)
    else:
        return walk.start + step * V.columns


@gluon.jit
def is_edge(
    extras: Extras, walk: Walk, step: gl.tensor, left: gl.tensor, V: gl.constexpr
) -> gl.tensor:
    edge = left + V.columns > walk.inner_end
    if not V.plain:
        edge |= left < walk.inner_begin
    if lists_runs(V):
        edge |= gl.load(run_record(extras, walk, step) + PARTLY_HIDDEN) != 0
    return edge
