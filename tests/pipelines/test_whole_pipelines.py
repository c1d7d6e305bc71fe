"""All of a pipeline shared at once, from its prompt to its pixels, and `ParallelConfig.auto`."""

import logging
import os
from unittest import mock

import diffusers
import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import ringlet
from ringlet import ContextParallelConfig, ParallelConfig
from ringlet.diffusers import describe
from ringlet.parallel.speeds import Topology
from tests.support import guided, oracle, vaes
from tests.support.cases import GPU, noise
from tests.support.decoders import decoder
from tests.support.flux import tiny_pipeline
from tests.support.graphs import graphs_on_a_cpu
from tests.support.wan import tiny_wan

PROMPTS = {"prompt": "a red circle", "negative_prompt": "blurred", "max_sequence_length": 13}


def flux_from_a_picture():
    pipeline = diffusers.FluxImg2ImgPipeline(**tiny_pipeline(heads=3).components)
    picture = torch.sigmoid(noise(1, 3, 40, 24))
    return pipeline, {"image": picture, "height": 40, "width": 24, "true_cfg_scale": 2.0}


def wan():
    return tiny_wan(), {"num_frames": 5, "height": 80, "width": 16}


def generate(pipeline, given, output_type="pt"):
    pipeline.set_progress_bar_config(disable=True)
    given = PROMPTS | given | {"generator": torch.Generator().manual_seed(0)}
    return pipeline(**given, num_inference_steps=3, output_type=output_type)[0]


def skip_steps(pipeline):
    pipeline.transformer.enable_cache(diffusers.FirstBlockCacheConfig(threshold=1e3))


def shared_and_alone(config):
    """The errors with everything on, and off again, and the parts that saw shards."""
    errors, config = [], config() if callable(config) else config
    for recipe, prepare in ((flux_from_a_picture, None), (wan, skip_steps)):
        pipeline, given = recipe()
        if prepare:
            prepare(pipeline)
        rows = []
        pipeline.vae.decoder.conv_out.register_forward_hook(
            lambda _, __, out, rows=rows: rows.append(out.shape[-2])
        )
        with guided.counting_samples(pipeline) as alone:
            expected = generate(pipeline, given)
        ringlet.enable_parallelism(pipeline, config)
        with guided.counting_samples(pipeline) as shared:
            errors.append(oracle.relative_error(generate(pipeline, given), expected))
        assert rows[-1] < rows[0] and (config.cfg_degree == 1 or len(shared) < len(alone))
        weights = [*pipeline.transformer.parameters(), *pipeline.text_encoder.parameters()]
        assert any(hasattr(x, "to_local") for x in weights) == config.shard_weights
        ringlet.disable_parallelism(pipeline)
        if dist.get_rank() == 0:  # It no longer needs its peers.
            errors.append(oracle.relative_error(generate(pipeline, given), expected))
    return errors


def on_a_mesh():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("ring", "cfg"))
    return ParallelConfig(ContextParallelConfig(2, mesh=mesh), 2, parallel_vae=True)


@pytest.mark.parametrize(
    ("size", "config"),
    [
        (2, ParallelConfig(None, 2, parallel_vae=True, shard_weights=True)),
        (3, ParallelConfig(ContextParallelConfig(3), parallel_vae=True, shard_weights=True)),
        (4, ParallelConfig(ContextParallelConfig(1, 2), 2, parallel_vae=True, shard_weights=True)),
        (4, on_a_mesh),
    ],
)
def test_every_switch_at_once_matches_one_process(ranks, size, config):
    for errors in ranks(size).run(shared_and_alone, config):
        assert max(errors) < 1e-5


def with_auto():
    pipeline, given = wan()
    expected = generate(pipeline, given)
    roomy = ParallelConfig.auto(pipeline)
    with mock.patch.object(describe, "_device_memory", lambda: [1e12, 1e3][dist.get_rank()]):
        tight = ParallelConfig.auto(pipeline, **given)
    ringlet.enable_parallelism(pipeline, tight)
    return roomy, tight, oracle.relative_error(generate(pipeline, given), expected)


