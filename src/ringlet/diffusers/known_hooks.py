"""What each of diffusers' own hooks does when it sees only one shard."""

from typing import Any

from ..common.errors import UnsupportedError

# These move or cast weights, skip a layer, or reuse each token's own earlier results on a schedule.
_TOKENWISE_HOOKS = {
    "group_offloading.GroupOffloadingHook",
    "group_offloading.LayerExecutionTrackerHook",
    "group_offloading.LazyPrefetchGroupOffloadingHook",
    "layer_skip.AttentionProcessorSkipHook",
    "layer_skip.FeedForwardSkipHook",
    "layer_skip.TransformerBlockSkipHook",
    "layerwise_casting.LayerwiseCastingHook",
    "layerwise_casting.PeftInputAutocastDisableHook",
    "pyramid_attention_broadcast.PyramidAttentionBroadcastHook",
    "taylorseer_cache.TaylorSeerCacheHook",
}
_NO_CACHE = "Call the model's `disable_cache`"
# By their modules in `diffusers.hooks`: what is wrong with them, and the way out.
_REFUSED_HOOKS = {
    "faster_cache": ("filters whole frames", _NO_CACHE),
    "first_block_cache": ("decides from the tokens what to skip", _NO_CACHE),
    "mag_cache": ("measures its ratios on the tokens", _NO_CACHE),
    "sea_cache": ("decides from the tokens what to skip", _NO_CACHE),
    "text_kv_cache": ("keeps the keys of the whole text", _NO_CACHE),
    "smoothed_energy_guidance_utils": ("blurs the queries", "Use another guider"),
    "context_parallel": ("shards the model itself", "Load the model again without it"),
}


def _origin(hook: Any) -> str:
    """Its class's place in `diffusers.hooks`, if nothing of the user's changes what it does."""
    overrides = any(stage in vars(hook) for stage in ("pre_forward", "new_forward", "post_forward"))
    for kind in () if overrides else type(hook).__mro__:
        if kind.__module__.startswith("diffusers.hooks."):
            return f"{kind.__module__.removeprefix('diffusers.hooks.')}.{kind.__name__}"
        if any(not name.startswith("__") for name in vars(kind)):
            break
    return ""


def _drops_at_random(hook: Any) -> bool:
    return skips_layers(hook) and 0 < hook.dropout < 1


def skips_layers(hook: Any) -> bool:
    return _origin(hook).startswith("layer_skip.")


def is_known_hook(hook: Any) -> bool:
    """Whether it is known to be right on shards. Others are refused or tried."""
    # Users can register their own function for what a skipped processor returns.
    skips = getattr(hook, "skip_processor_output_fn", None)
    is_stock = skips is None or getattr(skips, "__module__", "") == "diffusers.hooks._helpers"
    return _origin(hook) in _TOKENWISE_HOOKS and is_stock and not _drops_at_random(hook)


def check_hook(name: str, hook: Any) -> None:
    refusal = _REFUSED_HOOKS.get(_origin(hook).partition(".")[0])
    if _drops_at_random(hook):
        refusal = f"has a dropout of {hook.dropout}", "Skip the layer wholly, with dropout=1.0"
    if refusal:
        raise UnsupportedError(
            f"The model has diffusers' hook {name!r}, which {refusal[0]}, and would see only one "
            f"rank's tokens. {refusal[1]}, or run this model on one device."
        )
