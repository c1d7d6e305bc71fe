"""GEMMs over head sizes that aren't powers of 2.

Note [Panels]
Triton's shapes are powers of 2, so a tile of another width is a tuple of panels, side by side. A
GEMM that sums over the width chains one GEMM for each panel. One whose result has that width keeps
an accumulator for each panel. Each is a commit group of its own, which waits have to count.

    width    panels        in shared memory
    80, 96   64, 16 or 32  one tile of 128 columns, whose rest TMA fills with zeros
    192      64, 64, 64    a tile for each panel, as 256 columns wouldn't fit
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from .registers import ROWS, accumulator, as_operand, side_by_side


@gluon.constexpr_function
def padded_width(width: int) -> int:
    return 1 << (width - 1).bit_length()


@gluon.constexpr_function
def stored_width(width: int) -> int:
    """That of a tile in shared memory, and of TMA's box."""
    return 64 if width == 192 else padded_width(width)


@gluon.constexpr_function
def stored_tiles(width: int) -> int:
    return 3 if width == 192 else 1


@gluon.jit
def panels_of(tiles: gl.tuple, WIDTH: gl.constexpr) -> gl.tuple:
    if WIDTH < tiles[0].shape[1]:
        return tiles[0].slice(0, 64, dim=1), tiles[0].slice(64, WIDTH - 64, dim=1)
    else:
        return tiles


@gluon.jit
def rows_of(panels: gl.tuple, GROUP: gl.constexpr) -> gl.tuple:
    return [panel.slice(GROUP * ROWS, ROWS) for panel in panels]


@gluon.jit
def zero_sums(WIDTH: gl.constexpr) -> gl.tuple:
    if WIDTH == 192:
        return accumulator(64), accumulator(64), accumulator(64)
    elif WIDTH < padded_width(WIDTH):
        return accumulator(64), accumulator(WIDTH - 64)
    else:
        return (accumulator(WIDTH),)


@gluon.jit
def start_dots(left: gl.tuple, right: gl.tuple) -> gl.tensor:
    """The dot products of each row on the left with each row on the right."""
    dots = accumulator(right[0].shape[0])
    for i in gl.static_range(len(left)):
        dots = warpgroup_mma(left[i], right[i].permute([1, 0]), dots, use_acc=i > 0, is_async=True)
    return dots


@gluon.jit
def start_sums(weights: gl.tensor, panels: gl.tuple, sums: gl.tuple) -> gl.tuple:
    """Add the panels' rows to `sums`, with 16-bit weights from the registers."""
    pending = ()
    for i in gl.static_range(len(panels)):
        operand = as_operand(weights, panels[i].shape[1])
        pending += (warpgroup_mma(operand, panels[i], sums[i], is_async=True),)  # type: ignore[assignment]
    return pending


@gluon.jit
def wait_for_sums(LATER_GROUPS: gl.constexpr, pending: gl.tuple) -> gl.tuple:
    sums = warpgroup_mma_wait(LATER_GROUPS, deps=pending)
    return (sums,) if len(pending) == 1 else sums


@gluon.jit
def _widened(panel: gl.tensor, WIDTH: gl.constexpr) -> gl.tensor:
    for _ in gl.static_range(2):
        if panel.shape[1] < WIDTH:
            panel = side_by_side(panel, accumulator(panel.shape[1]))
    return panel


@gluon.jit
def joined(sums: gl.tuple) -> gl.tensor:
    """One accumulator, padded with zeros to a power of 2. The zeros take no registers."""
    if len(sums) == 1:
        return sums[0]
    elif len(sums) == 2:
        return side_by_side(sums[0], _widened(sums[1], 64))
    else:
        return side_by_side(side_by_side(sums[0], sums[1]), _widened(sums[2], 128))
