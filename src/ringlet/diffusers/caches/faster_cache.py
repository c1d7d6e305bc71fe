"""FasterCache, which follows a schedule, and in some steps runs only half of the batch."""

from typing import Any

from torch import Tensor

from ..plans.model_plan import Address
from .cache_adapter import CacheAdapter


class FasterCache(CacheAdapter):
    """It is on the model itself. The hooks on attention reuse each token's own results."""

    serves_one_rank = True  # which takes the masks too

    def why_not(self) -> str | None:
        gathers = [text for table in self.host.plan.gather.values() for text in table]
        if self.hook.is_guidance_distilled or all(Address.parse(x).module for x in gathers):
            return None
        return (
            "filters whole frames of the output, which is gathered after it. Set "
            "is_guidance_distilled=True, so that it caches only attention"
        )

    def install(self) -> None:
        self._half = self.replace(self.hook, "_get_cond_input", self._conditional_half)

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"the timestep": float(self.hook.current_timestep_callback())}

    def _conditional_half(self, x: Tensor | None) -> Tensor | None:
        """Padding masks have been taken out of the arguments, and are cut where they are now."""
        if x is None:
            return None
        padding = self.host.streams.step.padding
        padding.update({name: self._half(m) for name, m in padding.items() if len(m) == len(x)})
        return self._half(x)
