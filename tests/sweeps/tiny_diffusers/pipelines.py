"""Tiny stock pipelines. A recipe returns one, and what its call needs besides the usual."""

import inspect

import diffusers
import torch
import transformers
from diffusers.pipelines.qwenimage import pipeline_qwenimage_edit
from PIL import Image

from tests.support import denoisers
from tests.support.cases import noise
from tests.support.denoisers import TEXT_WIDTH, padding, prompt
from tests.support.flux import tiny_pipeline
from tests.support.wan import tiny_wan

from . import build, cases, enliven, model_classes

RECIPES = {}
TOKENIZER = transformers.ByT5Tokenizer(model_max_length=15)  # Bytes need no vocabulary file.
TOKENIZER.chat_template = "{{ messages[0].content }}"
PROMPTS = {"prompt": "a red circle", "negative_prompt": "blur", "max_sequence_length": 15}
SHAPE = {"vocab_size": len(TOKENIZER), "num_hidden_layers": 2, "num_attention_heads": 2}
SHAPE |= {"intermediate_size": 16, "bos_token_id": None, "eos_token_id": 1, "pad_token_id": 0}
VAE = {"latent_channels": 4, "norm_num_groups": 2, "layers_per_block": 1}
VAE_2D = VAE | {"down_block_types": ("DownEncoderBlock2D",) * 2, "block_out_channels": (8, 8)}
VAE_2D |= {"up_block_types": ("UpDecoderBlock2D",) * 2}
# With fewer channels, its RMS norms magnify rounding past 1e-5 even in one process.
LIKE_WAN = {"base_dim": 16, "z_dim": 4, "dim_mult": [1] * 4, "num_res_blocks": 1}
LIKE_WAN |= {"latents_mean": [0.1] * 4, "latents_std": [1.2] * 4}


def recipe(function):
    RECIPES[function.__name__] = function
    return function


def assemble(kind, **parts):
    """Parts that aren't given are None, or else the usual scheduler and tokenizer."""
    usual = {"scheduler": diffusers.FlowMatchEulerDiscreteScheduler()}
    for name, part in parts.items():
        if name.startswith("text_encoder"):
            usual[name.replace("text_encoder", "tokenizer")] = TOKENIZER
        if isinstance(part, torch.nn.Module):
            part.eval()
    kind = getattr(diffusers, kind)
    needs = [k for k, x in inspect.signature(kind).parameters.items() if x.default is x.empty]
    return kind(**dict.fromkeys(needs) | usual | parts)


def denoiser(kind, **changes):
    """The class's tiny case, changed to fit a pipeline."""
    config = denoisers.CASES[kind][1](7, 5) if kind in denoisers.CASES else cases.CASES[kind][1]()
    usual = getattr(diffusers, kind) if kind in denoisers.CASES else None
    config = config[0] | changes
    return enliven(usual(**config) if usual else cases.construct(model_classes()[kind], config))


def clip(width, pooled):
    config = transformers.CLIPTextConfig(hidden_size=width, projection_dim=pooled, **SHAPE)
    return transformers.CLIPTextModelWithProjection(config)


