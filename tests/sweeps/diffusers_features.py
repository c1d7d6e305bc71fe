"""Every hook and guider that diffusers ships, against the untouched model.

    python -m tests.sweeps.diffusers_features [RECIPE ...]

A recipe adds a feature to a tiny model that Ringlet already runs, and denoises for a few steps: on
one device with a backend, and on 2 ranks under ring and Ulysses. The classes are found by looking
in diffusers, so one that no recipe uses shows as not tried. It fails if any is wrong or crashes.
"""

import collections
import contextlib
import functools
import importlib
import inspect
import pkgutil
import sys
import types
from unittest import mock

import diffusers
import peft
import torch
from diffusers import guiders, hooks

import ringlet
from ringlet.diffusers import ContextParallelConfig as Config
from tests.support import denoisers, oracle
from tests.support.processes import Ranks

FLUX, QWEN = "FluxTransformer2DModel", "QwenImageTransformer2DModel"
WAN, PIXART = "WanTransformer3DModel", "PixArtTransformer2DModel"
COGVIDEOX, NUCLEUS = "CogVideoXTransformer3DModel", "NucleusMoEImageTransformer2DModel"
LTX = "LTXVideoTransformer3DModel"
SETTINGS = {"one device": None, "ring": Config(2), "Ulysses": Config(1, 2)}
VERDICTS = "WRONG", "CRASHES", "matches", "refused", "not tried"  # A class has its recipes' first.
STEPS, TOLERANCE = 4, 2e-5  # relative, in float32
TIMESTEP = types.SimpleNamespace(now=0)  # Some caches ask the pipeline for it.


def shipped(package, base):
    """The names of the subclasses of `base` in a package of diffusers."""
    names = set()
    for found in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
        for kind in vars(importlib.import_module(found.name)).values():
            if inspect.isclass(kind) and not isinstance(kind, types.GenericAlias):
                names |= {kind.__name__} if issubclass(kind, base) and kind is not base else set()
    return sorted(names)


HOOKS = shipped(hooks, hooks.ModelHook)
GUIDERS = shipped(guiders, guiders.guider_utils.BaseGuidance)


def skipping(**options):
    options = {"skip_attention": False, "skip_ff": False} | options
    return lambda model: hooks.apply_layer_skip(model, hooks.LayerSkipConfig([0], **options))


def caching(kind, **options):
    apply = f"apply_{kind}"
    config = "".join(kind.split("_")) + "config"

    def add(model):
        [name] = [name for name in dir(hooks) if name.lower() == config]
        getattr(hooks, apply)(model, getattr(hooks, name)(**options))

    return add if hasattr(hooks, apply) else None


def offloading(model):
    cpu = torch.device("cpu")
    with mock.patch("torch.accelerator.current_accelerator", return_value=cpu):  # for 0.36
        model.enable_group_offload(cpu, cpu, offload_type="block_level", num_blocks_per_group=1)


def prefetching(model):
    """diffusers adds this hook itself only where there are CUDA streams."""
    offloading(model)
    hook = hooks.group_offloading.LazyPrefetchGroupOffloadingHook()
    model._diffusers_hook.register_hook(hook, "lazy_prefetch_group_offloading")


def casting(model):
    torch.manual_seed(1)
    model.add_adapter(peft.LoraConfig(target_modules=["to_q"], init_lora_weights=False))
    model.enable_layerwise_casting(torch.bfloat16, torch.float32)


def guiding(name, **options):
    return (lambda model: getattr(guiders, name)(**options)) if name in GUIDERS else None


def skipping_guider(name, prefix, **options):
    whole_run = {f"{prefix}_start": 0.0, f"{prefix}_stop": 1.0}
    return guiding(name, **{f"{prefix}_layers": [0], **whole_run, **options})


def auto_guidance(dropout):
    config = hooks.LayerSkipConfig([0], dropout=dropout)
    return guiding("AutoGuidance", auto_guidance_config=config, dropout=dropout)


