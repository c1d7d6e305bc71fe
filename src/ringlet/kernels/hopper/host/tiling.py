"""Tile sizes, and the division of the work among the SMs. This is arithmetic alone."""

import dataclasses
import math
from typing import Any

from ...common.call import Call
from ...common.sizes import Sizes
from ..compat import FITS_LEAN_STEPS, FITS_THREE_GROUPS_ON_PANELS, MAY_PAIR
from ..panels import padded_width
from ..registers import ROWS
from ..variant import OPTIONS, Variant, is_scaled
from .arguments import is_banded, option_flags, tiles_in_head

# Stream-K's fix-up takes about as long as this many steps.
_FIXUP_COST = 2
# A failed shared tile is redone whole by one program. So that this stays within a bounded multiple
# of the usual time, Stream-K may shorten the kernel to this fraction at most.
_SHORTEST = 0.8
# Looking for steep rows takes about a twentieth of a step, so shorter tiles leave it out.
_LEAST_TO_ADAPT = 16
# Split-KV has to save this many steps. That is about what its second launch costs the host.
_SPLITTING_COST = 8
# Storing a tile's gradients in fp32 and summing them later takes about this many steps.
_SUMMING_COST = 8


def forward_variant(
    widths: tuple[int, int], rows: int, keys: int, band: int | None, **fields: Any
) -> Variant:
    """`band` is the most keys that a banded row sees, and `fields` are the rest of the variant."""
    return Variant(*widths, *_forward_tiling(widths[0], rows, keys, band, fields), **fields)


def _forward_tiling(
    width: int, rows: int, keys: int, band: int | None, fields: dict[str, Any]
) -> tuple[int, int, int]:
    """Warpgroups, keys in a step, and stages, as shared memory allows."""
    columns, stages = {64: (128, 4), 192: (64, 3), 256: (64, 2)}.get(width, (128, 2))
    busy = any(map(fields.get, OPTIONS))  # They take registers.
    is_8_bit = fields.get("fp8") or fields.get("int8")
    if fields.get("fp8_values"):
        return 1, columns, 4
    if fields.get("bias") == "full":  # Its tiles take shared memory.
        return 2, 128 if width == 64 else 64, 3
    if is_8_bit and width == 128:  # 8-bit keys leave room for more stages.
        stages = 3 if busy else 4
    if rows <= ROWS.value and width <= 128 and not busy:
        return 1, columns, stages
    if width > 96 or busy or (band is not None and band < 4096):
        return 2, columns, stages
    if width == 64 and keys <= columns and not is_8_bit:  # In one step, nothing would overlap.
        return 2, 64, stages
    # Here the softmax takes about as long as the GEMMs, and a third warpgroup hides it better. But
    # taller tiles waste more, both past the last query and along the edge of a band.
    wasted = -rows % (3 * ROWS.value) - -rows % (2 * ROWS.value)
    if wasted > rows // 16 or not (width == 64 or FITS_THREE_GROUPS_ON_PANELS):
        return 2, columns, stages
    return 3, 128 if width == 64 else 64, 3  # Registers limit the step; named barriers, the stages.


def plain_variant(variant: Variant, call: Call, tiles: int, sms: int) -> Variant:
    """The variant for Stream-K.

    A lone warpgroup stalls between tiles, so with several waves, a second program fills the gaps.
    Wider heads gain nothing by that, and pairs would spread to the SMs that are meant to be spare.
    """
    is_small = variant.groups == 1 and variant.width == 64 and not is_scaled.fn(variant)
    if MAY_PAIR and is_small and tiles > sms and not call.spare_multiprocessors:
        return dataclasses.replace(variant, plain=True, paired=True, stages=2)
    return dataclasses.replace(variant, plain=True)


def stream_k(tiles: int, steps: int, sms: int, may_share: bool) -> tuple[int, ...]:
    """The grid's size, and then the fields of a `StreamK`."""
    waves, left_over = divmod(tiles, sms)
    even_share = -(-left_over * steps // sms)
    share = max(even_share, math.ceil(steps * (_SHORTEST - waves)), steps // 8, 1)
    adapts = int(may_share and waves > 0 and steps >= _LEAST_TO_ADAPT)
    if may_share and left_over and share + _FIXUP_COST < steps:
        return sms, steps, tiles - left_over, share, left_over * steps, adapts
    return min(tiles, sms), steps, tiles, 0, 0, adapts


def splits_for(tiles: int, steps: int, sms: int) -> int:
    """Split-KV: into how many runs of keys to cut each tile, if there are too few for the SMs."""
    splits = max(min(sms // tiles, steps // 2), 1)
    return splits if steps - -(-steps // splits) >= _SPLITTING_COST else 1


def backward_variants(widths: tuple[int, int], call: Call) -> list[Variant]:
    """The passes: over the keys for dK and dV, and over the queries unless those add to dQ."""
    options = option_flags(call)
    width, has_tiles = padded_width.fn(widths[0]), options.get("bias") == "full"
    busy = bool(options.keys() & {"softcap", "dropout"})

    def variant(by_keys: bool, **fields: Any) -> Variant:
        """Steps are as wide as the registers allow, beside one accumulator or two."""
        columns = 64 if width == 256 or has_tiles or (width == 128 and (by_keys or busy)) else 128
        is_large = columns * width == 128 * 128 or (has_tiles and width == 128)
        fields = options | fields | {"rows_are_keys": by_keys}
        return Variant(*widths, 2, columns, 2 if is_large else 3, **fields)

    by_queries = variant(False, bias_grad="")  # A pass over the keys adds the bias's gradient.
    if widths[1] > 128 or (width == 256 and (busy or not FITS_LEAN_STEPS)):
        return [variant(True, skips_dv=True), variant(True, skips_dk=True), by_queries]
    if call.deterministic or (width == 64 and has_tiles):  # Each warpgroup needs 64 x 64 of dQ.
        return [variant(True), by_queries]
    return [variant(True, adds_dq=True)]


def heads_to_spread(sizes: Sizes, variant: Variant, span: int, sms: int) -> int:
    """How many heads to work on together, so that programs don't queue at the same sums of dQ.

    They do if all of a head's queries fit in one step.
    """
    if not variant.adds_dq or sizes.columns > variant.columns:
        return 1
    return min(tiles_in_head(sizes, variant), sms) // span


def span_for(call: Call, sizes: Sizes, variant: Variant, tiles: int, sms: int) -> int:
    """Over how many of a group's query heads one program sums dK and dV. Fewer make more tiles."""
    steps = -(-sizes.columns // variant.columns)

    def duration(span: int) -> float:
        parts = sizes.group // span
        waves = tiles * parts / sms
        # A band's tiles are half as long on average, and the short ones fill the gaps.
        longest_tiles = max(waves / 2, 1) if is_banded(call) else math.ceil(waves)
        return longest_tiles * steps * span + (parts > 1) * waves * _SUMMING_COST

    return min(
        (span for span in range(sizes.group, 0, -1) if sizes.group % span == 0), key=duration
    )
