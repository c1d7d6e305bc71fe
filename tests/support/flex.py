"""A `BlockMask` as plain tensors, which can be pickled for a rank and read by the oracle."""

from dataclasses import dataclass

import torch

HIDDEN, PARTIAL, FULL = range(3)


@dataclass
class FlexMask:
    kinds: torch.Tensor  # of each block: [1 or batch, 1 or heads, query blocks, key blocks]
    table: torch.Tensor  # what the mask_mod answers: [1 or batch, 1 or heads, queries, keys]
    block_size: int | tuple[int, int] = 128

    @classmethod
    def random(cls, of_lists, of_table, queries, keys, block_size=(64, 64), seed=0):
        """The first two are [batch, heads]. The table disagrees with full and hidden blocks."""
        generator = torch.Generator().manual_seed(seed)
        grid = -(-queries // block_size[0]), -(-keys // block_size[1])
        kinds = torch.randint(3, (*of_lists, *grid), generator=generator)
        kinds[..., :1, :1] = PARTIAL
        table = torch.rand(*of_table, queries, keys, generator=generator) > 0.5
        return cls(kinds, table, block_size)

    def on(self, device):
        """The real thing. Its mask_mod fails beyond the lengths, and its lists aren't sorted."""
        from torch.nn.attention.flex_attention import BlockMask

        table = self.table.to(device)
        by_batch, by_head = (size > 1 for size in table.shape[:2])

        def mask_mod(b, h, i, j):
            return table[b if by_batch else 0, h if by_head else 0, i, j]

        return BlockMask.from_kv_blocks(
            *self.lists(device),
            BLOCK_SIZE=self.block_size,
            mask_mod=mask_mod,
            seq_lengths=tuple(table.shape[2:]),
            compute_q_blocks=False,
        )

    def lists(self, device):
        lists = []
        for chosen in (self.kinds == PARTIAL, self.kinds == FULL):
            lists += [chosen.sum(3), chosen.int().argsort(dim=3, stable=True).flip(3)]
        return [x.to(device, torch.int32) for x in lists]