def test_auto_gives_all_ranks_one_config_that_works(ranks):
    for roomy, tight, error in ranks(2).run(with_auto):
        assert roomy == ParallelConfig(None, cfg_degree=2, parallel_vae=True)
        assert tight == ParallelConfig(None, 2, parallel_vae=True, shard_weights=True)
        assert error < 1e-5


@pytest.mark.parametrize(
    ("name", "arguments", "branches"),
    [
        ("wan", {}, 2),
        ("wan", {"guidance_scale": 1.0}, 1),
        ("flux", {}, 1),
        ("flux", {"true_cfg_scale": 4.0, "negative_prompt": ""}, 2),
        ("qwen_image", {}, 1),
        ("qwen_image", {"negative_prompt": " "}, 2),
        ("sd3", {}, 2),
        ("sdxl_controlnet", {}, 2),
        ("sdxl_controlnet", {"guidance_scale": 0}, 1),
    ],
)
def test_auto_splits_branches_only_where_the_call_has_them(name, arguments, branches):
    pipeline = guided.PIPELINES[name]()[0]
    with (
        mock.patch.multiple(dist, is_initialized=lambda: True, get_world_size=lambda: 8),
        mock.patch("ringlet.parallel.config.measure_topology", Topology),
        mock.patch("ringlet.parallel.config.agreement_among", lambda _: None),
    ):
        config = ParallelConfig.auto(pipeline, **arguments)
    context = config.context_parallel_config
    assert config.cfg_degree == branches
    assert context.ring_degree * context.ulysses_degree * branches == 8


def test_auto_leaves_together_the_branches_that_cannot_be_split():
    parts = guided.PIPELINES["sd3"]()[0].components
    parts = {
        name: x for name, x in parts.items() if name not in ("image_encoder", "feature_extractor")
    }
    perturbed = diffusers.StableDiffusion3PAGPipeline(**parts, pag_applied_layers="blocks.0")
    cached = guided.PIPELINES["ltx"]()[0]
    skip_steps(cached)  # Its whole doubled batch decides.
    assert [describe.describe(x, {}).branches for x in (perturbed, cached)] == [1, 1]


def test_auto_on_one_device_and_on_bad_input():
    pipeline = tiny_pipeline()
    assert ParallelConfig.auto(pipeline) == ParallelConfig.auto(pipeline.transformer)
    assert ParallelConfig.auto(pipeline) == ParallelConfig()
    with pytest.raises(TypeError, match="hieght is no argument of a FluxPipeline"):
        ParallelConfig.auto(pipeline, hieght=512)
    with pytest.raises(TypeError, match=r"pipe is a Linear.*ContextParallelConfig\.auto"):
        ParallelConfig.auto(torch.nn.Linear(1, 1))


@pytest.mark.parametrize(
    ("switch", "kind", "words"),
    [
        ({"cfg_degree": 0}, ValueError, "cfg_degree is 0"),
        ({"cfg_degree": 2.0}, TypeError, "cfg_degree is 2.0"),
        ({"parallel_vae": "tiles"}, TypeError, "parallel_vae is 'tiles'"),
        ({"shard_weights": 4}, TypeError, "shard_weights is 4"),
        ({"cfg_degree": 2}, ValueError, "cfg_degree=2 x .* needs a process group"),
    ],
)
def test_a_bad_switch_is_named(switch, kind, words):
    with pytest.raises(kind, match=words):
        ringlet.enable_parallelism(tiny_pipeline(), ParallelConfig(**switch))


def test_a_switch_with_nothing_to_act_on_is_not_dropped(caplog):
    with pytest.raises(ringlet.UnsupportedError, match=r"parallel_vae is True.*Leave it out"):
        ringlet.enable_parallelism(decoder("llama"), ParallelConfig(parallel_vae=True))
    with caplog.at_level(logging.WARNING, "ringlet"):
        ringlet.enable_parallelism(tiny_pipeline().transformer, ParallelConfig(parallel_vae=True))
    assert "has no VAE" in caplog.text


def replayed(compiles_first):
    pipeline, given = flux_from_a_picture()
    requests = [given | {"prompt": prompt} for prompt in ("a", "b", "c")]
    expected = [generate(pipeline, x) for x in requests]
    config = ParallelConfig(None, 2, parallel_vae=True)
    steps = [ringlet.compile, lambda x: ringlet.enable_parallelism(x, config)]
    with graphs_on_a_cpu() as replays, mock.patch.dict(os.environ, NCCL_GRAPH_REGISTER="0"):
        for step in steps if compiles_first else steps[::-1]:
            step(pipeline)
        found = [generate(pipeline, x) for x in requests]
    return max(map(oracle.relative_error, found, expected)), len(set(replays))


