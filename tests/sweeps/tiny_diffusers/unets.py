"""UNets, and the ControlNets that have their shape."""

import torch

from tests.support.cases import noise
from tests.support.denoisers import TEXT_WIDTH, TIMESTEP

from .cases import case, image, integers

CHANNELS = {"block_out_channels": (24, 48)}


def blocks(ending, up=True):
    """Two levels, of which the larger has attention."""
    config = {"down_block_types": (f"CrossAttnDownBlock{ending}", f"DownBlock{ending}")}
    if up:
        config["up_block_types"] = f"UpBlock{ending}", f"CrossAttnUpBlock{ending}"
    return CHANNELS | config


@case("UNet1DModel")
def unet_1d():
    config = {"extra_in_channels": 16, "block_out_channels": (32, 32, 64), "time_embedding_dim": 16}
    return config, {"sample": noise(2, 4, 56)}


@case("UNet2DModel")
def unet_2d():
    config = {"down_block_types": ("AttnDownBlock2D", "DownBlock2D"), "attention_head_dim": 8}
    config |= {"up_block_types": ("UpBlock2D", "AttnUpBlock2D")}
    return CHANNELS | config, {"sample": image()}


@case("UNet2DConditionModel")
def stable_diffusion(up=True):
    """Here `attention_head_dim` is the number of heads."""
    config = blocks("2D", up) | {"attention_head_dim": 3, "num_attention_heads": None}
    return config, {"sample": image(patch=1)}


@case("UNet2DConditionModel", "SDXL")
def sdxl(up=True):
    config, given = stable_diffusion(up)
    config |= {"use_linear_projection": True, "addition_embed_type": "text_time"}
    config |= {"addition_time_embed_dim": 4, "projection_class_embeddings_input_dim": 32}
    added = {"text_embeds": noise(2, 8), "time_ids": noise(2, 6)}
    return config, given | {"added_cond_kwargs": added}


@case("UNet2DConditionModel", "with added keys, as in DeepFloyd IF")
def added_keys():
    config, _ = stable_diffusion()
    config |= {"down_block_types": ("SimpleCrossAttnDownBlock2D", "ResnetDownsampleBlock2D")}
    config |= {"up_block_types": ("ResnetUpsampleBlock2D", "SimpleCrossAttnUpBlock2D")}
    config |= {"mid_block_type": "UNetMidBlock2DSimpleCrossAttn", "attention_head_dim": 8}
    return config, {"sample": image(), "encoder_attention_mask": None}


@case("DreamLiteUNetModel")
def dreamlite():
    config = {"block_out_channels": (24, 24, 48), "attention_head_dim": 3, "ff_mult": 2}
    return config | {"num_attention_heads": None}, {"sample": image(patch=1)}


@case("Kandinsky3UNet")
def kandinsky3():
    config = {"time_embedding_dim": 16, "groups": 2, "attention_head_dim": 4}
    config |= {"block_out_channels": (16, 32, 32, 32), "encoder_hid_dim": TEXT_WIDTH}
    return config | {"layers_per_block": 2}, {"sample": noise(2, 4, 8, 24)}


@case("StableCascadeUNet")
def stable_cascade():
    config = {"conditioning_dim": 24, "block_out_channels": (24, 24), "num_attention_heads": (3, 3)}
    config |= {"down_num_layers_per_block": (1, 1), "up_num_layers_per_block": (1, 1)}
    config |= {"clip_text_pooled_in_channels": 8, "timestep_ratio_embedding_dim": 8}
    given = {"sample": image(), "timestep_ratio": TIMESTEP}
    return config, given | {"clip_text_pooled": noise(2, 1, 8)}


@case("UVit2DModel")
def uvit():
    config = {"cond_embed_dim": 8, "micro_cond_encode_dim": 2, "micro_cond_embed_dim": 10}
    config |= {"encoder_hidden_size": TEXT_WIDTH, "vocab_size": 9, "codebook_size": 8}
    config |= {"in_channels": 24, "block_out_channels": 24, "num_res_blocks": 1}
    given = {"input_ids": integers(9, 2, 5, 7), "pooled_text_emb": noise(2, 8)}
    return config | {"block_num_heads": 3}, given | {"micro_conds": noise(2, 5)}


