"""Tiny stock pipelines with guidance on. They take embeddings, and return latents."""

import contextlib
import inspect

import diffusers
import torch

from tests.support.cases import noise
from tests.support.denoisers import CASES, TEXT_WIDTH, build, padding, prompt

PIPELINES = {}
STEPS = 3


def recipe(function):
    """The function returns a pipeline, and the arguments of a request."""
    PIPELINES[function.__name__] = function
    return function


def request(pipeline, given, seed=0, **changes):
    torch.manual_seed(seed)
    given = {"num_inference_steps": STEPS, **given, **changes}
    given["generator"] = torch.Generator().manual_seed(seed)
    pipeline.set_progress_bar_config(disable=True)
    if isinstance(pipeline, diffusers.ModularPipeline):
        return pipeline(**given, output="latents")
    return pipeline(**given, output_type="latent", return_dict=False)[0]


@contextlib.contextmanager
def counting_samples(target):
    """The size of the batch in each forward that this rank runs."""
    parts = getattr(target, "components", {"transformer": target})
    models = [x for name, x in parts.items() if name.startswith(("transformer", "unet")) and x]
    sizes = []

    def count(model, args, kwargs):
        sizes.append(len(args[0] if args else kwargs.get("hidden_states", kwargs.get("sample"))))

    with contextlib.ExitStack() as handles:
        for model in models:
            handles.enter_context(model.register_forward_pre_hook(count, with_kwargs=True))
        yield sizes


def _assemble(kind, **parts):
    kind = getattr(diffusers, kind)
    needs = [k for k, x in inspect.signature(kind).parameters.items() if x.default is x.empty]
    scheduler = {"scheduler": diffusers.FlowMatchEulerDiscreteScheduler()}
    return kind(**dict.fromkeys(needs) | scheduler | parts)


def _denoiser(name, **changes):
    torch.manual_seed(0)
    return getattr(diffusers, name)(**CASES[name][1](7, 5)[0] | changes).eval()


def _both(**tensors):
    """The first sample is the prompt's, and the second the negative prompt's."""
    negative = {f"negative_{name}": x[1:] for name, x in tensors.items()}
    return {name: x[:1] for name, x in tensors.items()} | negative


_VIDEO = {"num_frames": 9, "height": 16, "width": 80}


@recipe
def wan():
    parts = {"tokenizer": None, "text_encoder": None, "vae": None}
    pipeline = _assemble("WanPipeline", transformer=build("WanTransformer3DModel"), **parts)
    return pipeline, _both(prompt_embeds=prompt(7)) | _VIDEO


@recipe
def wan_2_2():
    first, second = build("WanTransformer3DModel"), build("WanTransformer3DModel")
    second.proj_out.weight.data.neg_()
    parts = {"transformer": first, "transformer_2": second, "boundary_ratio": 0.6}
    return _assemble("WanPipeline", **parts), _both(prompt_embeds=prompt(7)) | _VIDEO


@recipe
def qwen_image():
    """The prompt has 9 tokens and a mask, and the negative one has 3."""
    model = _denoiser("QwenImageTransformer2DModel")
    given = {"prompt_embeds": prompt(9)[:1], "prompt_embeds_mask": padding(9)[:1]}
    given |= {"negative_prompt_embeds": prompt(3)[1:], "height": 48, "width": 80}
    if diffusers.__version__.startswith("0.36"):  # It needs both masks, and no padding in them.
        given["prompt_embeds_mask"] = torch.ones(1, 9, dtype=torch.long)
        given["negative_prompt_embeds_mask"] = torch.ones(1, 3, dtype=torch.long)
    return _assemble("QwenImagePipeline", transformer=model), given


@recipe
def flux():
    given = _both(prompt_embeds=prompt(7), pooled_prompt_embeds=noise(2, 8))
    given |= {"height": 48, "width": 80, "true_cfg_scale": 2.0}
    return _assemble("FluxPipeline", transformer=build("FluxTransformer2DModel")), given


