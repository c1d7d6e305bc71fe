"""A launched pipeline is used as the pipeline itself is, and gives what that gives."""

import concurrent.futures
import contextlib
import io
import os
import threading

import diffusers
import numpy as np
import peft
import pytest
import torch
from PIL import Image

import ringlet
from ringlet import ContextParallelConfig, ParallelConfig
from ringlet.shapes.model import ShapesPipeline
from tests.support.flux import tiny_pipeline
from tests.support.owners import in_an_owner, seeded
from tests.support.wan import tiny_wan

TWO = ContextParallelConfig(ulysses_degree=2)
SMALL = {"height": 32, "width": 24, "num_inference_steps": 3, "max_sequence_length": 9}


def flux():
    pipeline = tiny_pipeline(heads=2)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def draw(pipe, **arguments):
    arguments = {"generator": seeded(), "output_type": "pt", **SMALL, **arguments}
    return pipe("a cat", **arguments).images


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-4)


def save_lora(folder):
    model = flux().transformer
    torch.manual_seed(0)
    model.add_adapter(
        peft.LoraConfig(r=4, target_modules=["to_q", "to_v"], init_lora_weights=False)
    )
    diffusers.FluxPipeline.save_lora_weights(folder, peft.get_peft_model_state_dict(model))


@in_an_owner
def test_a_folder_gives_the_pipelines_own_output(tmp_path):
    (alone := flux()).save_pretrained(tmp_path)
    config = ParallelConfig(TWO, parallel_vae=True)
    with ringlet.launch(tmp_path, config, torch_dtype=torch.float32) as pipe:
        with contextlib.redirect_stderr(io.StringIO()) as shown:
            output = pipe("a cat", generator=seeded(), **SMALL)
        expected = alone("a cat", generator=seeded(), **SMALL)
        assert type(output) is type(expected) and isinstance(output.images[0], Image.Image)
        assert np.abs(np.array(output.images[0], int) - np.array(expected.images[0])).max() <= 1
        assert "3/3" in shown.getvalue()
        pipe.set_progress_bar_config(disable=True)
        with contextlib.redirect_stderr(io.StringIO()) as shown:
            draw(pipe)
        assert not shown.getvalue()


@in_an_owner
def test_randomness_is_that_of_one_process():
    def session(pipe):
        pipe.scheduler = type(flux().scheduler)(stochastic_sampling=True)  # It draws globally.
        own, several = seeded(1), [seeded(2), seeded(3)]
        torch.manual_seed(4)
        results = [draw(pipe, generator=x) for x in (None, None, own, own, torch.default_generator)]
        results.append(draw(pipe, generator=several, num_images_per_prompt=2))
        return [*results, torch.rand(3), *(torch.rand(3, generator=x) for x in (own, *several))]

    with ringlet.launch(flux, TWO) as pipe:
        assert_same(found := session(pipe), session(flux()))
    assert (found[0] - found[1]).abs().max() > 0.01


@in_an_owner
def test_methods_attributes_and_ringlets_calls_reach_every_rank(tmp_path):
    save_lora(tmp_path / "lora")

    def session(pipe):
        os.chdir(tmp_path)
        results = [draw(pipe)]
        pipe.load_lora_weights(
            "lora", weight_name="pytorch_lora_weights.safetensors", adapter_name="a"
        )
        results.append(draw(pipe))
        pipe.set_adapters(["a"], [0.5])
        own = pipe.scheduler
        pipe.scheduler = diffusers.FlowMatchEulerDiscreteScheduler.from_config(own.config, shift=9)
        ringlet.set_attention_backend(pipe, "reference")
        results.append(draw(pipe.to("cpu")))
        pipe.scheduler = own
        pipe.transformer.transformer_blocks[0].attn.to_v.enable_adapters(False)
        text, pooled, _ = pipe.encode_prompt("a dog", None, max_sequence_length=5)
        given = {"prompt_embeds": text, "pooled_prompt_embeds": pooled, "output_type": "pt"}
        assert pipe.get_active_adapters() == ["a"] and not hasattr(pipe, "nothing")
        return [*results, pipe(**given, **SMALL, generator=seeded()).images]

    with ringlet.launch(flux, TWO) as pipe:
        assert_same(found := session(pipe), session(flux()))
        assert pipe.run(lambda own, x: (type(own).__name__, x), x=3) == ("FluxPipeline", 3)
        assert pipe.components["vae"].config.latent_channels == 4
    assert (found[0] - found[1]).abs().max() > 0.01


