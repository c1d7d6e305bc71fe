"""A pipeline's ControlNets are sharded with its transformer."""

import diffusers
import pytest
import torch

from ringlet.diffusers import ContextParallelConfig as Config
from tests.support.cases import noise
from tests.support.denoisers import build, input_for, prompt
from tests.support.denoisers.running import counting_tokens, parallel, require


def vae(channels):
    """It halves each side."""
    torch.manual_seed(0)
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2}
    blocks |= {"up_block_types": ["UpDecoderBlock2D"] * 2, "block_out_channels": (4, 4)}
    return diffusers.AutoencoderKL(
        **blocks, norm_num_groups=1, latent_channels=channels, shift_factor=0.1
    )


def pipeline(kind, **components):
    names = kind._get_signature_keys(kind)[0]
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    pipe = kind(**dict.fromkeys(names) | components | {"scheduler": scheduler})
    pipe.set_progress_bar_config(disable=True)
    return pipe


def two_pictures():
    pictures = list(noise(2, 1, 3, 16, 32).sigmoid())
    return {"control_image": pictures, "controlnet_conditioning_scale": [0.5, 0.8]}


def flux():
    pipe = pipeline(
        diffusers.FluxControlNetPipeline,
        transformer=build("FluxTransformer2DModel"),
        controlnet=[build("FluxControlNetModel") for _ in range(2)],
        vae=vae(1),
    )
    return pipe, two_pictures() | {"pooled_prompt_embeds": noise(1, 8)}


def sd3():
    pipe = pipeline(
        diffusers.StableDiffusion3ControlNetPipeline,
        transformer=build("SD3Transformer2DModel"),
        controlnet=[build("SD3ControlNetModel") for _ in range(2)],
        vae=vae(4),
    )
    return pipe, two_pictures() | {"pooled_prompt_embeds": noise(1, 8), "guidance_scale": 1.0}


def qwen_image():
    sizes = {"base_dim": 4, "z_dim": 1, "dim_mult": [1, 1], "num_res_blocks": 1}
    sizes |= {"temperal_downsample": [False], "latents_mean": [0.0], "latents_std": [1.0]}
    pipe = pipeline(
        diffusers.QwenImageControlNetPipeline,
        transformer=build("QwenImageTransformer2DModel"),
        controlnet=diffusers.QwenImageMultiControlNetModel([build("QwenImageControlNetModel")]),
        vae=diffusers.AutoencoderKLQwenImage(**sizes),
    )
    return pipe, two_pictures() | {
        "prompt_embeds_mask": torch.ones(1, 7).long(),
        "true_cfg_scale": 1.0,
    }


def z_image():
    """The pipeline lends its transformer's refiners to the ControlNet."""
    pipe = pipeline(
        diffusers.ZImageControlNetPipeline,
        transformer=build("ZImageTransformer2DModel"),
        controlnet=build("ZImageControlNetModel control_noise_refiner"),
        vae=vae(4),
    )
    given = {"prompt_embeds": [prompt(7)[0]], "control_image": noise(1, 3, 16, 32).sigmoid()}
    return pipe, given | {"guidance_scale": 0.0}


PIPELINES = {
    "FluxControlNetModel": flux,
    "QwenImageControlNetModel": qwen_image,
    "SD3ControlNetModel": sd3,
    "ZImageControlNetModel": z_image,
}


def generate(name, config=None):
    """The latents, and the tokens that the last ControlNet's layers got."""
    pipe, given = PIPELINES[name]()
    given = {"prompt_embeds": prompt(7)[:1], "height": 16, "width": 32} | given
    given |= {"num_inference_steps": 2, "output_type": "latent"}
    last = getattr(pipe.controlnet, "nets", [pipe.controlnet])[-1]
    with counting_tokens(last) as tokens, parallel(pipe, config):
        latents = pipe(**given, generator=torch.Generator().manual_seed(0)).images
    assert not any(x._forward_pre_hooks or x._forward_hooks for x in pipe.controlnet.modules())
    return latents, torch.tensor(tokens)


@pytest.mark.parametrize("name", PIPELINES)
def test_a_pipeline_matches_one_process_and_shards_its_controlnets(ranks, name):
    require(name)
    expected, tokens = generate(name)
    by_rank = ranks(3).run(generate, name, Config(1, 3))
    for latents, _ in by_rank:
        torch.testing.assert_close(latents, expected, rtol=0, atol=1e-5)
    assert len(tokens) and torch.equal(sum(own for _, own in by_rank), tokens)


@torch.no_grad()
def control_at_two_sizes(config=None):
    name = "ZImageControlNetModel control_noise_refiner"
    model, controlnet = build("ZImageTransformer2DModel"), build(name)
    type(controlnet).from_transformer(controlnet, model)
    with parallel(model, config):
        return [controlnet(**input_for(name, side=side)) for side in (3, 5)]


def test_a_whole_controlnet_can_borrow_from_a_parallel_transformer(ranks):
    require("ZImageControlNetModel")
    expected = control_at_two_sizes()
    for residuals in ranks(2).run(control_at_two_sizes, Config(2)):
        torch.testing.assert_close(residuals, expected, rtol=0, atol=1e-5)
