"""`cfg_degree` under diffusers' own pipelines, guiders and caches, on real ranks."""

import copy
from unittest import mock

import diffusers
import peft
import pytest
import torch
import torch.distributed as dist

import ringlet
from ringlet import ContextParallelConfig, ParallelConfig
from tests.support import oracle
from tests.support.cases import noise
from tests.support.denoisers import TEXT_WIDTH, prompt
from tests.support.guided import PIPELINES, STEPS, counting_samples, request
from tests.support.watching import watching_attention

TWO_CALLS = ["wan_2_2", "qwen_image", "flux", "hunyuan_video", "modular_wan"]
DOUBLED = ["sd3", "cogvideox", "ltx", "z_image", "sdxl_controlnet"]


def config_for(cfg, ring=1, ulysses=1, **switches):
    return ParallelConfig(ContextParallelConfig(ring, ulysses), cfg, **switches)


def compare(name, config, prepare=lambda pipeline: None, **changes):
    """The batches that one process runs, and those that this rank does."""
    pipeline, given = PIPELINES[name]()
    prepare(pipeline)
    with counting_samples(pipeline) as whole:
        expected = request(pipeline, given, **changes)
    ringlet.enable_parallelism(pipeline, config)
    with counting_samples(pipeline) as own:
        found = request(pipeline, given, **changes)
    assert type(found) is torch.Tensor
    assert oracle.relative_error(found, expected) < 1e-5, name
    ringlet.disable_parallelism(pipeline)
    return whole, own


def each_pipeline(names, config):
    for name in names:
        with watching_attention() as plans:
            assert compare(name, config)[1] == [1] * STEPS, name
        assert plans or dist.get_world_size() == 2


@pytest.mark.parametrize(
    ("config", "names"),
    [
        (config_for(2), TWO_CALLS + DOUBLED),
        (config_for(2, ring=2), ["qwen_image", "sdxl_controlnet"]),
        (config_for(2, ulysses=2), ["wan", "sd3"]),
    ],
    ids=["alone", "ring", "ulysses"],
)
def test_each_branch_runs_one_sample_a_step(ranks, config, names):
    inner = config.context_parallel_config
    ranks(2 * inner.ring_degree * inner.ulysses_degree).run(each_pipeline, names, config)


def with_guider(kind, **options):
    return lambda pipeline: pipeline.update_components(guider=getattr(diffusers, kind)(**options))


def with_guiders(config):
    blocks = {"indices": [1], "fqn": "blocks"}
    skipping = with_guider(
        "SkipLayerGuidance",
        skip_layer_config=diffusers.LayerSkipConfig(**blocks),
        skip_layer_guidance_stop=1.0,
    )
    perturbing = with_guider(
        "PerturbedAttentionGuidance", perturbed_guidance_layers=[0], perturbed_guidance_stop=1.0
    )
    in_the_middle = with_guider("ClassifierFreeGuidance", start=0.2, stop=0.6)
    runs = [
        compare("modular_wan", config, skipping),
        compare("modular_qwen_image", config, perturbing),
        compare("modular_wan", config, in_the_middle, num_inference_steps=5),
    ]
    return [(len(whole), len(own)) for whole, own in runs]


@pytest.mark.parametrize(
    ("config", "shares"),
    [
        (config_for(2), [(5, 5, 5), (3, 3, 2)]),
        (config_for(3), [(3, 3, 5), (3, 3, 2), (2, 2, 0)]),
        (config_for(2, ulysses=2), [(5, 5, 5)] * 2 + [(3, 3, 2)] * 2),
    ],
    ids=["2", "3", "2x2"],
)
def test_the_number_of_branches_may_change_from_step_to_step(ranks, config, shares):
    found = ranks(len(shares)).run(with_guiders, config)
    assert found == [list(zip((8, 8, 7), x, strict=True)) for x in shares]


TWO_PROMPTS = {"prompt_embeds": prompt(7), "negative_prompt_embeds": prompt(7, seed=3)}


def other_batches(config):
    three = {"prompt_embeds": noise(3, 7, TEXT_WIDTH), "pooled_prompt_embeds": noise(3, 8)}
    three |= {f"negative_{name}": -x for name, x in three.items()}
    return [
        compare("sd3", config, **three, guidance_scale=1.0)[1][0],
        compare("wan", config, **TWO_PROMPTS)[1],
        compare("sd3", config, skip_guidance_layers=[1], skip_layer_guidance_stop=0.5)[1],
    ]


@pytest.mark.parametrize(
    ("cfg", "shares"),
    [
        (2, [[1, [1] * 6, [1] * 4], [2, [1] * 6, [1] * 3]]),
        (3, [[1, [1] * 6, [1] * 4], [1, [1] * 6, [1] * 3], [1, [], []]]),
    ],
)
def test_batches_that_do_not_divide(ranks, cfg, shares):
    assert ranks(cfg).run(other_batches, config_for(cfg)) == shares


