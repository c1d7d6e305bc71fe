"""The other image models."""

import torch

from tests.support.cases import noise

from .inputs import (
    HEADS,
    TEXT_WIDTH,
    TIMESTEP,
    WIDTH,
    angles,
    grid,
    image,
    padding,
    prompt,
    residuals,
)
from .registry import case


@case("SD3Transformer2DModel")
def sd3(text, side):
    config = {**HEADS, "in_channels": 4, "out_channels": 4, "num_layers": 3, "sample_size": 16}
    config |= {"joint_attention_dim": TEXT_WIDTH, "caption_projection_dim": WIDTH}
    config |= {"pooled_projection_dim": 8, "dual_attention_layers": (1,), "qk_norm": "rms_norm"}
    given = {"hidden_states": image(side), "encoder_hidden_states": prompt(text)}
    given |= {"pooled_projections": noise(2, 8), "timestep": 1000 * TIMESTEP, "skip_layers": [0]}
    return config, given | {"block_controlnet_hidden_states": residuals(3 * side)}


@case("PixArtTransformer2DModel")
def pixart(text, side):
    config = {**HEADS, "num_layers": 2, "cross_attention_dim": WIDTH, "sample_size": 16}
    given = {"hidden_states": image(side), "encoder_hidden_states": prompt(text)}
    given |= {"timestep": 1000 * TIMESTEP, "encoder_attention_mask": padding(text)}
    given |= {
        "attention_mask": padding(3 * side),
        "added_cond_kwargs": {"resolution": None, "aspect_ratio": None},
    }
    return config | {"caption_channels": TEXT_WIDTH}, given


@case("SD3ControlNetModel")
def sd3_controlnet(text, side):
    config, given = sd3(text, side)
    del given["skip_layers"], given["block_controlnet_hidden_states"]
    config |= {"num_layers": 2, "pos_embed_max_size": 8}
    return config, given | {"controlnet_cond": image(side, seed=4)}


@case("SD3ControlNetModel", "without text")
def sd3_controlnet_without_text(text, side):
    config, given = sd3_controlnet(text, side)
    config |= {"joint_attention_dim": None, "use_pos_embed": False}
    del given["encoder_hidden_states"]
    return config, given | {"hidden_states": noise(2, 3 * side, WIDTH)}


@case("AuraFlowTransformer2DModel")
def auraflow(text, side):
    config = {**HEADS, "num_mmdit_layers": 2, "num_single_dit_layers": 2, "pos_embed_max_size": 64}
    config |= {"joint_attention_dim": TEXT_WIDTH, "caption_projection_dim": WIDTH}
    given = {"hidden_states": image(side), "encoder_hidden_states": prompt(text)}
    return config, given | {"timestep": TIMESTEP}


@case("CogView4Transformer2DModel")
@case("CogView3PlusTransformer2DModel")
def cogview(text, side):
    config = {**HEADS, "in_channels": 4, "out_channels": 4, "num_layers": 2, "condition_dim": 2}
    config |= {"text_embed_dim": TEXT_WIDTH, "time_embed_dim": 8, "pos_embed_max_size": 8}
    given = {"hidden_states": image(side), "encoder_hidden_states": prompt(text)}
    given |= dict.fromkeys(("original_size", "target_size", "crop_coords"), noise(2, 2))
    return config, given | {"timestep": 1000 * TIMESTEP}


@case("CogView4Transformer2DModel", "with its RoPE given")
def cogview_with_rope(text, side):
    config, given = cogview(text, side)
    return config, given | {"image_rotary_emb": angles(3 * side)}


@case("HiDreamImageTransformer2DModel")
def hidream(text, side):
    """An image that isn't square is padded to `max_resolution`, and gets a mask."""
    config = {**HEADS, "in_channels": 4, "patch_size": 2, "num_layers": 2, "num_single_layers": 2}
    config |= {"caption_channels": [TEXT_WIDTH, 8], "text_emb_dim": 8, "axes_dims_rope": (4, 6, 6)}
    config |= {"max_resolution": (10, 10), "llama_layers": [0, 1, 2, 1], "num_routed_experts": 3}
    return config, {
        "hidden_states": image(side) if side < 7 else noise(2, 4, 2 * side, 2 * side),
        "timesteps": 1000 * TIMESTEP,
        "encoder_hidden_states_t5": prompt(text),
        "encoder_hidden_states_llama3": noise(3, 2, text + 4, 8),
        "pooled_embeds": noise(2, 8),
    }


@case("Ideogram4Transformer2DModel")
def ideogram4(text, side):
    config = {**HEADS, "in_channels": 4, "num_layers": 2, "intermediate_size": 32, "adaln_dim": 8}
    config |= {"llm_features_dim": TEXT_WIDTH, "mrope_section": (4, 2, 2)}
    tokens = text + 3 * side
    is_real = torch.cat([padding(text).flip(1), torch.ones(2, 3 * side, dtype=torch.long)], 1)
    return config, {
        "hidden_states": noise(2, tokens, 4),
        "encoder_hidden_states": prompt(tokens),
        "timestep": noise(2, tokens).abs() / 1000 if side < 7 else TIMESTEP,
        "position_ids": grid(1, tokens).long().expand(2, -1, -1),
        "segment_ids": is_real,
        "indicator": is_real * (2 + (torch.arange(tokens) < text)),
    }


@case("Krea2Transformer2DModel")
def krea2(text, side):
    config = {**HEADS, "in_channels": 4, "num_layers": 2, "num_key_value_heads": 1}
    config |= {"intermediate_size": 32, "text_intermediate_size": 16, "axes_dims_rope": (4, 6, 6)}
    config |= {"text_hidden_dim": TEXT_WIDTH, "num_text_layers": 2, "timestep_embed_dim": 16}
    config |= {"text_num_attention_heads": 1, "text_num_key_value_heads": 1}
    config |= {"num_layerwise_text_blocks": 1, "num_refiner_text_blocks": 1}
    return config, {
        "hidden_states": noise(2, 3 * side, 4),
        "encoder_hidden_states": noise(2, text, 2, TEXT_WIDTH),
        "encoder_attention_mask": padding(text, torch.bool),
        "timestep": TIMESTEP,
        "position_ids": grid(1, text + 3 * side),
    }


@case("PRXTransformer2DModel")
def prx(text, side):
    config = {"in_channels": 4, "context_in_dim": TEXT_WIDTH, "hidden_size": WIDTH}
    config |= {"num_heads": 3, "depth": 2, "axes_dim": [8, 8]}
    given = {"hidden_states": image(side), "encoder_hidden_states": prompt(text)}
    return config, given | {"timestep": TIMESTEP, "attention_mask": padding(text)}