def clip():
    return noise(2, 4, 5, 3, 7)


@case("UNet3DConditionModel")
def unet_3d():
    config = blocks("3D") | {"attention_head_dim": 8, "num_attention_heads": None}
    return config, {"sample": clip(), "timestep": TIMESTEP[:1]}


@case("I2VGenXLUNet")
def i2vgen():
    config, given = unet_3d()
    given |= {"fps": torch.tensor([8]), "image_latents": clip().flip(2)}
    return config, given | {"image_embeddings": noise(2, 1, TEXT_WIDTH)}


@case("UNetMotionModel")
def motion(up=True):
    config = blocks("Motion", up) | {"motion_num_attention_heads": 3}
    return config, {"sample": clip(), "encoder_hidden_states": noise(10, 7, TEXT_WIDTH)}


@case("UNetSpatioTemporalConditionModel")
def stable_video():
    """Its norms always have 32 groups."""
    config = blocks("SpatioTemporal") | {"block_out_channels": (32, 32), "num_attention_heads": 2}
    config |= {"addition_time_embed_dim": 4, "projection_class_embeddings_input_dim": 12}
    given = {"sample": noise(2, 5, 4, 2, 14), "encoder_hidden_states": noise(2, 1, TEXT_WIDTH)}
    return config, given | {"added_time_ids": noise(2, 3)}


@case("ControlNetModel")
def controlnet():
    config, given = sdxl(up=False)
    config |= {"conditioning_embedding_out_channels": (4, 8)}
    return config, given | {"controlnet_cond": image(3)}


@case("ControlNetUnionModel")
def controlnet_union():
    config, given = controlnet()
    config |= {"num_control_type": 2, "num_trans_channel": 24, "num_proj_channel": 24}
    given |= {"controlnet_cond": [image(3)], "control_type": torch.eye(2), "control_type_idx": [1]}
    return config, given


@case("SparseControlNetModel")
def sparse_controlnet():
    config, _ = motion(up=False)
    given = {"sample": clip()[:1], "controlnet_cond": clip()[1:], "timestep": TIMESTEP[:1]}
    given |= {"encoder_hidden_states": noise(5, 7, TEXT_WIDTH)}
    return config, given | {"conditioning_mask": clip()[:1, :1]}


@case("UNetControlNetXSModel")
def controlnet_xs():
    config = blocks("2D") | {"ctrl_block_out_channels": (6, 12), "ctrl_num_attention_heads": 3}
    config |= {"ctrl_conditioning_embedding_out_channels": (4, 8), "ctrl_max_norm_num_groups": 2}
    return config, {"sample": image(), "controlnet_cond": image(3, patch=4)}


def wrapper(kind, held, count=2, listed=(), **more):
    """It holds `count` ControlNets, and takes a list of each of the `listed` arguments."""

    def adapt(given):
        lists = {name: [given[name]] * 2 for name in ("controlnet_cond", *listed)}
        return given | lists | {"conditioning_scale": [1.0, 0.5], "return_dict": False} | more

    case(kind)(lambda: ({"holds": [held] * count}, adapt))


wrapper("MultiControlNetModel", "ControlNetModel")
wrapper(
    "MultiControlNetUnionModel", "ControlNetUnionModel", listed=("control_type", "control_type_idx")
)
wrapper("FluxMultiControlNetModel", "FluxControlNetModel", controlnet_mode=torch.ones(2, 2).long())
wrapper("HunyuanDiT2DMultiControlNetModel", "HunyuanDiT2DControlNetModel")
wrapper("QwenImageMultiControlNetModel", "QwenImageControlNetModel", count=1)
wrapper("SD3MultiControlNetModel", "SD3ControlNetModel")
