"""Transformers of video."""

from unittest import mock

import diffusers
import torch

from tests.support.cases import noise
from tests.support.denoisers import TIMESTEP, WIDTH, padding, prompt

from .cases import TEXT, TOKENS, case, integers, rope, tokens, video
from .images import sana


@case("LatteTransformer3DModel")
def latte():
    config = {"patch_size": 2, "norm_type": "ada_norm_single", "cross_attention_dim": WIDTH}
    given = {"hidden_states": video(), "encoder_attention_mask": None}
    return config | {"video_length": 5, "num_embeds_ada_norm": 1000}, given


@case("TransformerTemporalModel")
def temporal():
    given = {"hidden_states": noise(10, 4, 1, 3), "encoder_hidden_states": None, "num_frames": 5}
    return {"cross_attention_dim": None}, given


@case("AnyFlowTransformer3DModel")
def anyflow(frames=5):
    time = noise(2, frames).abs()
    given = {"hidden_states": noise(2, frames, 4, 4, 12), "timestep": time}
    return {}, given | {"r_timestep": time / 2}


@case("AnyFlowFARTransformer3DModel")
def anyflow_far():
    config, given = anyflow(7)
    return config, given | {"chunk_partition": [1, 2, 2, 2]}


@case("AnyFlowFARTransformer3DModel", "with a K/V cache")
def anyflow_far_cached():
    config, given = anyflow(2)
    cache = {"full_cache": noise(2, 2, 3, 72, 16), "compressed_cache": noise(2, 2, 3, 6, 16)}
    given |= {"kv_cache": {0: cache, 1: cache}, "chunk_partition": [1, 2]}
    return config, given | {"kv_cache_flag": {"num_cached_chunks": 1, "is_cache_step": False}}


@case("Cosmos3OmniTransformer")
def cosmos3():
    config = {"num_key_value_heads": 1, "latent_channel": 4, "patch_latent_dim": 16}
    config |= {"vocab_size": 9, "rope_axes_dim": [4, 2, 2]}
    places = torch.arange(TEXT + TOKENS)
    given = {"input_ids": integers(9, TEXT), "text_indexes": places[:TEXT], "und_len": TEXT}
    given |= {"position_ids": places.repeat(3, 1), "sequence_length": len(places)}
    given |= {"vision_tokens": [video()[:1]], "vision_token_shapes": [(5, 1, 7)]}
    given |= {"vision_sequence_indexes": places[TEXT:], "vision_mse_loss_indexes": places[TEXT:]}
    given |= {"vision_timesteps": torch.full((TOKENS,), 300.0)}
    return config, given | {"vision_noisy_frame_indexes": [torch.arange(5)]}


@case("HunyuanVideoFramepackTransformer3DModel")
def framepack():
    config = {"has_image_proj": True, "image_proj_dim": 8, "has_clean_x_embedder": True}
    given = {"hidden_states": video(), "indices_latents": torch.arange(5), "guidance": TIMESTEP}
    for part, frames in {"clean": 2, "history_2x": 2, "history_4x": 4}.items():
        given[f"latents_{part}"] = video(frames=frames, seed=frames)
        given[f"indices_latents_{part}"] = torch.arange(frames)
    return config, given | {"image_embeds": noise(2, 3, 8)}


@case("Kandinsky6SRTransformer3DModel")
def kandinsky6_sr():
    """Its blocks are 8 x 8 tokens."""
    return {"nabla_window": (1, 1, 1)}, {"hidden_states": noise(2, 5, 8, 8, 9)}