@pytest.mark.parametrize("compiles_first", [False, True])
def test_compile_replays_the_text_encoders_the_steps_and_the_vae(ranks, compiles_first):
    for error, graphs in ranks(2).run(replayed, compiles_first):
        assert error < 1e-5 and graphs == 4


@pytest.mark.parametrize("output_type", ["pil", "np", "pt"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_compile_changes_no_bit_of_the_output_conversion(output_type, dtype):
    flux, film = tiny_pipeline(), tiny_wan()
    pixels = noise(2, 3, 4, 9, 11).to(dtype)

    def convert():
        picture = flux.image_processor.postprocess(pixels[:, :, 0], output_type=output_type)
        results = picture, film.video_processor.postprocess_video(pixels, output_type)
        return [x if output_type == "pt" else torch.from_numpy(np.array(x)) for x in results]

    expected = convert()
    ringlet.compile(flux)
    ringlet.compile(film)
    assert "postprocess_video" in vars(film.video_processor)
    torch.testing.assert_close(convert(), expected, rtol=0, atol=0)


def test_a_conversion_of_the_users_own_is_kept():
    pipeline = tiny_pipeline()
    pipeline.image_processor.numpy_to_pil = lambda pixels: "mine"
    ringlet.compile(pipeline)
    assert pipeline.image_processor.postprocess(noise(1, 3, 4, 4)) == "mine"


@torch.no_grad()
def vaes_over_nccl():
    """For each family, the errors of one process and of each shared call, against float32."""
    errors = {}
    for name in ("FLUX.1 and SD3", "Wan 2.1", "HunyuanVideo", "CogVideoX"):
        vae = vaes.build(name).cuda()
        pictures = [vaes.picture(name, 7).cuda() * scale for scale in (1, 0.5, -1)]
        exact = [vaes.round_trip(vae, x)[1] for x in pictures]
        vae.bfloat16()
        alone = [vaes.round_trip(vae, x.bfloat16())[1] for x in pictures]
        ringlet.enable_parallelism(vae, ParallelConfig(parallel_vae=True))
        ringlet.compile(vae)
        with mock.patch.object(logging.getLogger("ringlet"), "warning") as warning:
            shared = [vaes.round_trip(vae, x.bfloat16())[1] for x in pictures]
        said = [call.args[0] for call in warning.call_args_list]
        assert all("is compiling" in message for message in said), said
        errors[name] = [max(map(oracle.relative_error, x, exact)) for x in (alone, shared)]
    return errors


@GPU
@pytest.mark.parametrize("size", [2, 3])
def test_vaes_replayed_over_nccl(ranks, size):
    for errors in ranks(size, "cuda").run(vaes_over_nccl):
        for name, (alone, shared) in errors.items():
            assert shared < 2 * alone + torch.finfo(torch.bfloat16).eps, name


def pipeline_over_nccl(config):
    pipeline, given = flux_from_a_picture()
    requests = [given | {"prompt": prompt} for prompt in ("a", "b", "c")]
    exact = [generate(pipeline.to("cuda"), x) for x in requests]
    alone = [generate(pipeline.to(torch.bfloat16), x) for x in requests]
    ringlet.enable_parallelism(pipeline, config)
    ringlet.compile(pipeline)
    with mock.patch.object(logging.getLogger("ringlet"), "warning") as warning:
        shared = [generate(pipeline, x) for x in requests]
    assert not [call for call in warning.call_args_list if "CUDA graph" in call.args[0]]
    return [max(map(oracle.relative_error, x, exact)) for x in (alone, shared)]


@GPU
def test_a_whole_pipeline_compiled_over_nccl(ranks):
    config = ParallelConfig(ContextParallelConfig(1, 2), 2, parallel_vae=True)
    for alone, shared in ranks(4, "cuda").run(pipeline_over_nccl, config):
        assert shared < 2 * alone + torch.finfo(torch.bfloat16).eps
