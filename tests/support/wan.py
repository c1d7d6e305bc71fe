"""A tiny Wan 2.2 pipeline, which has two transformers."""

import diffusers
import torch
import transformers

from tests.support.denoisers import TEXT_WIDTH, build, prompt


def tiny_wan():
    tokenizer = transformers.ByT5Tokenizer()
    first, second = build("WanTransformer3DModel"), build("WanTransformer3DModel")
    second.proj_out.weight.data.neg_()
    shape = {"d_model": TEXT_WIDTH, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    torch.manual_seed(0)
    encoder = transformers.UMT5EncoderModel(
        transformers.UMT5Config(vocab_size=len(tokenizer), **shape)
    )
    vae = diffusers.AutoencoderKLWan(
        base_dim=3,
        z_dim=4,
        dim_mult=[1] * 4,
        num_res_blocks=1,
        latents_mean=[0.0] * 4,
        latents_std=[1.0] * 4,
    )
    return diffusers.WanPipeline(
        tokenizer=tokenizer,
        text_encoder=encoder.eval(),
        vae=vae.eval(),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        transformer=first,
        transformer_2=second,
        boundary_ratio=0.5,
    )


def film(pipeline):
    pipeline.set_progress_bar_config(disable=True)
    given = {"prompt_embeds": prompt(7)[:1], "negative_prompt_embeds": prompt(7)[1:]}
    given |= {"num_frames": 9, "height": 16, "width": 48, "num_inference_steps": 2}
    return pipeline(**given, generator=torch.Generator().manual_seed(0), output_type="pt")[0]
