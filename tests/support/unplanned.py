"""Tiny models that have no plan, and input of sizes that don't divide."""

import diffusers
import torch

from tests.support import denoisers
from tests.support.cases import noise

TEXT_WIDTH = 12
CASES = {}
_UNET = {"block_out_channels": (12, 24), "norm_num_groups": 4, "layers_per_block": 1}
_CONDITIONED = _UNET | {
    "cross_attention_dim": TEXT_WIDTH,
    "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
    "attention_head_dim": (2, 3),  # In these models, that is the number of heads.
}
_UP = {"up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D")}


def case(function):
    CASES[function.__name__] = function
    return function


def build(name):
    torch.manual_seed(0)
    model = CASES[name]()[0]().eval()
    with torch.no_grad():
        for weight in model.parameters():
            if weight.dim() > 1:  # Some start at 0.
                weight.normal_(std=weight[0].numel() ** -0.5)
    return model


def input_for(name):
    return CASES[name]()[1]


def _image():
    given = {"sample": noise(1, 4, 5, 7), "timestep": torch.tensor([3])}
    return given | {"encoder_hidden_states": noise(1, 7, TEXT_WIDTH, seed=1)}


@case
def sd():
    given = _image() | {"encoder_attention_mask": denoisers.padding(7)[:1]}
    return lambda: diffusers.UNet2DConditionModel(**_CONDITIONED, **_UP), given


@case
def sdxl():
    config = _CONDITIONED | _UP | {"use_linear_projection": True, "addition_time_embed_dim": 2}
    config |= {"addition_embed_type": "text_time", "projection_class_embeddings_input_dim": 17}
    added = {"text_embeds": noise(1, 5, seed=2), "time_ids": noise(1, 6, seed=3)}
    return lambda: diffusers.UNet2DConditionModel(**config), _image() | {"added_cond_kwargs": added}


@case
def controlnet():
    config = _CONDITIONED | {"conditioning_embedding_out_channels": (4,)}
    given = _image() | {"controlnet_cond": noise(1, 3, 5, 7, seed=2)}
    return lambda: diffusers.ControlNetModel(**config), given


@case
def unconditional():
    config = _UNET | {"down_block_types": ("DownBlock2D", "AttnDownBlock2D")}
    config |= {"up_block_types": ("AttnUpBlock2D", "UpBlock2D"), "attention_head_dim": 8}
    return lambda: diffusers.UNet2DModel(**config), {"sample": noise(1, 3, 6, 10), "timestep": 3}


@case
def motion():
    config = _UNET | {"cross_attention_dim": TEXT_WIDTH, "num_attention_heads": 2}
    config |= {"down_block_types": ("CrossAttnDownBlockMotion", "DownBlockMotion")}
    config |= {"up_block_types": ("UpBlockMotion", "CrossAttnUpBlockMotion")}
    given = {"sample": noise(1, 4, 5, 2, 6), "timestep": 3}
    given |= {"encoder_hidden_states": noise(5, 7, TEXT_WIDTH, seed=1)}
    return lambda: diffusers.UNetMotionModel(**config, motion_num_attention_heads=3), given


@case
def spatio_temporal():
    config = {"block_out_channels": (32,), "layers_per_block": 1, "num_attention_heads": 2}
    config |= {"down_block_types": ("CrossAttnDownBlockSpatioTemporal",)}
    config |= {"up_block_types": ("CrossAttnUpBlockSpatioTemporal",)}
    config |= {"cross_attention_dim": TEXT_WIDTH, "addition_time_embed_dim": 2}
    config |= {"projection_class_embeddings_input_dim": 6}
    given = {"sample": noise(1, 5, 8, 3, 3), "timestep": 3, "added_time_ids": noise(1, 3, seed=2)}
    given |= {"encoder_hidden_states": noise(1, 1, TEXT_WIDTH, seed=1)}
    return lambda: diffusers.UNetSpatioTemporalConditionModel(**config), given


class CentredFlux(diffusers.FluxTransformer2DModel):
    def forward(self, hidden_states, *args, **kwargs):
        return super().forward(hidden_states - hidden_states.mean(1, keepdim=True), *args, **kwargs)


@case
def own_forward():
    config, given = denoisers.flux(7, 5)
    return lambda: CentredFlux(**config), given
