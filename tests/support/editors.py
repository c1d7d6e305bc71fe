"""Tiny pipelines that take a picture, and one that makes sound."""

import diffusers
import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel

from tests.support import vaes
from tests.support.denoisers import CASES, TEXT_WIDTH
from tests.support.flux import tiny_pipeline
from tests.support.wan import tiny_wan

_TEXT = {"hidden_size": TEXT_WIDTH, "intermediate_size": 16, "num_hidden_layers": 1}
_TEXT |= {"num_attention_heads": 1, "num_key_value_heads": 1}


def _denoiser(name, **changes):
    torch.manual_seed(0)
    return getattr(diffusers, name)(**CASES[name][1](7, 5)[0] | changes).eval()


def wan_image_to_video():
    """Beside the noise, the model gets four channels of mask and the picture's latent."""
    parts = tiny_wan().components | {"transformer_2": None}
    parts["transformer"] = _denoiser("WanTransformer3DModel", in_channels=12)
    return diffusers.WanImageToVideoPipeline(**parts)


def flux_fill():
    """Beside the noise, the model gets the masked picture's latent and the mask's pixels."""
    parts = tiny_pipeline(2).components
    del parts["image_encoder"], parts["feature_extractor"]
    changes = {"in_channels": 16 + 16 + 64, "out_channels": 16, "guidance_embeds": True}
    torch.manual_seed(0)
    model = diffusers.FluxTransformer2DModel.from_config(parts["transformer"].config, **changes)
    return diffusers.FluxFillPipeline(**parts | {"transformer": model.eval()})


def qwen_image_edit():
    marks = ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|im_start|>", "<|im_end|>"]
    tokenizer = transformers.Qwen2Tokenizer(
        vocab={x: n for n, x in enumerate([*marks, *sorted(ByteLevel.alphabet())])},
        merges=[],
        additional_special_tokens=marks,
        model_specific_special_tokens={"image_token": marks[0]},
    )
    pictures = transformers.Qwen2VLImageProcessorPil(min_pixels=28 * 28, max_pixels=56 * 56)
    rope = {"rope_type": "default", "mrope_section": [2, 2, 2], "rope_theta": 1e4}
    words = {"vocab_size": len(tokenizer), "bos_token_id": None, "eos_token_id": None}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    config = transformers.Qwen2_5_VLConfig(
        text_config=_TEXT | words | {"rope_parameters": rope},
        vision_config=vision | {"out_hidden_size": TEXT_WIDTH},
        image_token_id=0,
        vision_start_token_id=1,
        vision_end_token_id=2,
    )
    model = _denoiser("QwenImageTransformer2DModel", in_channels=16, out_channels=4)
    vae = {"base_dim": 3, "z_dim": 4, "dim_mult": [1] * 5, "num_res_blocks": 1}
    vae |= {"temperal_downsample": [False] * 4, "latents_mean": [0.0] * 4, "latents_std": [1.0] * 4}
    return diffusers.QwenImageEditPipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        vae=diffusers.AutoencoderKLQwenImage(**vae).eval(),
        text_encoder=transformers.Qwen2_5_VLForConditionalGeneration(config).eval(),
        tokenizer=tokenizer,
        # It does what Qwen's own does for a picture. That one needs torchvision, for video.
        processor=transformers.PaddleOCRVLProcessor(pictures, tokenizer),
        transformer=model,
    )


def ltx2():
    from diffusers.pipelines import ltx2

    tokenizer, vae = transformers.ByT5Tokenizer(), vaes.build("LTX-2")
    model = _denoiser("LTX2VideoTransformer3DModel")
    text = transformers.Gemma3TextConfig(**_TEXT, head_dim=8, vocab_size=len(tokenizer))
    each = {"num_attention_heads": 1, "attention_head_dim": TEXT_WIDTH, "num_layers": 1}
    each |= {"num_learnable_registers": None}
    connectors = {f"{x}_connector_{key}": each[key] for x in ("video", "audio") for key in each}
    sound = {"base_channels": 4, "ch_mult": (1,), "num_res_blocks": 1, "latent_channels": 2}
    audio_vae = diffusers.AutoencoderKLLTX2Audio(**sound, mel_bins=8)
    audio_vae.latents_std.fill_(1)
    voice = {"upsample_kernel_sizes": [80], "upsample_factors": [40], "output_sampling_rate": 8000}
    voice |= {"resnet_kernel_sizes": [3], "resnet_dilations": [[1]]}
    return diffusers.LTX2Pipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        vae=vae,
        audio_vae=audio_vae.eval(),
        text_encoder=transformers.Gemma3ForCausalLM(text).eval(),
        tokenizer=tokenizer,
        connectors=ltx2.LTX2TextConnectors(TEXT_WIDTH, 2, **connectors).eval(),
        transformer=model,
        vocoder=ltx2.LTX2Vocoder(in_channels=16, hidden_channels=8, **voice).eval(),
    )
