"""IP-Adapters, loaded by diffusers' own code, under full plans and on the fallback."""

import copy
import functools
import gc
import weakref

import pytest
import torch
import torch.distributed as dist
from torch.overrides import TorchFunctionMode

import ringlet
from ringlet.diffusers import ContextParallelConfig as Config
from tests.support import ip_adapters
from tests.support.flux import tiny_pipeline
from tests.support.ip_adapters import embeddings, setting
from tests.support.watching import watching_attention

FLUX, CHROMA, SD3 = (f"{name}Transformer2DModel" for name in ("Flux", "Chroma", "SD3"))


@torch.no_grad()
def load_scale_and_unload(name, config=None, loads_first=False):
    model, pipeline, load, input_for = setting(name)
    steps = [load, lambda: config and ringlet.enable_parallelism(model, config)]
    for step in steps if loads_first else steps[::-1]:
        step()
    with watching_attention() as plans:
        outputs = [model(**input_for())[0]]
    for scale in (0.3, 0.0) if name == SD3 else ([0.3, 2.0], [0.0, 0.0]):
        pipeline.set_ip_adapter_scale(scale)
        outputs.append(model(**input_for())[0])
    adapters = [weakref.ref(x) for x in model.attn_processors.values() if hasattr(x, "to_k_ip")]
    pipeline.unload_ip_adapter()
    outputs.append(model(**input_for(prompted=False))[0])
    gc.collect()
    assert adapters and not any(adapter() for adapter in adapters)
    load()
    ringlet.disable_parallelism(model)  # before a forward has met the new processors
    assert all(type(x).__module__.startswith("diffusers.") for x in model.attn_processors.values())
    return torch.stack([*outputs, model(**input_for())[0]]), len(plans)


@functools.cache
def untouched(name):
    outputs = load_scale_and_unload(name)[0]
    assert all((outputs[n] - outputs[n + 1]).abs().max() > 1e-2 for n in (0, 1, 3))
    return outputs


def attention_calls(name):
    model, _, load, input_for = setting(name)
    load()
    with Counting() as counter:
        model(**input_for())
    return counter.calls


class Counting(TorchFunctionMode):
    calls = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.calls += func is torch.nn.functional.scaled_dot_product_attention
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    ("name", "config", "loads_first"),
    [
        (FLUX, Config(1, 3), True),
        (CHROMA, Config(2, 1), False),
        (SD3, Config(2, 2), True),
        ("small", Config(3, 1), True),
        ("sdxl", Config(1, 2), False),
    ],
)
def test_adapters_are_loaded_scaled_and_unloaded(ranks, name, config, loads_first):
    pool, calls = ranks(config.ring_degree * config.ulysses_degree), attention_calls(name)
    for outputs, served in pool.run(load_scale_and_unload, name, config, loads_first):
        torch.testing.assert_close(outputs, untouched(name), rtol=1e-5, atol=1e-5)
        assert served == calls


class Sharpening(TorchFunctionMode):
    """It needs the whole keys."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is not torch.nn.functional.scaled_dot_product_attention:
            return func(*args, **(kwargs or {}))
        named = dict(zip(("query", "key", "value"), args, strict=False)) | kwargs
        return func(**named | {"key": named["key"] * named["key"].std(2, keepdim=True)})


def combined(name, config=None):
    """Copied, under a mode, and in training with a hook that needs the prompt whole."""
    model, _, load, input_for = setting(name)
    if config:
        ringlet.enable_parallelism(model, config)
    load()
    with torch.no_grad():
        results = [copy.deepcopy(model)(**input_for())[0]]
        with Sharpening():
            results.append(model(**input_for())[0])
    projection = (
        model.image_proj.norm_out
        if name == SD3
        else model.encoder_hid_proj.image_projection_layers[0].norm
    )
    projection.register_forward_hook(lambda module, args, x: x.cumsum(1))
    model.enable_gradient_checkpointing()
    model(**input_for())[0].square().mean().backward()
    gradients = torch.cat([x.grad.flatten() for x in model.parameters() if x.grad is not None])
    if config:
        dist.all_reduce(gradients)
        gradients /= dist.get_world_size()
    return [*results, gradients]


@pytest.mark.parametrize("name", [FLUX, SD3])
def test_adapters_combine_with_the_rest(ranks, name):
    expected = combined(name)
    for results in ranks(2).run(combined, name, Config(1, 2)):
        torch.testing.assert_close(results, expected, rtol=1e-5, atol=1e-5)


@torch.no_grad()
def compiled(config=None):
    """The first forward that meets the new processors is traced."""
    model, _, load, input_for = setting(FLUX)
    del model.transformer_blocks[1:], model.single_transformer_blocks[:]
    if config:
        ringlet.enable_parallelism(model, config)
    load()
    call = torch.compile(model, fullgraph=True, backend="eager") if config else model
    return call(**input_for())[0]


def test_it_compiles_as_one_graph(ranks):
    for output in ranks(2).run(compiled, Config(1, 2)):
        torch.testing.assert_close(output, compiled(), rtol=1e-5, atol=1e-5)


@torch.no_grad()
def with_unlike_scales(name):
    model, pipeline, load, input_for = setting(name)
    load()
    ringlet.enable_parallelism(model, Config(1, 2))
    scales = [x if name == SD3 else [0.5, x] for x in (0.0, 1.0)]
    pipeline.set_ip_adapter_scale(scales[dist.get_rank()])
    with pytest.raises(ValueError, match="Ranks disagree on the IP-Adapter's scales"):
        model(**input_for())
    pipeline.set_ip_adapter_scale(scales[1])
    return bool(ringlet.verify(model, **input_for()))


@pytest.mark.parametrize("name", [SD3, "small"])
def test_ranks_with_unlike_scales_are_refused(ranks, name):
    assert ranks(2).run(with_unlike_scales, name) == [True, True]


def draw_with_a_prompt(config=None):
    pipeline = tiny_pipeline()
    pipeline.set_progress_bar_config(disable=True)
    if config:
        ringlet.enable_parallelism(pipeline, config)
    weights = ip_adapters.for_flux(pipeline.transformer)
    pipeline.load_ip_adapter(weights, "", image_encoder_pretrained_model_name_or_path=None)
    options = {"height": 24, "width": 40, "max_sequence_length": 7, "num_inference_steps": 2}
    options |= {"generator": torch.Generator().manual_seed(0), "output_type": "latent"}
    prompts = {f"{x}ip_adapter_image_embeds": embeddings(1, 1) for x in ("", "negative_")}
    return pipeline("a red circle", **prompts, **options).images


def test_a_pipeline_draws_the_same_with_an_image_prompt(ranks):
    for latents in ranks(2).run(draw_with_a_prompt, Config(1, 2)):
        torch.testing.assert_close(latents, draw_with_a_prompt(), rtol=1e-5, atol=1e-5)
