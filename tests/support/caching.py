"""Denoising with diffusers' step caches, and seeing which steps they skip."""

import contextlib
import functools
import types

import diffusers
import torch
from diffusers import hooks

from tests.support.cases import noise

STEPS = 6
SCALES = 1.0, 0.99, 0.98, 0.6, 0.59, 0.2  # Small changes are skipped, and large ones aren't.
CLOCK = types.SimpleNamespace(timestep=0)


def latents_of_tokens(model, args, kwargs):
    """For SeaCache. A shard would have another spectrum."""
    return list(kwargs["hidden_states"].flatten(2).transpose(1, 2)[:, :, None, None])


def faster_cache(tensor_format="BCFHW", **options):
    return diffusers.FasterCacheConfig(
        current_timestep_callback=lambda: CLOCK.timestep,
        spatial_attention_timestep_skip_range=(-1, 600),
        unconditional_batch_skip_range=3,
        attention_weight_callback=lambda _: 0.3,
        tensor_format=tensor_format,
        **options,
    )


def mag_cache(**options):
    ratios = [1.0, 0.99, 0.99, 0.7, 0.99, 0.7]
    return hooks.MagCacheConfig(mag_ratios=ratios, num_inference_steps=STEPS, **options)


CACHES = {
    "first_block_cache": functools.partial(diffusers.FirstBlockCacheConfig, threshold=0.08),
    "mag_cache": mag_cache,
    "sea_cache": lambda **options: hooks.SeaCacheConfig(threshold=0.1, **options),
    "faster_cache": faster_cache,
    "text_kv_cache": lambda: hooks.TextKVCacheConfig(),
}


def has_cache(name):
    return hasattr(hooks, f"apply_{name}")


def enable_cache(model, name, **options):
    config = CACHES[name](**options)
    if hasattr(model, "enable_cache"):
        model.enable_cache(config)
    else:
        getattr(hooks, f"apply_{name}")(model, config)


@contextlib.contextmanager
def in_step(model, step):
    """As a pipeline's loop does."""
    CLOCK.timestep = 600 - 100 * step
    where = {"step_index": step, "num_inference_steps": STEPS, "sigma": 0.9 - step / 100}
    hooks.HookRegistry.check_if_exists_or_initialize(model)
    context = diffusers.CacheMixin.cache_context
    with context(model, "cond", **(where if hasattr(hooks.hooks, "CacheContext") else {})):
        yield


def step_input(given, step):
    x = given["hidden_states"]
    other = noise(*x.shape, seed=7).to(x)
    return given | {"hidden_states": x * SCALES[step] + other * (1 - SCALES[step])}


def denoise(model, given, after_step=lambda: None, steps=STEPS):
    """One request."""
    outputs = []
    for step in range(steps):
        with in_step(model, step):
            outputs.append(model(**step_input(given, step), return_dict=False)[0])
        after_step()
    diffusers.CacheMixin._reset_stateful_cache(model)
    return torch.stack(outputs)