@in_an_owner
def test_a_callback_runs_in_the_caller_and_may_use_the_pipeline():
    def session(pipe):
        seen = []

        def callback(own, step, timestep, tensors):
            latents = tensors["latents"]
            preview = own.vae.decode(latents.view(1, 4, 8, 6)).sample
            seen.append((step, timestep, own.num_timesteps, latents.clone(), preview))
            if step == 0:
                latents.mul_(0.5)
                return {}
            own._interrupt = step == 2
            return {"latents": latents + 1}

        with torch.no_grad():
            return draw(pipe, callback_on_step_end=callback, num_inference_steps=5), seen

    with ringlet.launch(flux, ParallelConfig(TWO, parallel_vae=True)) as pipe:
        assert_same(found := session(pipe), session(flux()))
    assert len(found[1]) == 3


@in_an_owner
def test_threads_take_turns():
    def request(pipe, seed):
        given = {"height": 16 + 8 * seed, "width": 16, "num_inference_steps": 2}
        return pipe("a red circle", seeded(seed), **given).images

    with ringlet.launch("ringlet:shapes", TWO) as pipe:
        with concurrent.futures.ThreadPoolExecutor(4) as threads:
            found = list(threads.map(request, [pipe] * 8, range(8)))
        assert_same(found, [request(ShapesPipeline.trained(), seed) for seed in range(8)])


@pytest.mark.parametrize("config", ["cfg_degree=2", "shard_weights=True", None])
@in_an_owner
def test_a_video_with_each_switch_after_a_cancel(config):
    def film(pipe, **more):
        sizes = {"num_frames": 5, "height": 16, "width": 32, "num_inference_steps": 3}
        return pipe("a cat", **sizes, **more, max_sequence_length=7, generator=seeded()).frames

    configs = {
        "cfg_degree=2": ParallelConfig(cfg_degree=2, parallel_vae=True),
        "shard_weights=True": ParallelConfig(ContextParallelConfig(2), shard_weights=True),
    }
    with ringlet.launch(tiny_wan, configs.get(config)) as pipe:
        with pytest.raises(concurrent.futures.CancelledError):
            film(pipe, callback_on_step_end=lambda *_: pipe.cancel())
        assert_same(film(pipe), film(tiny_wan()))


@in_an_owner
def test_bad_requests_raise_and_the_ranks_live_on():
    class Odd(Exception):
        def __init__(self, *, code):
            super().__init__(f"code {code}")

    def raise_odd(pipeline):
        raise Odd(code=7)

    def fail_once(pipeline, part, rank):
        def hook(*_):
            handle.remove()
            raise ValueError(f"{part} is at fault")

        if torch.distributed.get_rank() == rank:
            handle = getattr(pipeline, part).register_forward_pre_hook(hook)

    expected = draw(flux())
    with ringlet.launch(flux, TWO) as pipe:
        for request, kind, words in [
            (lambda: draw(pipe, max_sequence_length=999), ValueError, "^`max_sequence_length`"),
            (lambda: draw(pipe, colour=1), TypeError, "unexpected keyword argument 'colour'"),
            (lambda: draw(pipe, latents=torch.ones(1, 12, 3)), RuntimeError, "shapes cannot be"),
            (lambda: draw(pipe, latents=threading.Lock()), TypeError, "^latents, a lock, can't"),
            (lambda: pipe.run(lambda _: threading.Lock()), TypeError, "result can't leave"),
            (lambda: pipe.run(raise_odd), RuntimeError, "^Odd: code 7"),
            (lambda: draw(pipe, callback_on_step_end=lambda *_: 1 / 0), ZeroDivisionError, "zero"),
        ]:
            with pytest.raises(kind, match=words):
                request()
            assert_same(draw(pipe), expected)
        for part, rank in [("text_encoder", 1), ("text_encoder", 0), ("transformer", 1)]:
            pipe.run(fail_once, part, rank)
            with pytest.raises(ValueError, match=f"{part} is at fault") as caught:
                draw(pipe)
            assert ("in hook" in str(caught.value.__cause__)) == (rank == 0)
            assert_same(draw(pipe), expected)


@pytest.mark.parametrize(
    ("model", "config", "kind", "words"),
    [
        (torch.nn.Linear(1, 1), None, TypeError, "model is a Linear. Pass a Hub id"),
        ("ringlet:shapes", 2, TypeError, "config is a builtins.int"),
    ],
)
def test_bad_arguments_start_nothing(model, config, kind, words):
    with pytest.raises(kind, match=words):
        ringlet.launch(model, config)
