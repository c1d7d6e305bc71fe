"""Tile sizes, and the division of the work among the SMs. This is arithmetic alone."""

import math
from typing import Any

from ...common.call import Call
from ...common.sizes import Sizes
from ..registers import ROWS
from ..variant import Variant
from .arguments import is_banded, option_flags

# Stream-K's fix-up takes about as long as this many steps.
_FIXUP_COST = 2
# A failed shared tile is redone whole by one program. So that this stays within a bounded multiple
# of the usual time, Stream-K may shorten the kernel to this fraction at most.
_SHORTEST = 0.8
# Split-KV has to save this many steps. That is about what its second launch costs the host.
_SPLITTING_COST = 8
# Storing a tile's gradients in fp32 and summing them later takes about this many steps.
_SUMMING_COST = 8


def forward_tiling(
    width: int, rows: int, band: int | None, options: dict[str, Any], eight_bit: bool = False
) -> tuple[int, int, int]:
    """Warpgroups, keys in a step, and stages.

    `band` is the most keys that a banded row sees, and `options` are from `option_flags`.
    """
    columns, stages = {64: (128, 4), 128: (128, 2), 256: (64, 2)}[width]  # as shared memory allows
    busy = bool(options)  # They take registers.
    if options.get("bias") == "full":  # Its tiles take shared memory.
        return 2, 128 if width == 64 else 64, 3
    if eight_bit and width == 128:  # 8-bit keys leave room for more stages.
        stages = 3 if busy else 4
    if rows <= ROWS.value and width <= 128 and not busy:
        return 1, columns, stages
    if width > 64:
        return 2, columns, stages
    # Here the softmax takes as long as the GEMMs, and a third warpgroup hides it better. But
    # taller tiles waste more, both past the last query and along the edge of a band.
    wasted = -rows % (3 * ROWS.value) - -rows % (2 * ROWS.value)
    if busy or (band is not None and band < 4096) or wasted > rows // 8:
        return 2, columns, stages
    return 3, columns, 3  # See Note [Named barriers].


def stream_k(tiles: int, steps: int, sms: int, may_share: bool) -> tuple[int, ...]:
    """The grid's size, and then the fields of a `StreamK`."""
    waves, left_over = divmod(tiles, sms)
    even_share = -(-left_over * steps // sms)
    share = max(even_share, math.ceil(steps * (_SHORTEST - waves)), steps // 8, 1)
    if may_share and left_over and share + _FIXUP_COST < steps:
        return sms, steps, tiles - left_over, share, left_over * steps
    return min(tiles, sms), steps, tiles, 0, 0


def splits_for(tiles: int, steps: int, sms: int) -> int:
    """Split-KV: into how many runs of keys to cut each tile, if there are too few for the SMs."""
    splits = max(min(sms // tiles, steps // 2), 1)
    return splits if steps - -(-steps // splits) >= _SPLITTING_COST else 1


def backward_variant(width: int, call: Call, by_keys: bool) -> Variant:
    """Steps are as wide as the registers allow, beside one accumulator or two."""
    options = option_flags(call)
    if not by_keys:  # The other pass adds the bias's gradient.
        options.pop("bias_grad", None)
    busy, has_tiles = options.keys() & {"softcap", "dropout"}, options.get("bias") == "full"
    columns = 64 if width == 256 or has_tiles or (width == 128 and (by_keys or busy)) else 128
    return Variant(
        width,
        groups=2,
        columns=columns,
        stages=2 if columns * width == 128 * 128 or (has_tiles and width == 128) else 3,
        rows_are_keys=by_keys,
        adds_dq=by_keys and columns * width == 2 * 64 * 64 and not call.deterministic,
        **options,
    )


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
