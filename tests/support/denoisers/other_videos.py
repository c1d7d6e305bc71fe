"""The other video models."""

import torch

from tests.support.cases import noise

from .inputs import HEADS, TEXT_WIDTH, TIMESTEP, WIDTH, angles, grid, padding, prompt, video
from .registry import case


@case("LTXVideoTransformer3DModel")
def ltx(text, side):
    config = {**HEADS, "in_channels": 4, "out_channels": 4, "num_layers": 2}
    config |= {"cross_attention_dim": WIDTH, "caption_channels": TEXT_WIDTH}
    given = {"hidden_states": noise(2, 3 * side, 4), "encoder_hidden_states": prompt(text)}
    given |= {"encoder_attention_mask": padding(text), "timestep": 100 * noise(2, 3 * side).abs()}
    return config, given | {"num_frames": 3, "height": 1, "width": side}


@case("LTX2VideoTransformer3DModel")
def ltx2(text, side):
    config, given = ltx(text, side)
    config |= {"audio_in_channels": 4, "audio_out_channels": 4, "audio_num_attention_heads": 3}
    config |= {"audio_attention_head_dim": 8, "audio_cross_attention_dim": 24}
    return config, given | {
        "audio_hidden_states": noise(2, 9, 4),
        "audio_encoder_hidden_states": prompt(text + 2, seed=3),
        "audio_encoder_attention_mask": padding(text + 2),
        "audio_timestep": 1000 * TIMESTEP,
        "audio_num_frames": 9,
    }


@case("LTX2VideoTransformer3DModel", "perturbed and masked")
def ltx2_perturbed(text, side):
    config, given = ltx2(text, side)
    config |= {"rope_type": "split", "perturbed_attn": True, "gated_attn": True}
    visible = (noise(2, 3 * side, 3 * side) > 0) | torch.eye(3 * side, dtype=torch.bool)
    return config, given | {
        "spatio_temporal_guidance_blocks": [1],
        "video_self_attention_mask": visible,
    }


def like_minimax(text, tokens):
    config = {**HEADS, "hidden_size": 40, "num_layers": 2, "num_refiner_layers": 1, "ffn_dim": 32}
    config |= {"in_channels": 1, "text_dim": TEXT_WIDTH, "freq_dim": 16, "rope_freq_dim": 2}
    config |= {"time_embed_hidden_dim": 16, "time_embed_dim": 16}
    places = torch.arange(text + tokens)
    given = {
        "encoder_hidden_states": prompt(text),
        "timestep": TIMESTEP,
        "text_indices": places[:text],
    }
    given |= {"timestep_indices": places % 5 // 3, "token_tags": places % 3}
    return config, given | {"position_ids": grid(1, len(places))}, places[text:]


@case("MiniMaxH3Transformer3DModel")
def minimax(text, side):
    config, given, places = like_minimax(text, 3 * side + 5)
    given |= {"hidden_states": noise(2, 3 * side, 4), "video_indices": places[5:]}
    given |= {"audio_hidden_states": noise(2, 5, 6), "audio_indices": places[:5]}
    return config | {"audio_in_channels": 6}, given


@case("MiniMaxH3ImageTransformer2DModel")
def minimax_image(text, side):
    config, given, places = like_minimax(text, 4 * side)
    given |= {"hidden_states": noise(2, 4 * side, 4), "image_indices": places, "pdd_step_index": 1}
    return config | {"num_pdd_heads": 2}, given


@case("MochiTransformer3DModel")
def mochi(text, side):
    config = {**HEADS, "in_channels": 4, "num_layers": 2, "pooled_projection_dim": 16}
    given = {"hidden_states": video(side), "encoder_hidden_states": noise(2, text, 16)}
    given |= {"timestep": 1000 * TIMESTEP, "encoder_attention_mask": padding(text, torch.bool)}
    return config | {"text_embed_dim": 16, "time_embed_dim": 8}, given


@case("CogVideoXTransformer3DModel")
def cogvideox(text, side):
    config = {**HEADS, "in_channels": 4, "out_channels": 4, "num_layers": 2, "time_embed_dim": 8}
    config |= {"text_embed_dim": TEXT_WIDTH, "use_rotary_positional_embeddings": True}
    given = {"hidden_states": video(side).transpose(1, 2), "encoder_hidden_states": prompt(text)}
    return config, given | {
        "timestep": 1000 * TIMESTEP,
        "image_rotary_emb": angles(3 * side),
    }


@case("CosmosTransformer3DModel")
def cosmos(text, side):
    config = {**HEADS, "in_channels": 4, "out_channels": 4, "num_layers": 2, "adaln_lora_dim": 8}
    config |= {"text_embed_dim": TEXT_WIDTH, "max_size": (4, 32, 32), "concat_padding_mask": False}
    given = {"hidden_states": video(side), "encoder_hidden_states": prompt(text)}
    return config, given | {"timestep": TIMESTEP, "attention_mask": padding(text, torch.bool)}


@case("CosmosTransformer3DModel", "with a timestep a frame")
def cosmos_by_frame(text, side):
    config, given = cosmos(text, side)
    return config, given | {"timestep": noise(2, 1, 3, 1, 1).abs()}


def attends_by_position_alone(model):
    """Kandinsky 5 rounds Q and K to bf16, which would magnify a change in their last bit."""
    for path, weight in model.named_parameters():
        if path.endswith(("self_attention.to_query.weight", "self_attention.to_key.weight")):
            weight.zero_()


@case("Kandinsky5Transformer3DModel", adjust=attends_by_position_alone)
def kandinsky5(text, side):
    config = {"in_text_dim": TEXT_WIDTH, "in_text_dim2": 8, "time_dim": 16, "model_dim": WIDTH}
    config |= {"ff_dim": 32, "num_text_blocks": 1, "num_visual_blocks": 2, "axes_dims": (4, 6, 6)}
    given = {"hidden_states": video(side).movedim(1, -1).contiguous(), "timestep": 1000 * TIMESTEP}
    given |= {"encoder_hidden_states": prompt(text), "pooled_projections": noise(2, 8)}
    given |= {"visual_rope_pos": [torch.arange(n) for n in (3, 1, side)]}
    return config, given | {"text_rope_pos": torch.arange(text)}


@case("Kandinsky6Transformer3DModel")
def kandinsky6(text, side):
    config, given = kandinsky5(text, side)
    config |= {"in_visual_dim": 4, "out_visual_dim": 4, "visual_cond": False, "ca_rope": True}
    del given["text_rope_pos"]
    given |= {"encoder_attention_mask": padding(text, torch.bool)}
    return config, given | ({"audio_hidden_states": noise(2, 9, 20)} if side < 7 else {})


@case("EasyAnimateTransformer3DModel")
def easyanimate(text, side):
    config = {**HEADS, "in_channels": 6, "out_channels": 4, "patch_size": 2, "time_embed_dim": 8}
    config |= {"num_layers": 2, "mmdit_layers": 1, "text_embed_dim": TEXT_WIDTH}
    given = {"hidden_states": video(side), "control_latents": video(side, channels=2)}
    return config, given | {"encoder_hidden_states": prompt(text), "timestep": 1000 * TIMESTEP}