def two_calls_of_two_samples():
    return compare("wan", config_for(4), **TWO_PROMPTS)[1]


def test_four_branches_share_both_calls_and_samples(ranks):
    assert ranks(4).run(two_calls_of_two_samples) == [[1] * STEPS] * 4


def cache_configs(pipeline):
    now = {"current_timestep_callback": lambda: pipeline.current_timestep}
    always = {"spatial_attention_timestep_skip_range": (-1, 1001)}
    options = {
        "FirstBlockCacheConfig": {"threshold": 10.0},
        "MagCacheConfig": {"mag_ratios": [1.0] * 4, "num_inference_steps": 4},
        "SeaCacheConfig": {"threshold": 10.0},
        "TaylorSeerCacheConfig": {
            "disable_cache_before_step": 1,
            "cache_identifiers": [r".*\.attn1"],
            "taylor_factors_dtype": torch.float32,
        },
        "PyramidAttentionBroadcastConfig": {"spatial_attention_block_skip_range": 2} | now | always,
        "FasterCacheConfig": {"tensor_format": "BFCHW"} | now,
    }
    return {
        kind.removesuffix("Config"): getattr(diffusers, kind)(**given)
        for kind, given in options.items()
        if hasattr(diffusers, kind)
    }


def with_caches(config, cases):
    for name, cache, share in cases:
        pipeline, given = PIPELINES[name]()
        if cache not in cache_configs(pipeline):
            continue
        given |= {"num_inference_steps": 4, "width": 80}
        uncached = request(pipeline, given)
        pipeline.transformer.enable_cache(cache_configs(pipeline)[cache])
        expected = request(pipeline, given)
        assert oracle.relative_error(uncached, expected) > 1e-4, (name, cache)
        ringlet.enable_parallelism(pipeline, config)
        for _ in range(2 if cache in ("SeaCache", "PyramidAttentionBroadcast") else 1):
            with counting_samples(pipeline) as own:
                assert oracle.relative_error(request(pipeline, given), expected) < 1e-5, cache
            assert own in share, (name, cache, own)
        ringlet.disable_parallelism(pipeline)


HALF, ALL_CALLS, ALL_SAMPLES, ON_ONE = [[1] * 4], [[1] * 8], [[2] * 4], [[2] * 4, []]
CACHES = [
    ("wan", "FirstBlockCache", HALF),
    ("wan", "SeaCache", HALF),
    ("cogvideox", "PyramidAttentionBroadcast", HALF),
    ("wan", "MagCache", HALF),
    ("wan", "TaylorSeerCache", HALF),
    ("wan", "PyramidAttentionBroadcast", ALL_CALLS),
    ("cogvideox", "TaylorSeerCache", HALF),
    ("cogvideox", "MagCache", HALF),
    ("cogvideox", "FirstBlockCache", ON_ONE),
    ("cogvideox", "FasterCache", ALL_SAMPLES),
    ("modular_wan", "MagCache", [*ALL_CALLS, [1], []]),
]


def test_every_cache_has_the_state_of_one_process(ranks):
    ranks(2).run(with_caches, config_for(2), CACHES)
    ranks(4).run(with_caches, config_for(2, ulysses=2), CACHES[:1])


def add_lora(pipeline):
    torch.manual_seed(1)
    lora = peft.LoraConfig(r=2, target_modules=["to_q", "to_v"], init_lora_weights=False)
    pipeline.transformer.add_adapter(lora)


def offload(pipeline):
    cpu = torch.device("cpu")
    with mock.patch("torch.accelerator.current_accelerator", return_value=cpu):  # for 0.36
        pipeline.transformer.enable_group_offload(cpu, cpu, num_blocks_per_group=1)


def with_features(config):
    for prepare, changes in [
        (add_lora, {"attention_kwargs": {"scale": 0.5}}),
        (offload, {}),
        (lambda pipeline: pipeline.enable_model_cpu_offload(device="cpu"), {}),
    ]:
        assert compare("wan", config, prepare, **changes)[1] == [1] * STEPS

    pipeline, given = PIPELINES["wan"]()
    expected, before = request(pipeline, given), dict(vars(type(pipeline.transformer)))
    ringlet.enable_parallelism(pipeline, config)
    original, pipeline.transformer = pipeline.transformer, copy.deepcopy(pipeline.transformer)
    ringlet.disable_parallelism(original)
    with counting_samples(pipeline) as own:
        assert oracle.relative_error(request(pipeline, given), expected) < 1e-5
    assert own == [1] * STEPS
    ringlet.disable_parallelism(pipeline)
    assert vars(type(original)) == before and "_ringlet_branches" not in vars(original)


def test_lora_offloading_and_copies(ranks):
    ranks(2).run(with_features, config_for(2))


def with_sharded_weights():
    return compare("wan_2_2", config_for(2, ulysses=2, shard_weights=True))[1]


def test_sharded_weights(ranks):
    assert ranks(4).run(with_sharded_weights) == [[1] * STEPS] * 4
