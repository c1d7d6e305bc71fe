"""diffusers' own features, under parallelism."""

from unittest import mock

import accelerate
import peft
import pytest
import torch

import ringlet
from ringlet.diffusers import ContextParallelConfig as Config
from tests.support.denoisers import build, input_for
from tests.support.wan import film, tiny_wan

WAN, COGVIDEOX = "WanTransformer3DModel", "CogVideoXTransformer3DModel"


def lora_comes_and_goes(model, run):
    torch.manual_seed(1)
    model.add_adapter(peft.LoraConfig(target_modules=["to_q", "proj_out"], init_lora_weights=False))
    adapted = run()
    model.unload_lora()
    return adapted, run()


def offloaded_by_group(model, run):
    cpu = torch.device("cpu")
    with mock.patch("torch.accelerator.current_accelerator", return_value=cpu):  # for 0.36
        model.enable_group_offload(cpu, cpu, offload_type="block_level", num_blocks_per_group=1)
    return run()


def offloaded_by_layer(model, run):
    accelerate.cpu_offload(model, "cpu")
    return run()


def fused(model, run):
    model.fuse_qkv_projections()
    return run()


def one_processor_for_all_layers(model, run):
    model.set_attn_processor(type(next(iter(build_like(model).attn_processors.values())))())
    return run()


def build_like(model):
    return type(model).from_config(model.config)


def compiled_whole(model, run):
    if hasattr(model, "_ringlet_hooks"):
        model.compile(fullgraph=True, backend="eager")
    return run()


@torch.no_grad()
def use(feature, name, config=None):
    model = build(name)
    if config:
        ringlet.enable_parallelism(model, config)
    return feature(model, lambda: model(**input_for(name)).sample)


@pytest.mark.parametrize("name", [WAN, COGVIDEOX])
@pytest.mark.parametrize(
    "feature",
    [
        lora_comes_and_goes,
        offloaded_by_group,
        offloaded_by_layer,
        fused,
        one_processor_for_all_layers,
        compiled_whole,
    ],
)
def test_a_feature_added_after_parallelism(ranks, feature, name):
    expected = use(feature, name)
    for result in ranks(2).run(use, feature, name, Config(1, 2)):
        torch.testing.assert_close(result, expected, rtol=0, atol=1e-5)


def film_in_parallel(config):
    pipeline, tokens = tiny_wan(), {}
    ringlet.enable_parallelism(pipeline, config)
    for name in ("transformer", "transformer_2"):
        block = getattr(pipeline, name).blocks[1]
        block.register_forward_hook(
            lambda _, __, out, name=name: tokens.update({name: out.shape[1]})
        )
    return film(pipeline), tokens


def test_a_pipeline_with_two_transformers(ranks):
    expected = film(tiny_wan())
    for (video, tokens), count in zip(
        ranks(2).run(film_in_parallel, Config(2)), (4, 5), strict=True
    ):
        assert tokens == {"transformer": count, "transformer_2": count}
        torch.testing.assert_close(video, expected, rtol=0, atol=1e-5)
