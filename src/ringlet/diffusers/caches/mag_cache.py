"""MagCache. It decides from a table, and measures the tokens only to calibrate that."""

from typing import Any

import torch
from torch import Tensor

from .cache_adapter import BlockCacheAdapter, means_over_ranks


class MagCache(BlockCacheAdapter):
    """It is on the last block, where each step ends."""

    def install(self) -> None:
        self.replace(self.hook, "_perform_calibration_step", self._calibrate)
        self._advance = self.replace(self.hook, "_advance_step", self._end_step)

    def _calibrate(self, state: Any, residual: Tensor) -> None:
        ratio = 1.0
        if state.previous_residual is not None:
            self._check_lengths(state)
            now, before = (
                torch.linalg.norm(x.float(), dim=-1) for x in (residual, state.previous_residual)
            )
            ratios = self.shards.without_padding(now / (before + 1e-8))
            ratio = means_over_ranks(self.host.streams.mesh, ratios).float().item()
        state.calibration_ratios.append(ratio)

    def _end_step(self, state: Any) -> None:
        if not state.should_compute:
            self._check_lengths(state)
        state.ringlet_lengths = self.shards.lengths(with_text=False)
        self._advance(state)

    def _check_lengths(self, state: Any) -> None:
        """diffusers would add the residual to whichever tokens it fits."""
        kept, lengths = vars(state).get("ringlet_lengths"), self.shards.lengths(with_text=False)
        if lengths != kept:
            raise ValueError(
                f"MagCache has a residual for {kept} tokens, and this call has "
                f"{lengths}. Between requests, call the model's `disable_cache` and `enable_cache`."
            )
