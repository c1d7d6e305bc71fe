"""Small FLUX models and their input."""

import diffusers
import torch
import transformers

from tests.support.cases import noise


def tiny_pipeline(heads=4):
    tokenizer = transformers.ByT5Tokenizer(model_max_length=77)  # Bytes need no vocabulary file.
    words = {
        "vocab_size": len(tokenizer),
        "bos_token_id": None,
        "eos_token_id": tokenizer.eos_token_id,
    }
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)  # Every rank must build the same weights.
        clip = transformers.CLIPTextConfig(
            hidden_size=32,
            intermediate_size=64,
            num_hidden_layers=1,
            num_attention_heads=2,
            **words,
        )
        t5 = transformers.T5Config(d_model=32, d_kv=16, d_ff=64, num_layers=1, num_heads=2, **words)
        transformer = diffusers.FluxTransformer2DModel(
            in_channels=16,
            num_layers=2,
            num_single_layers=2,
            attention_head_dim=64,
            num_attention_heads=heads,
            joint_attention_dim=32,
            pooled_projection_dim=32,
            axes_dims_rope=(8, 28, 28),
        )
        # Untrained attention is almost an even average, which would hide a fault from `--verify`.
        for name, weight in transformer.named_parameters():
            if ".attn.norm_" in name:
                torch.nn.init.constant_(weight, 2.0)
        vae = diffusers.AutoencoderKL(
            down_block_types=("DownEncoderBlock2D",) * 3,
            up_block_types=("UpDecoderBlock2D",) * 3,
            block_out_channels=(8, 8, 8),
            norm_num_groups=2,
            shift_factor=0.0,
            mid_block_add_attention=False,
        )
        return diffusers.FluxPipeline(
            scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
            vae=vae.eval(),
            text_encoder=transformers.CLIPTextModel(clip).eval(),
            tokenizer=tokenizer,
            text_encoder_2=transformers.T5EncoderModel(t5).eval(),
            tokenizer_2=tokenizer,
            transformer=transformer.eval(),
        )


def transformer():
    return tiny_pipeline(heads=3).transformer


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


def draw(pipeline, height=32, width=32, text=16, seed=0, steps=2):
    pipeline.set_progress_bar_config(disable=True)
    images = pipeline(
        "a red circle",
        height=height,
        width=width,
        max_sequence_length=text,
        num_inference_steps=steps,
        generator=torch.Generator().manual_seed(seed),
        output_type="pt",
    ).images
    return images.float().cpu()