def blurring(model):
    """The guider that is meant to add this hook never does."""
    config = hooks.SmoothedEnergyGuidanceConfig([0])
    hooks.smoothed_energy_guidance_utils._apply_smoothed_energy_guidance_hook(model, config, 1.0)


ON_TIME = {"current_timestep_callback": lambda: TIMESTEP.now}
PERTURBED = skipping_guider("PerturbedAttentionGuidance", "perturbed_guidance")
# Each is a model, and a function that adds the feature to it or returns a guider.
RECIPES = {
    "skip a block": (WAN, skipping(skip_attention=True, skip_ff=True)),
    "skip attention": (PIXART, skipping(skip_attention=True)),
    "skip the scores": (QWEN, skipping(skip_attention_scores=True)),
    "skip the feed-forward": (FLUX, skipping(skip_ff=True, fqn="transformer_blocks")),
    "blurred queries": (WAN, blurring),
    "group offloading": (WAN, offloading),
    "prefetching": (WAN, prefetching),
    "layerwise casting": (WAN, casting),
    "pyramid attention broadcast": (
        COGVIDEOX,
        caching("pyramid_attention_broadcast", spatial_attention_block_skip_range=2, **ON_TIME),
    ),
    "TaylorSeer": (
        FLUX,
        caching("taylorseer_cache", disable_cache_before_step=2, taylor_factors_dtype=torch.float),
    ),
    "FasterCache": (COGVIDEOX, caching("faster_cache", tensor_format="BFCHW", **ON_TIME)),
    "first-block cache": (WAN, caching("first_block_cache", threshold=10.0)),
    "MagCache": (WAN, caching("mag_cache", mag_ratios=[1.0] * STEPS, num_inference_steps=STEPS)),
    "SeaCache": (WAN, caching("sea_cache", threshold=10.0)),
    "text K/V cache": (NUCLEUS, caching("text_kv_cache")),
    **{name: (WAN, guiding(name)) for name in GUIDERS},  # Those that need arguments follow.
    "AutoGuidance": (WAN, auto_guidance(1.0)),
    # torch draws a mask in the order of memory, and Wan's tokens are transposed in diffusers 0.36.
    "AutoGuidance with dropout": (LTX, auto_guidance(0.5)),
    "LTX2Guidance": (WAN, guiding("LTX2Guidance", guidance_scale=3.0)),
    "PerturbedAttentionGuidance": (QWEN, PERTURBED),
    "PerturbedAttentionGuidance on PixArt": (PIXART, PERTURBED),
    "MagnitudeAwareGuidance": (FLUX, guiding("MagnitudeAwareGuidance")),
    "SkipLayerGuidance": (
        WAN,
        skipping_guider(
            "SkipLayerGuidance",
            "skip_layer_guidance",
            skip_layer_guidance_layers=None,
            skip_layer_config=hooks.LayerSkipConfig([0]),
        ),
    ),
    "SmoothedEnergyGuidance": (
        WAN,
        skipping_guider("SmoothedEnergyGuidance", "seg_guidance", seg_blur_sigma=1.0),
    ),
    "FrequencyDecoupledGuidance": (PIXART, guiding("FrequencyDecoupledGuidance")),
}


def build(name):
    if name != NUCLEUS:  # It has no plan, and is the only model that takes the text K/V cache.
        return denoisers.build(name), denoisers.input_for(name)
    config, given = denoisers.qwen_image(7, 5)
    del given["controlnet_block_samples"]
    torch.manual_seed(0)
    return getattr(diffusers, name)(**config, moe_enabled=False).eval(), given


def predict(model, given, branch, step):
    takes_step = hasattr(hooks.hooks, "CacheContext")
    where = {"step_index": step, "num_inference_steps": STEPS, "sigma": 1 - step / STEPS}
    context = contextlib.nullcontext()
    if hasattr(model, "cache_context"):
        context = model.cache_context(branch, **(where if takes_step else {}))
    with context:
        return model(**given, return_dict=False)[0]