@case("KandinskyS2VTransformer3DModel")
def kandinsky_s2v():
    def frames(count):
        return noise(1, count, 8, 8, 4, seed=count)

    def places(count, side=4):
        return torch.arange(count), torch.arange(side), torch.arange(side)

    given = {"hidden_states": frames(3), "visual_rope_pos": places(3), "timestep": TIMESTEP[:1]}
    given |= {"encoder_hidden_states": prompt(TEXT)[:1], "text_rope_pos": torch.arange(TEXT)}
    given |= {"audio_hidden_states": noise(1, 5, 6), "audio_rope_pos": torch.arange(5) // 2}
    given |= {"reference_hidden_states": frames(1), "reference_rope_pos": places(1)}
    given |= {"memory_hidden_states": (frames(4), frames(2), frames(1))}
    given |= {"memory_rope_pos": (places(1, 1), places(1, 2), places(1))}
    config = {"in_audio_dim": 6, "num_audio_blocks": 1, "audio_inject_layers": (0,)}
    return config, given | {"pooled_projections": noise(1, 8)}


@case("MotifVideoTransformer3DModel")
def motif():
    config = {"num_single_layers": 3, "num_decoder_layers": 1, "image_embed_dim": 8}
    config |= {"enable_text_cross_attention_dual": True, "enable_text_cross_attention_single": True}
    return config, {"hidden_states": video(), "image_embeds": noise(2, 3, 8)}


@case("SanaVideoTransformer3DModel")
def sana_video():
    return sana()[0], {"hidden_states": video()}


@case("SanaWMTransformer3DModel")
def sana_wm():
    config = {"softmax_every_n": 2, "linear_head_dim": 16, "chunk_plucker_channels": 6}
    poses = (torch.eye(4) + 0.1 * noise(2, 5, 4, 4).triu(1)).flatten(2)
    lenses = torch.tensor([7, 7, 3.5, 0.5]).expand(2, 5, 4)
    given = {"hidden_states": video(patch=1), "encoder_hidden_states": prompt(TEXT)[:, None]}
    given |= {"timestep": 100 * noise(2, 1, 5).abs(), "chunk_plucker": video(6, patch=1)}
    return config, given | {"camera_conditions": torch.cat([poses, lenses], 2)}


@case("SanaWMLTX2RefinerTransformer3DModel")
def sana_wm_refiner():
    config = {"cross_attention_dim": WIDTH, "audio_in_channels": 4, "audio_out_channels": 4}
    config |= {"audio_num_attention_heads": 3, "audio_attention_head_dim": 8}
    angles = noise(2, TOKENS, WIDTH // 2).repeat_interleave(2, 2)
    given = {"hidden_states": tokens(), "video_rotary_emb": (angles.cos(), angles.sin())}
    return config | {"audio_cross_attention_dim": 24}, given


@case("AllegroTransformer3DModel")
def allegro():
    angles = [rope(7, 8)] * 3
    places = torch.cartesian_prod(torch.arange(5), torch.arange(1), torch.arange(7)).T
    places = [x.expand(2, -1) for x in places]
    config = {"num_attention_heads": 2, "attention_head_dim": 24, "cross_attention_dim": WIDTH}
    return config, {"hidden_states": video(), "image_rotary_emb": (angles, places)}


@case("ConsisIDTransformer3DModel")
def consisid():
    config = {"use_rotary_positional_embeddings": True, "is_train_face": True, "LFE_depth": 1}
    config |= {"cross_attn_dim_head": 8, "cross_attn_num_heads": 3, "LFE_num_scale": 1}
    config |= {"LFE_id_dim": 8, "LFE_vit_dim": 8, "LFE_dim_head": 4, "LFE_num_heads": 2}
    given = {"hidden_states": video().transpose(1, 2), "image_rotary_emb": rope(TOKENS)}
    given |= {"id_cond": noise(2, 8), "id_vit_hidden": [noise(2, 5, 8)]}
    return config | {"LFE_output_dim": 32, "LFE_num_querie": 3}, given


@case("CosmosControlNetModel")
def cosmos_controlnet():
    if not diffusers.utils.is_torchvision_available():  # All it wants is to resize the mask.
        stand_in = mock.Mock(**{"functional.resize": lambda x, size, interpolation: x})
        diffusers.models.controlnets.controlnet_cosmos.transforms = stand_in
    config = {"n_controlnet_blocks": 2, "in_channels": 6, "latent_channels": 6}
    config |= {"model_channels": WIDTH, "adaln_lora_dim": 8, "max_size": (8, 32, 32)}
    given = {"controls_latents": video(), "latents": video(seed=3), "condition_mask": video(1)}
    given |= {"padding_mask": noise(1, 1, 2, 14), "attention_mask": padding(TEXT, torch.bool)}
    return config, given
