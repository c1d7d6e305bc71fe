"""Hunyuan's models, and PAN2."""

import functools

from tests.support.cases import noise

from .inputs import (
    HEADS,
    TEXT_WIDTH,
    TIMESTEP,
    WIDTH,
    angles,
    image,
    padding,
    prompt,
    residuals,
    video,
)
from .registry import case


def like_hunyuan(text, side):
    config = {**HEADS, "in_channels": 4, "out_channels": 4, "num_layers": 2}
    config |= {"num_refiner_layers": 1, "text_embed_dim": TEXT_WIDTH, "rope_axes_dim": (4, 6, 6)}
    given = {"hidden_states": video(side), "encoder_hidden_states": prompt(text)}
    return config, given | {"timestep": 1000 * TIMESTEP}


case("PAN2Transformer3DModel")(like_hunyuan)


@case("HunyuanVideoTransformer3DModel")
def hunyuan(text, side, **options):
    config, given = like_hunyuan(text, side)
    config |= {"num_single_layers": 2, "pooled_projection_dim": 8, **options}
    given |= {"pooled_projections": noise(2, 8), "guidance": TIMESTEP}
    return config, given | {"encoder_attention_mask": padding(text)}


case("HunyuanVideoTransformer3DModel", "from an image")(
    functools.partial(hunyuan, image_condition_type="token_replace")
)


@case("HunyuanVideo15Transformer3DModel")
def hunyuan15(text, side):
    config, given = like_hunyuan(text, side)
    config |= {"patch_size": 2, "text_embed_2_dim": TEXT_WIDTH, "image_embed_dim": 8}
    given |= {"encoder_hidden_states_2": prompt(1, seed=3), "encoder_attention_mask_2": padding(1)}
    return config, given | {"encoder_attention_mask": padding(text), "image_embeds": noise(2, 1, 8)}


@case("HunyuanImageTransformer2DModel")
def hunyuan_image(text, side):
    config, given = like_hunyuan(text, side)
    config |= {"num_single_layers": 2, "patch_size": (2, 2), "rope_axes_dim": (8, 8)}
    config |= {"text_embed_2_dim": 8, "use_meanflow": True}
    given |= {"hidden_states": image(side), "encoder_attention_mask": padding(text)}
    given |= {"encoder_hidden_states_2": noise(2, 4, 8), "encoder_attention_mask_2": padding(4)}
    return config, given | {"timestep_r": 100 * TIMESTEP}


def like_hunyuan_dit(side):
    config = {**HEADS, "hidden_size": WIDTH, "in_channels": 4, "patch_size": 2}
    config |= {"cross_attention_dim": TEXT_WIDTH, "cross_attention_dim_t5": 8, "text_len": 3}
    config |= {"text_len_t5": 4, "pooled_projection_dim": 8}
    config |= {"use_style_cond_and_image_meta_size": False}
    given = {"hidden_states": image(side), "timestep": 1000 * TIMESTEP}
    given |= {"encoder_hidden_states": prompt(3), "text_embedding_mask": padding(3)}
    given |= {"encoder_hidden_states_t5": noise(2, 4, 8), "text_embedding_mask_t5": padding(4)}
    return config, given | {"image_rotary_emb": angles(3 * side)}


@case("HunyuanDiT2DModel")
def hunyuan_dit(text, side):
    config, given = like_hunyuan_dit(side)
    return config | {"num_layers": 4}, given | {"controlnet_block_samples": residuals(3 * side, 1)}


@case("HunyuanDiT2DControlNetModel")
def hunyuan_dit_controlnet(text, side):
    config, given = like_hunyuan_dit(side)
    return config | {"transformer_num_layers": 6}, given | {"controlnet_cond": image(side, seed=4)}
