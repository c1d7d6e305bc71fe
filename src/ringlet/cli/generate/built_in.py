"""A small FLUX pipeline that needs no download. It is untrained, so it draws coloured noise."""

from typing import Any

import diffusers
import torch
import transformers

DEFAULTS = {"num_inference_steps": 4, "height": 256, "width": 256, "max_sequence_length": 64}


def built_in_pipeline(heads: int = 4) -> Any:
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