def guide(guider, model, given, step):
    """As diffusers' modular pipelines do."""
    guider.set_state(step, STEPS, torch.tensor(TIMESTEP.now))
    text = given["encoder_hidden_states"]
    batches = guider.prepare_inputs({"text": (text, -text)})
    for batch in batches:
        guider.prepare_models(model)
        branch = getattr(batch, guider._identifier_key)
        batch.noise_pred = predict(
            model, given | {"encoder_hidden_states": batch.text}, branch, step
        )
        guider.cleanup_models(model)
    return guider(batches)[0]


@torch.no_grad()
def denoise(recipe, prepare=lambda model: None):
    name, add = RECIPES[recipe]
    model, given = build(name)
    prepare(model)
    guider, outputs = add(model), []
    torch.manual_seed(0)
    for step in range(STEPS):
        TIMESTEP.now = 600 - 100 * step
        given["hidden_states"] = given["hidden_states"] * 0.9
        run = functools.partial(guide, guider) if guider else functools.partial(predict, branch="")
        outputs.append(run(model, given, step=step))
    return torch.stack(outputs), guider


def untouched(recipe):
    """The outputs, and the names of the classes that the recipe uses."""
    register = hooks.HookRegistry.register_hook
    with mock.patch.object(
        hooks.HookRegistry, "register_hook", autospec=True, side_effect=register
    ) as spy:
        outputs, guider = denoise(recipe)
    used = {type(call.args[1]).__name__ for call in spy.call_args_list}
    return outputs, used | ({type(guider).__name__} if guider else set())


def on_ringlet(recipe, config):
    """The outputs, or the refusal."""

    def prepare(model):
        ringlet.set_attention_backend(model, "auto")
        if config:
            ringlet.enable_parallelism(model, config)

    try:
        return denoise(recipe, prepare)[0]
    except ringlet.UnsupportedError as error:
        return str(error)


def judge(recipe, expected, config, ranks):
    """A verdict and its reason."""
    try:
        results = ranks().run(on_ringlet, recipe, config) if config else [on_ringlet(recipe, None)]
    except Exception as error:
        return "CRASHES", str(error).splitlines()[-1]
    if any(isinstance(result, str) for result in results):
        refused = all(isinstance(result, str) for result in results)
        return ("refused", results[0]) if refused else ("WRONG", "only some ranks refuse it")
    error = max(oracle.relative_error(result, expected.double()) for result in results)
    return "matches" if error < TOLERANCE else "WRONG", f"off by {error:.0e}"


def main(recipes):
    pools, verdicts = [], collections.defaultdict(set)

    def ranks():
        if not pools or pools[-1].closed:
            pools.append(Ranks(2))
        return pools[-1]

    for recipe in recipes:
        try:
            expected, used = untouched(recipe)
        except Exception as error:
            print(f"{recipe}: not tried, as it fails without Ringlet: {error!r:.150}")
            continue
        for setting, config in SETTINGS.items():
            verdict, reason = judge(recipe, expected, config, ranks)
            print(f"{recipe}, {setting}: {verdict}: {reason:.150}", flush=True)
            for name in used:
                verdicts[name, setting].add(verdict)
    for pool in pools:
        pool.close()
    for title, names in {"hooks": HOOKS, "guiders": GUIDERS}.items():
        for setting in SETTINGS:
            print(f"\ndiffusers {diffusers.__version__}, {len(names)} {title}, {setting}")
            worst = {
                x: min({*verdicts[x, setting], "not tried"}, key=VERDICTS.index) for x in names
            }
            for verdict in VERDICTS:
                if found := [name for name in names if worst[name] == verdict]:
                    print(f"  {verdict}: {len(found)} ({', '.join(found)})")
    return any({"WRONG", "CRASHES"} & found for found in verdicts.values())


if __name__ == "__main__":
    from tests.sweeps import diffusers_features  # Ranks find its functions under this name.

    sys.exit(diffusers_features.main(sys.argv[1:] or RECIPES))