def t5():
    shape = {"d_model": TEXT_WIDTH, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    return transformers.T5EncoderModel(transformers.T5Config(vocab_size=len(TOKENIZER), **shape))


def decoder(family):
    shape = SHAPE | {"hidden_size": TEXT_WIDTH, "head_dim": 8, "num_key_value_heads": 1}
    return transformers.AutoModel.from_config(transformers.AutoConfig.for_model(family, **shape))


def image_vae():
    return diffusers.AutoencoderKL(**VAE_2D, shift_factor=0.1)


def picture(height, width):
    return Image.fromarray((noise(height, width, 3).sigmoid() * 255).byte().numpy())


def embeddings(*names, **tensors):
    """The first sample is the prompt's, and the second the negative prompt's."""
    found = dict(zip(names, (prompt(7), padding(7)), strict=False)) | tensors
    return {k: x[:1] for k, x in found.items()} | {f"negative_{k}": x[1:] for k, x in found.items()}


@recipe
def flux():
    return tiny_pipeline(), PROMPTS | {"height": 24, "width": 40, "true_cfg_scale": 2.0}


@recipe
def flux2_klein():
    parts = {"transformer": denoiser("Flux2Transformer2DModel", in_channels=16, guidance_embeds=0)}
    parts |= {"vae": diffusers.AutoencoderKLFlux2(**VAE_2D), "text_encoder": decoder("qwen3")}
    given = {"prompt": "a red circle", "max_sequence_length": 15, "text_encoder_out_layers": (1,)}
    given |= {"image": picture(64, 68), "height": 20, "width": 28}
    return assemble("Flux2KleinPipeline", **parts), given


def _sdxl_parts():
    parts = {"unet": build("UNet2DConditionModel SDXL"), "vae": image_vae()}
    parts |= {"text_encoder": clip(4, 8), "text_encoder_2": clip(8, 8)}
    return parts | {"scheduler": diffusers.EulerDiscreteScheduler()}


@recipe
def sdxl():
    given = {"prompt": "a red circle", "height": 24, "width": 40}
    return assemble("StableDiffusionXLPipeline", **_sdxl_parts()), given


@recipe
def sdxl_controlnet():
    parts = _sdxl_parts() | {"controlnet": build("ControlNetModel")}
    given = {"prompt": "a red circle", "image": picture(24, 40)}
    return assemble("StableDiffusionXLControlNetPipeline", **parts), given


@recipe
def sd3():
    parts = {"transformer": build("SD3Transformer2DModel"), "vae": image_vae()}
    parts |= {"text_encoder": clip(4, 4), "text_encoder_2": clip(4, 4), "text_encoder_3": t5()}
    given = {"height": 20, "width": 28, "skip_guidance_layers": [1]}
    given |= {"skip_layer_guidance_stop": 0.6}
    return assemble("StableDiffusion3Pipeline", **parts), PROMPTS | given


@recipe
def qwen_image_edit():
    # It would enlarge the picture to a million pixels.
    pipeline_qwenimage_edit.calculate_dimensions = lambda area, ratio: (32, 48, None)
    model = denoiser("QwenImageTransformer2DModel", in_channels=16, out_channels=4)
    parts = {"transformer": model, "vae": diffusers.AutoencoderKLQwenImage(**LIKE_WAN)}
    given = embeddings("prompt_embeds", "prompt_embeds_mask")
    given |= {"image": picture(8, 8), "height": 48, "width": 80}
    return assemble("QwenImageEditPipeline", **parts), given


@recipe
def z_image():
    parts = {"transformer": build("ZImageTransformer2DModel"), "text_encoder": decoder("qwen3")}
    pipeline = assemble("ZImagePipeline", **parts, vae=image_vae())
    return pipeline, PROMPTS | {"height": 20, "width": 28}


@recipe
def lumina2():
    parts = {"transformer": build("Lumina2Transformer2DModel"), "text_encoder": decoder("gemma2")}
    pipeline = assemble("Lumina2Pipeline", **parts, vae=image_vae())
    return pipeline, PROMPTS | {"height": 48, "width": 80, "system_prompt": ""}


@recipe
def hidream():
    model = build("HiDreamImageTransformer2DModel")
    text = denoisers.input_for("HiDreamImageTransformer2DModel")
    given = embeddings(
        prompt_embeds_t5=text["encoder_hidden_states_t5"],
        pooled_prompt_embeds=text["pooled_embeds"],
    )
    first, second = text["encoder_hidden_states_llama3"].split(1, 1)
    given |= {"prompt_embeds_llama3": first, "negative_prompt_embeds_llama3": second}
    pipeline = assemble("HiDreamImagePipeline", transformer=model, vae=image_vae())
    pipeline.default_sample_size = 10  # It scales every size to this area.
    return pipeline, given


@recipe
def sana():
    shape = {"block_out_channels": (8, 16), "layers_per_block": (1, 1)}
    shape |= {"block_types": ("ResBlock", "EfficientViTBlock"), "qkv_multiscales": ((), (5,))}
    shape = {f"{side}_{k}": x for k, x in shape.items() for side in ("encoder", "decoder")}
    vae = diffusers.AutoencoderDC(latent_channels=4, attention_head_dim=4, **shape)
    parts = {"transformer": build("SanaTransformer2DModel"), "text_encoder": decoder("gemma2")}
    given = {"height": 32, "width": 32, "use_resolution_binning": False}
    given |= {"complex_human_instruction": None}
    return assemble("SanaPipeline", **parts, vae=vae), PROMPTS | given


@recipe
def wan():
    return tiny_wan(), PROMPTS | {"num_frames": 9, "height": 48, "width": 16}


@recipe
def wan_from_an_image():
    model = denoiser("WanTransformer3DModel", in_channels=12)
    parts = {"transformer": model, "vae": diffusers.AutoencoderKLWan(**LIKE_WAN)}
    parts |= {"text_encoder": t5(), "scheduler": diffusers.UniPCMultistepScheduler()}
    given = {"image": picture(48, 16), "num_frames": 9, "height": 48, "width": 16}
    return assemble("WanImageToVideoPipeline", **parts), PROMPTS | given


@recipe
def cogvideox():
    vae = diffusers.AutoencoderKLCogVideoX(**VAE, block_out_channels=(4,) * 4)
    vae.decoder.conv_out.conv.weight.data *= 0.1  # or most pixels would be clamped
    parts = {"transformer": build("CogVideoXTransformer3DModel"), "text_encoder": t5()}
    parts |= {"scheduler": diffusers.CogVideoXDPMScheduler(), "vae": vae}
    given = {"num_frames": 9, "height": 48, "width": 16, "use_dynamic_cfg": True}
    return assemble("CogVideoXPipeline", **parts), PROMPTS | given


@recipe
def ltx():
    shape = {"block_out_channels": (8,) * 4, "layers_per_block": (1,) * 5}
    shape |= {f"decoder_{name}": x for name, x in shape.items()}
    vae = diffusers.AutoencoderKLLTXVideo(**shape, latent_channels=4, timestep_conditioning=True)
    parts = {"transformer": build("LTXVideoTransformer3DModel"), "text_encoder": t5(), "vae": vae}
    given = {"num_frames": 9, "height": 160, "width": 32, "decode_timestep": 0.05}
    return assemble("LTXPipeline", **parts), PROMPTS | given


@recipe
def hunyuan_video():
    vae = diffusers.AutoencoderKLHunyuanVideo(**VAE, block_out_channels=(4,) * 4)
    given = embeddings("prompt_embeds", "prompt_attention_mask", pooled_prompt_embeds=noise(2, 8))
    given |= {"num_frames": 9, "height": 48, "width": 16, "true_cfg_scale": 2.0}
    model = build("HunyuanVideoTransformer3DModel")
    return assemble("HunyuanVideoPipeline", transformer=model, vae=vae), given


def _another(kind, first, **parts):
    """A pipeline for another task, from the parts of one."""
    return getattr(diffusers, kind).from_pipe(first, **parts)


def _modular(blocks, first):
    pipeline = getattr(diffusers, blocks)().init_pipeline()
    wanted = pipeline.pretrained_component_names
    pipeline.update_components(**{k: x for k, x in first.components.items() if k in wanted})
    return pipeline


@recipe
def sdxl_inpainting():
    pipeline, given = sdxl()
    given |= {"image": picture(24, 40), "mask_image": picture(24, 40).convert("L"), "strength": 0.7}
    return _another("StableDiffusionXLInpaintPipeline", pipeline), given


@recipe
def sdxl_perturbed():
    pipeline, given = sdxl()
    return _another("StableDiffusionXLPAGPipeline", pipeline), given | {"pag_scale": 2.0}


@recipe
def sdxl_tiled():
    pipeline, given = sdxl()
    pipeline.vae.enable_tiling()
    pipeline.vae.enable_slicing()
    return pipeline, given | {"height": 56}


@recipe
def sd3_controlnets():
    pipeline, _ = sd3()
    nets = diffusers.SD3MultiControlNetModel([build("SD3ControlNetModel") for _ in range(2)])
    given = {"control_image": [picture(24, 24)] * 2, "height": 24, "width": 24}
    given |= {"controlnet_conditioning_scale": [0.2, 0.1], "control_guidance_end": [0.5, 1.0]}
    return _another(
        "StableDiffusion3ControlNetPipeline", pipeline, controlnet=nets
    ), PROMPTS | given


@recipe
def flux_controlnet():
    pipeline, given = flux()
    net = enliven(diffusers.FluxControlNetModel.from_transformer(pipeline.transformer, 1, 1, 64, 4))
    given |= {"control_image": picture(24, 40), "controlnet_conditioning_scale": 0.5}
    return _another("FluxControlNetPipeline", pipeline, controlnet=net), given


@recipe
def wan_modular():
    pipeline, given = wan()
    return _modular("Wan22Blocks", pipeline), given | {"output": "videos"}


@recipe
def sdxl_modular():
    pipeline, given = sdxl()
    return _modular("StableDiffusionXLAutoBlocks", pipeline), given | {"output": "images"}
