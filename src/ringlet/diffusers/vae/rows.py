"""How a picture's rows are divided among ranks, and the transfers between its shards."""

import functools
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ...parallel.agreement import Header
from ...parallel.mesh import MESHES, Mesh


class Rows:
    """Each rank holds a run of latent rows, and at each finer level, the rows that those cover.

    Where there are too few to go round, the first ranks are spare. They compute on a stand-in, so
    that they meet the others in every collective, and nothing of theirs is used.
    """

    def __init__(self, mesh: Mesh, latent_rows: int, thinnest: int, device: torch.device) -> None:
        self.mesh, self.latent_rows = mesh, latent_rows
        working = min(mesh.size, latent_rows // thinnest)
        self._first = mesh.size - working
        self.counts = [0] * self._first + [(latent_rows + n) // working for n in range(working)]
        self._start = sum(self.counts[: mesh.rank])
        self._own = self.counts[mesh.rank] or thinnest
        # Each rank's part of the whole. A CUDA graph couldn't copy it from the host.
        places = torch.arange(-self._first, working, device=device)[:, None]
        self.shares = ((places + latent_rows) // working * (places >= 0)).float() / latent_rows

    def whole_size(self, size: int) -> int:
        return size // self._own * self.latent_rows

    def split(self, x: Tensor) -> Tensor:
        scale = x.shape[-2] // self.latent_rows
        return x.narrow(-2, self._start * scale, self._own * scale)

    def gather(self, x: Tensor) -> Tensor:
        """Along the last dimension but one, which has rows, or the tokens of rows."""
        scale = x.shape[-2] // self._own
        shards = self.gather_all(F.pad(x, (0, 0, 0, (self.counts[-1] - self._own) * scale)))
        sizes = [count * scale for count in self.counts]
        return torch.cat([shards[rank].narrow(-2, 0, n) for rank, n in enumerate(sizes)], -2)

    def gather_all(self, x: Tensor) -> Tensor:
        """Every rank's `x`, along a new first dimension."""
        gather = _all_gather_op if torch.compiler.is_compiling() else _all_gather
        return gather(x, self.mesh.name)

    def fill_halos(self, padded: Tensor, top: int, bottom: int, wraps: bool) -> Tensor:
        """Replace the padding that lies inside the picture with the neighbours' rows, in place."""
        above, below = self._neighbours(wraps)
        rows, end = padded.movedim(-2, 0), padded.shape[-2] - bottom
        # Runs of rows, as (peer, start, count), in the order of the peers. If one rank is both
        # neighbours, its first rows come first, and those belong below ours.
        sends = [(above, top, bottom), (below, end - top, top)]
        places = [(above, 0, top), (below, end, bottom)]
        if wraps and above >= below:
            sends, places = sends[::-1] if above > below else sends, places[::-1]
        sends, places = ([run for run in runs if run[0] >= 0] for runs in (sends, places))
        parts = [rows.narrow(0, start, count) for _, start, count in sends] or [rows[:0]]
        exchange = _all_to_all_op if torch.compiler.is_compiling() else _all_to_all
        sent, received = self._by_peer(sends), self._by_peer(places)
        arrived = exchange(torch.cat(parts), sent, received, self.mesh.name)
        halos = arrived.split_with_sizes([count for _, _, count in places])
        for (_, start, count), halo in zip(places, halos, strict=True):
            rows.narrow(0, start, count).copy_(halo)
        return padded

    def _neighbours(self, wraps: bool) -> tuple[int, int]:
        """-1 where there is none."""
        rank, first, last = self.mesh.rank, self._first, self.mesh.size - 1
        if rank < first:
            return -1, -1
        above = rank - 1 if rank > first else last if wraps else -1
        return above, rank + 1 if rank < last else first if wraps else -1

    def _by_peer(self, runs: list[tuple[int, int, int]]) -> list[int]:
        counts = [0] * self.mesh.size
        for peer, _, count in runs:
            counts[peer] += count
        return counts


def _all_gather(x: Tensor, mesh_name: str) -> Tensor:
    mesh = MESHES[mesh_name]
    with mesh.operation(_header(mesh, "a VAE's gather", x.shape, x.dtype), x.device):
        return mesh.gather_all(x)


def _all_to_all(rows: Tensor, sent: list[int], received: list[int], mesh_name: str) -> Tensor:
    """One call serves both neighbours, and unlike sends and receives, works on every backend."""
    mesh, shape = MESHES[mesh_name], rows.shape[1:]
    sizes = ([count * shape.numel() for count in counts] for counts in (sent, received))
    with mesh.operation(_header(mesh, "a VAE's halos", shape, rows.dtype), rows.device):
        return mesh.ulysses.all_to_all(rows.reshape(-1), *sizes).view(sum(received), *shape)


@functools.lru_cache(maxsize=256)
def _header(mesh: Mesh, operation: str, shape: Sequence[int], dtype: torch.dtype) -> Header:
    return mesh.header({"operation": operation, "shape": list(shape), "dtype": dtype})


# Eager code calls the functions themselves, as a custom op costs the host more than they do.
_all_gather_op = torch.library.custom_op("ringlet::gather_rows", _all_gather, mutates_args=())
_all_to_all_op = torch.library.custom_op("ringlet::halos", _all_to_all, mutates_args=())


@_all_gather_op.register_fake
def _(x: Tensor, mesh_name: str) -> Tensor:
    return x.new_empty((MESHES[mesh_name].size, *x.shape))


@_all_to_all_op.register_fake
def _(rows: Tensor, sent: list[int], received: list[int], mesh_name: str) -> Tensor:
    return rows.new_empty((sum(received), *rows.shape[1:]))
