"""What each of diffusers' own hooks does when it sees only one shard."""

import math
from typing import Any

from .caches.faster_cache import FasterCache
from .caches.first_block import FirstBlockCache
from .caches.mag_cache import MagCache
from .caches.sea_cache import SeaCache
from .caches.text_kv import TextKVCache
from .hook_adapter import HookAdapter
from .perturbations import QueryBlur, SkipDropout

# These move or cast weights, skip a layer, or reuse each token's own earlier results on a schedule.
# The rest of a cache's hooks follow the one that has an adapter.
_TOKENWISE_HOOKS = {
    "faster_cache.FasterCacheBlockHook",
    "first_block_cache.FBCBlockHook",
    "group_offloading.GroupOffloadingHook",
    "group_offloading.LayerExecutionTrackerHook",
    "group_offloading.LazyPrefetchGroupOffloadingHook",
    "layer_skip.AttentionProcessorSkipHook",
    "layer_skip.FeedForwardSkipHook",
    "layer_skip.TransformerBlockSkipHook",
    "layerwise_casting.LayerwiseCastingHook",
    "layerwise_casting.PeftInputAutocastDisableHook",
    "mag_cache.MagCacheBlockHook",
    "mag_cache.MagCacheHeadHook",
    "pyramid_attention_broadcast.PyramidAttentionBroadcastHook",
    "sea_cache.SeaCacheBlockHook",
    "sea_cache.SeaCacheLeaderBlockHook",
    "sea_cache.SeaCachePostNormHook",
    "taylorseer_cache.TaylorSeerCacheHook",
    "text_kv_cache.TextKVCacheBlockHook",
}
_ADAPTERS: dict[str, type[HookAdapter]] = {
    "faster_cache.FasterCacheDenoiserHook": FasterCache,
    "first_block_cache.FBCHeadBlockHook": FirstBlockCache,
    "sea_cache.SeaCacheRootHook": SeaCache,
    "smoothed_energy_guidance_utils.SmoothedEnergyGuidanceHook": QueryBlur,
    "text_kv_cache.TextKVCacheTransformerHook": TextKVCache,
}
_IGNORE_ORDER = None, HookAdapter, FirstBlockCache, MagCache, TextKVCache


def _origin(hook: Any) -> str:
    """Its class's place in `diffusers.hooks`, if nothing of the user's changes what it does."""
    overrides = any(
        callable(getattr(type(hook), name, None)) or name == "new_forward"
        for name, value in vars(hook).items()
        if not isinstance(getattr(value, "__self__", None), HookAdapter)
    )
    for kind in () if overrides else type(hook).__mro__:
        if kind.__module__.startswith("diffusers.hooks."):
            return f"{kind.__module__.removeprefix('diffusers.hooks.')}.{kind.__name__}"
        if any(not name.startswith("__") for name in vars(kind)):
            break
    return ""


def skips_layers(hook: Any) -> bool:
    return _origin(hook).startswith("layer_skip.")


def is_known_hook(hook: Any) -> bool:
    """Whether it is right on shards, with its adapter if it has one. Others are tried."""
    # Users can register their own function for what a skipped processor returns.
    skips = getattr(hook, "skip_processor_output_fn", None)
    is_stock = skips is None or getattr(skips, "__module__", "") == "diffusers.hooks._helpers"
    origin = _origin(hook)
    return (origin in _TOKENWISE_HOOKS or origin in _ADAPTERS) and is_stock


def ignores_order(hook: Any) -> bool:
    """Whether it does the same to tokens in any order, if that is the same in every step."""
    return is_known_hook(hook) and adapter_for(hook) in _IGNORE_ORDER


class _Refused(HookAdapter):
    def why_not(self) -> str:
        return "shards the model itself. Load the model again without it"


def adapter_for(hook: Any) -> type[HookAdapter] | None:
    """None if it needs nothing of ours, or isn't known."""
    origin = _origin(hook)
    if origin.startswith("context_parallel."):
        return _Refused
    if origin == "mag_cache.MagCacheBlockHook" and hook.is_tail:
        return MagCache
    if skips_layers(hook) and is_known_hook(hook):
        return HookAdapter if hook.dropout == 0 or math.isclose(hook.dropout, 1) else SkipDropout
    return _ADAPTERS.get(origin)
