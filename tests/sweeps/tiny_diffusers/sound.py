"""Transformers of sound."""

import torch

from tests.support.cases import noise
from tests.support.denoisers import TEXT_WIDTH, TIMESTEP, WIDTH, padding

from .cases import TEXT, TOKENS, case, rope, sound, tokens


@case("AceStepTransformer1DModel")
def ace_step():
    config = {"num_key_value_heads": 1, "in_channels": 12, "audio_acoustic_hidden_dim": 4}
    config |= {"sliding_window": 4, "encoder_hidden_size": TEXT_WIDTH}
    given = {"hidden_states": noise(2, 69, 4), "context_latents": noise(2, 69, 8)}
    return config, given | {"timestep_r": TIMESTEP / 2}


@case("LongCatAudioDiTTransformer")
def longcat_audio():
    config = {"dit_dim": WIDTH, "dit_depth": 2, "dit_heads": 3, "dit_text_dim": TEXT_WIDTH}
    given = {"hidden_states": tokens(), "latent_cond": tokens(seed=3)}
    return config | {"latent_dim": 4}, given | {"attention_mask": padding(TOKENS, torch.bool)}


@case("MiniMaxMusic3Transformer1DModel")
def minimax_music():
    config = {"ff_inner_dim": 32, "rotary_dim": 8, "fourier_embedding_dim": 16}
    return config, {"hidden_states": noise(2, 4, 34), "encoder_hidden_states": noise(2, 34, 8)}


@case("MiniMaxMusic3RVQDepthDecoder")
def minimax_depth_decoder():
    return {"audio_vocab_size": 9}, {"inputs_embeds": noise(2, TEXT, WIDTH)}


@case("StableAudioDiTModel")
def stable_audio():
    config = {"num_key_value_attention_heads": 1, "cross_attention_dim": 16, "time_proj_dim": 16}
    config |= {"global_states_input_dim": 8, "cross_attention_input_dim": TEXT_WIDTH}
    given = {"hidden_states": noise(2, 4, 34), "global_hidden_states": noise(2, 1, 8)}
    given |= {"rotary_embedding": rope(TOKENS, 8), "attention_mask": padding(34, torch.bool)}
    return config, given | {"encoder_attention_mask": padding(TEXT, torch.bool)}


@case("StableAudio3DiTModel")
def stable_audio3():
    config = {"io_channels": 4, "embed_dim": 96, "cond_token_dim": TEXT_WIDTH, "ff_mult": 1.0}
    config |= {"global_cond_dim": 8, "local_add_cond_dim": 5, "timestep_features_dim": 16}
    given = {"hidden_states": sound(), "global_hidden_states": noise(2, 8)}
    return config | {"num_memory_tokens": 2}, given | {"local_add_cond": sound(5)}


@case("T5FilmDecoder")
def t5_film():
    config = {"input_dims": 4, "d_model": WIDTH, "d_kv": 16, "d_ff": 32}
    given = {"encodings_and_masks": [(noise(2, TEXT, WIDTH), padding(TEXT))]}
    return config, given | {"decoder_input_tokens": tokens(), "decoder_noise_time": TIMESTEP}
