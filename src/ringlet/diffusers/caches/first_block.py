"""The first-block cache, which decides from how much the first block's residual has changed."""

import torch
from torch import Tensor

from .cache_adapter import BlockCacheAdapter, means_over_ranks


class FirstBlockCache(BlockCacheAdapter):
    def install(self) -> None:
        self.replace(self.hook, "_should_compute_remaining_blocks", self._should_compute)

    @torch.compiler.disable
    def _should_compute(self, residual: Tensor) -> bool:
        state, lengths = self.hook.state_manager.get_state(), self.shards.lengths(with_text=True)
        previous, state.ringlet_lengths = vars(state).get("ringlet_lengths"), lengths
        # What was kept for another size doesn't fit, though some ranks' shards may.
        if state.head_block_residual is None or previous != lengths:
            return True
        terms = (residual - state.head_block_residual).abs(), state.head_block_residual.abs()
        means = means_over_ranks(self.host.streams.mesh, *map(self.shards.without_padding, terms))
        change, size = means.to(residual.dtype)  # One process rounds them so, and their ratio too.
        return bool((change / size).item() > self.hook.threshold)
