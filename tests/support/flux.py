"""Small FLUX models and their input."""

import torch
from diffusers import FluxTransformer2DModel

from ringlet.cli.generate.built_in import built_in_pipeline
from tests.support.cases import noise


def transformer():
    return built_in_pipeline(heads=3).transformer


def full_size_transformer():
    """FLUX.1-dev's architecture, with random bf16 weights on the GPU."""
    torch.manual_seed(0)
    with torch.device("meta"):
        model = FluxTransformer2DModel(guidance_embeds=True).bfloat16()
    for module in model.to_empty(device="cuda").modules():
        if hasattr(module, "reset_parameters"):
            module.reset_parameters()
    return model.requires_grad_(False)


def step_input(model, text=7, image=15, batch=2):
    config = model.config
    given = {
        "hidden_states": noise(batch, image, config.in_channels, seed=1),
        "encoder_hidden_states": noise(batch, text, config.joint_attention_dim, seed=2),
        "pooled_projections": noise(batch, config.pooled_projection_dim, seed=3),
        "timestep": torch.full((batch,), 0.5),
        "img_ids": torch.tensor([[0.0, n // 64, n % 64] for n in range(image)]),
        "txt_ids": torch.zeros(text, 3),
    }
    if config.guidance_embeds:
        given["guidance"] = torch.full((batch,), 3.5)
    return {name: x.to(model.device, model.dtype) for name, x in given.items()}


def draw(pipeline, height=32, width=32, text=16, seed=0):
    pipeline.set_progress_bar_config(disable=True)
    images = pipeline(
        "a red circle",
        height=height,
        width=width,
        max_sequence_length=text,
        num_inference_steps=2,
        generator=torch.Generator().manual_seed(seed),
        output_type="pt",
    ).images
    return images.float().cpu()
