"""The softmax of one warpgroup's rows, a tile of scores at a time, in base 2.

Note [Fixed shift]
Softmax needs some shift that keeps its terms in range, not the row's maximum. bf16 has the range
of fp32, so the first tile's maximum will do for the whole row, and the loop loses its running
maximum and its rescaling: a third of its instructions. It goes wrong only by overflow, and an
overflow never heals, so `trusted` finds it afterwards. Such rows are computed again, carefully.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .compat import uniform
from .registers import by_lane, half_of

FIXED = gl.constexpr(0)  # see Note [Fixed shift]
RUNNING = gl.constexpr(1)  # the running maximum, because fp16 lacks the range for FIXED
CAREFUL = gl.constexpr(2)  # the same, and safe for scores and values of any size

# A merge may flush a weight below 2**-126 to zero. Under this limit, that loses less than 2**-30.
_LARGEST_TOTAL = gl.constexpr(2.0**96)
_STEEP = gl.constexpr(2.0**32)  # a weight from which large values could overflow
UNSET = gl.constexpr(-(2.0**127))  # the shift of a row that has seen no key


@gluon.jit
def lane_sums(weights: gl.tensor) -> gl.tensor:
    """Each thread's part of the row sums, so that lanes exchange them only once for a row."""
    return gl.sum(gl.sum(by_lane(weights), 3), 1)


@gluon.jit
def _down_rows(x: gl.tensor) -> gl.tensor:
    """A scalar, or one value for each row, ready to broadcast over scores."""
    return x[:, None] if len(x.shape) == 1 else x


@gluon.jit
def row_shift(scores: gl.tensor, scale: gl.tensor, MODE: gl.constexpr) -> gl.tensor:
    """The rows' maxima: scaled already, except for CAREFUL."""
    if MODE == CAREFUL:
        return gl.maximum(gl.max(scores, 1), -3.4e38)
    else:
        return gl.maximum(gl.max(scores, 1) * scale, UNSET)


@gluon.jit
def settled(shift: gl.tensor, scores: gl.tensor, scale: gl.tensor) -> gl.tensor:
    """A row that has seen no key has no sums to rescale, so it can still choose its fixed shift."""
    return gl.where(shift == UNSET, row_shift(scores, scale, FIXED), shift)


@gluon.jit
def weigh(
    scores: gl.tensor, shift: gl.tensor, scale: gl.tensor, headroom: gl.tensor, MODE: gl.constexpr
) -> gl.tensor:
    if MODE == CAREFUL:
        # Subtracting first keeps the maximum at exactly 0, however large the scores are. The
        # headroom keeps the weights' sum under 1, so that no sum of values can overflow.
        return gl.exp2((scores - shift[:, None]) * scale - headroom)
    else:
        return gl.exp2(scores * _down_rows(scale) - shift[:, None])


@gluon.jit
def weigh_half(
    scores: gl.tensor, HALF: gl.constexpr, shift: gl.tensor, scale: gl.tensor, totals: gl.tensor
) -> gl.tuple:
    """The weights of half of the columns under a fixed shift, and the totals with them."""
    half = half_of(scores, HALF)
    BY_ROW: gl.constexpr = gl.SliceLayout(1, half.type.layout)
    shift, scale = gl.convert_layout(shift, BY_ROW, True), gl.convert_layout(scale, BY_ROW, True)
    weights = weigh(half, shift, scale, 0.0, FIXED)
    return weights, totals + gl.convert_layout(lane_sums(weights), totals.type.layout, True)


@gluon.jit
def decay(old: gl.tensor, new: gl.tensor, scale: gl.tensor, MODE: gl.constexpr) -> gl.tensor:
    """The factor that moves sums from one shift to another."""
    if MODE == CAREFUL:
        return gl.exp2((old - new) * scale)
    else:
        return gl.exp2(old - new)


@gluon.jit
def times_rows(matrix: gl.tensor, factors: gl.tensor) -> gl.tensor:
    return matrix * gl.convert_layout(factors, gl.SliceLayout(1, matrix.type.layout))[:, None]


@gluon.jit
def trusted(shift: gl.tensor, total: gl.tensor, weighted: gl.tensor) -> gl.tensor:
    """The rows' totals, with NaN for each row whose sums left the safe range."""
    zero_or_nan = gl.convert_layout(gl.sum(weighted * 0.0, 1), total.type.layout)
    in_range = gl.where(shift == UNSET, total == 0, (total > 0.5) & (total < _LARGEST_TOTAL))
    return gl.where(in_range, total + zero_or_nan, float("nan"))


@gluon.jit
def is_steep(weights: gl.tensor) -> gl.tensor:
    """For one weight in each row, under its first step's shift. NaN doesn't count."""
    return uniform(gl.max((weights > _STEEP).to(gl.int32), 0)) != 0


@gluon.jit
def merged(lse: gl.tensor, other: gl.tensor) -> gl.tuple:
    """The natural LSE over two sets of keys, and each one's share of the weight. NaN stays."""
    highest = gl.maximum(gl.maximum(lse, other), -3.4e38)
    ours, theirs = gl.exp(lse - highest), gl.exp(other - highest)
    scale = gl.where(ours + theirs == 0, 0.0, 1 / (ours + theirs))
    return highest + gl.log(ours + theirs), ours * scale, theirs * scale
