"""The text K/V cache, which keeps each text token's own key and value."""

from ..hook_adapter import HookAdapter
from ..plans.model_plan import Address
from .cache_adapter import NO_CACHE


class TextKVCache(HookAdapter):
    """It spares no collective, so the ranks needn't agree on anything."""

    def why_not(self) -> str | None:
        splits = [Address.parse(text) for table in self.host.plan.split.values() for text in table]
        if any(x[:2] == ("", "encoder_hidden_states") for x in splits):
            return f"knows a prompt by its address, which a shard doesn't keep. {NO_CACHE}"
        return None
