"""Which attention weights dropout keeps. This mapping is fixed for all releases.

Note [Dropout bits]
One call of Philox-4x32-7 gives 16 bytes, for a patch of 4 queries by 4 keys. The positions in a
patch differ only in bits 0 and 3:

    key      (low 32 bits of the seed, high 32 bits)
    counter  (patch(key), patch(query), head, batch), where patch(i) = i // 16 * 4 + i // 2 % 4
    word     2 * (bit 0 of the query) + (bit 0 of the key)
    byte     2 * (bit 3 of the query) + (bit 3 of the key), counted from the least significant

A weight is dropped if its byte is below the threshold. A thread of a tensor-core accumulator holds
rows r and r + 8 and columns 2c, 2c + 1, 2c + 8 and 2c + 9. So it needs two whole words of a patch,
and one other lane needs the other two, whether the rows are queries (forward) or keys (backward).
"""

from dataclasses import dataclass

import torch
from torch import Tensor

ROUNDS = 7  # the fewest with which Philox passes BigCrush
PATCH_SPAN = 16  # A patch's positions lie within one aligned run of so many, so tiles align to it.
_LOW = 0xFFFFFFFF


def threshold_for(p: float) -> int:
    """p in 256ths. Only 0 and 1 themselves become "never" and "always"."""
    return int(p * 256) if p in (0, 1) else min(max(round(p * 256), 1), 255)


@dataclass(frozen=True)
class Dropout:
    seed: Tensor  # int64, one element
    threshold: int

    @property
    def rescale(self) -> float:
        """The factor on the weights that are kept."""
        return 256 / (256 - self.threshold) if self.threshold < 256 else 0.0

    def keep(self, batch: int, heads: range, queries: range, keys: range) -> Tensor:
        """bool [batch, heads, queries, keys], at those global positions."""

        def along(dim: int, indices: range) -> Tensor:
            values = torch.arange(indices.start, indices.stop, device=self.seed.device)
            return values.view([-1 if axis == dim else 1 for axis in range(4)])

        def patches(positions: range) -> range:
            return range(positions.start // 16 * 4, -(-positions.stop // 16) * 4)

        rows, columns = patches(queries), patches(keys)
        counter = along(3, columns), along(2, rows), along(1, heads), along(0, range(batch))
        words = torch.stack(philox(self.seed.reshape(()), counter), -1)
        kept = torch.stack([words >> bit & 255 >= self.threshold for bit in (0, 8, 16, 24)], -1)
        # Split patches, words and bytes into the positions' bits, and put those in order.
        kept = kept.view(-1, len(rows) // 4, 4, len(columns) // 4, 4, 2, 2, 2, 2)
        kept = kept.permute(0, 1, 7, 2, 5, 3, 8, 4, 6)
        kept = kept.reshape(batch, len(heads), 4 * len(rows), 4 * len(columns))
        return kept.narrow(2, queries.start % 16, len(queries)).narrow(
            3, keys.start % 16, len(keys)
        )


def philox(seed: Tensor, counter: tuple[Tensor, ...], rounds: int = ROUNDS) -> tuple[Tensor, ...]:
    """Philox-4x32 (Salmon et al., 2011), on 32-bit words held in int64."""
    a, b, c, d = counter
    low_key, high_key = seed & _LOW, seed >> 32 & _LOW
    for _ in range(rounds):
        first, second = a * 0xD2511F53, c * 0xCD9E8D57
        a, c = (second >> 32 & _LOW) ^ b ^ low_key, (first >> 32 & _LOW) ^ d ^ high_key
        b, d = second & _LOW, first & _LOW
        low_key, high_key = low_key + 0x9E3779B9 & _LOW, high_key + 0xBB67AE85 & _LOW
    return a, b, c, d
