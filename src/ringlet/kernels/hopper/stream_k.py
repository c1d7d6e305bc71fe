"""The static tile scheduler: whole tiles in waves, and Stream-K for the last wave.

A tile is one head's run of queries, and a step is one tile against one run of keys. Whole tiles
are assigned in waves. The tiles of a last, partial wave would leave SMs idle, so their steps can be
shared evenly among all programs instead:

    tile      |0 0 0 0 0 0|1 1 1 1 1 1|2 2 2 2 2 2|
    program   |0 0 0 0|1 1 1 1 1|2 2 2 2|3 3 3 3 3|

A share is shorter than a tile, so it has at most two parts: one that ends a tile, and one that
doesn't. After its whole tiles, a program computes the second kind and publishes it. Then it
computes the first kind, and merges in what lower-numbered programs published. No program waits
before it has published, so the grid needn't be resident all at once.

Whole tiles come first so that all programs read the same keys at about the same time.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .compat import aggregate


@aggregate
class WorkTile:
    """The steps `first` to `stop` of one tile; none if they are equal."""

    tile: gl.tensor
    first: gl.tensor
    stop: gl.tensor

    @gluon.constexpr_function
    def __init__(self, tile: gl.tensor, first: gl.tensor, stop: gl.tensor) -> None:
        self.tile = tile
        self.first = first
        self.stop = stop


@aggregate
class StreamK:
    steps: gl.tensor  # in each tile
    whole_tiles: gl.tensor  # assigned in waves
    share: gl.tensor  # steps of the other tiles for each program; less than `steps`
    shared_steps: gl.tensor  # in all of those tiles
    adapts: gl.tensor  # 1 or 0: see Note [Steep rows]

    @gluon.constexpr_function
    def __init__(
        self,
        steps: gl.tensor,
        whole_tiles: gl.tensor,
        share: gl.tensor,
        shared_steps: gl.tensor,
        adapts: gl.tensor,
    ) -> None:
        self.steps = steps
        self.whole_tiles = whole_tiles
        self.share = share
        self.shared_steps = shared_steps
        self.adapts = adapts

    @gluon.jit
    def items(self) -> gl.tensor:
        """How many items this program has: its whole tiles, and then its two parts."""
        return gl.cdiv(self.whole_tiles - gl.program_id(0), gl.num_programs(0)) + 2

    @gluon.jit
    def work(self, item: gl.tensor) -> WorkTile:
        begin = gl.minimum(gl.program_id(0) * self.share, self.shared_steps)
        end = gl.minimum(begin + self.share, self.shared_steps)
        tiles_ended = end // self.steps
        boundary = tiles_ended * self.steps
        if item == self.items() - 2:
            tile = self.whole_tiles + tiles_ended
            first = gl.maximum(begin - boundary, 0)
            stop = end - boundary
        elif item == self.items() - 1:
            tile = self.whole_tiles + tiles_ended - 1
            first = self.steps - gl.maximum(boundary - begin, 0)
            stop = self.steps
        else:
            tile = gl.program_id(0) + item * gl.num_programs(0)
            first = gl.to_tensor(0)
            stop = self.steps
        return WorkTile(tile, first, stop)

    @gluon.jit
    def work_of_pass(self, item: gl.tensor, is_second: gl.tensor, failed: gl.tensor) -> WorkTile:
        """See Note [Second pass]. The program that ended a failed tile computes all of it again."""
        work = self.work(item)
        ends_tile = (work.first < work.stop) & (work.stop == self.steps)
        again = gl.where(ends_tile & (failed >> (item & 31) & 1 != 0), 0, work.stop)
        return WorkTile(work.tile, gl.where(is_second, again, work.first), work.stop)

    @gluon.jit
    def first_contributor(self, work: WorkTile) -> gl.tensor:
        """The program that holds the first step of a shared tile."""
        return (work.tile - self.whole_tiles) * self.steps // self.share