@recipe
def hunyuan_video():
    given = _both(
        prompt_embeds=prompt(7), prompt_attention_mask=padding(7), pooled_prompt_embeds=noise(2, 8)
    )
    model = build("HunyuanVideoTransformer3DModel")
    pipeline = _assemble("HunyuanVideoPipeline", transformer=model)
    return pipeline, given | _VIDEO | {"true_cfg_scale": 2.0}


@recipe
def sd3():
    given = _both(prompt_embeds=prompt(7), pooled_prompt_embeds=noise(2, 8))
    pipeline = _assemble("StableDiffusion3Pipeline", transformer=build("SD3Transformer2DModel"))
    return pipeline, given | {"height": 48, "width": 80}


@recipe
def cogvideox():
    """Its rotary tables have two rows, as the batch has."""
    parts = {"transformer": build("CogVideoXTransformer3DModel")}
    pipeline = _assemble("CogVideoXPipeline", **parts, scheduler=diffusers.CogVideoXDDIMScheduler())
    return pipeline, _both(prompt_embeds=prompt(7)) | {"num_frames": 5, "height": 16, "width": 16}


@recipe
def ltx():
    given = _both(prompt_embeds=prompt(7), prompt_attention_mask=padding(7))
    pipeline = _assemble("LTXPipeline", transformer=build("LTXVideoTransformer3DModel"))
    return pipeline, given | {"num_frames": 17, "height": 32, "width": 160}


@recipe
def z_image():
    given = {"prompt_embeds": [prompt(39)[0]], "negative_prompt_embeds": [prompt(3)[1]]}
    pipeline = _assemble("ZImagePipeline", transformer=build("ZImageTransformer2DModel"))
    return pipeline, given | {"height": 48, "width": 80}


@recipe
def sdxl_controlnet():
    torch.manual_seed(0)
    unet = diffusers.UNet2DConditionModel(
        block_out_channels=(8, 8),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        layers_per_block=1,
        norm_num_groups=2,
        attention_head_dim=2,
        cross_attention_dim=TEXT_WIDTH,
        addition_embed_type="text_time",
        addition_time_embed_dim=4,
        projection_class_embeddings_input_dim=32,
    )
    controlnet = diffusers.ControlNetModel.from_unet(
        unet, conditioning_embedding_out_channels=(4,) * 4
    )
    for weight in controlnet.parameters():  # Its last layers start at 0.
        weight.data.normal_(std=0.2)
    parts = {"unet": unet.eval(), "controlnet": controlnet.eval(), "add_watermarker": False}
    parts["scheduler"] = diffusers.DDIMScheduler(clip_sample=False, beta_end=0.002)
    pipeline = _assemble("StableDiffusionXLControlNetPipeline", **parts)
    given = _both(prompt_embeds=prompt(7), pooled_prompt_embeds=noise(2, 8))
    return pipeline, given | {"image": noise(1, 3, 48, 80).sigmoid()}


@recipe
def modular_wan():
    """Without the blocks that encode text and decode video. Set a guider of your choice."""
    from diffusers.modular_pipelines import wan

    blocks = (getattr(wan, "WanBlocks", None) or wan.WanAutoBlocks)().sub_blocks["denoise"]
    pipeline = blocks.init_pipeline()
    scheduler = diffusers.UniPCMultistepScheduler(
        prediction_type="flow_prediction", use_flow_sigmas=True
    )
    model = _denoiser("WanTransformer3DModel", in_channels=16, out_channels=16)
    pipeline.update_components(transformer=model, scheduler=scheduler)
    return pipeline, _both(prompt_embeds=prompt(7)) | _VIDEO


@recipe
def modular_qwen_image():
    from diffusers.modular_pipelines import qwenimage

    pipeline = qwenimage.QwenImageAutoBlocks().sub_blocks["denoise"].init_pipeline()
    stock, given = qwen_image()
    pipeline.update_components(transformer=stock.transformer, scheduler=stock.scheduler)
    return pipeline, given | {"negative_prompt_embeds_mask": torch.ones(1, 3, dtype=torch.long)}
