"""Transformers of images, and of other things than video and sound."""

import torch

from tests.support.cases import noise
from tests.support.denoisers import TEXT_WIDTH, WIDTH, padding, prompt

from .cases import TEXT, TOKENS, case, image, integers, tokens


@case("DiTTransformer2DModel")
def dit():
    given = {"hidden_states": noise(2, 4, 10, 10), "class_labels": integers(9, 2)}
    return {"num_embeds_ada_norm": 9}, given


@case("Transformer2DModel")
@case("DreamLiteTransformer2DModel")
def continuous():
    return {}, {"hidden_states": image(patch=1), "attention_mask": padding(TOKENS)}


@case("LuminaNextDiT2DModel")
def lumina_next():
    angles = noise(8, 8, 8)
    given = {"hidden_states": image(), "encoder_mask": padding(TEXT)}
    given |= {"image_rotary_emb": torch.polar(torch.ones_like(angles), angles)}
    return {"num_kv_heads": 1, "multiple_of": 8}, given | {"cross_attention_kwargs": {}}


@case("PriorTransformer")
def prior():
    given = {"hidden_states": noise(2, 8), "proj_embedding": noise(2, 8, seed=1)}
    given |= {"encoder_hidden_states": noise(2, TEXT, 8), "attention_mask": padding(TEXT)}
    return {"embedding_dim": 8, "num_embeddings": TEXT}, given


@case("SanaTransformer2DModel")
def sana():
    config = {"num_cross_attention_heads": 3, "cross_attention_head_dim": 16}
    return config | {"cross_attention_dim": WIDTH}, {"hidden_states": image(patch=1)}


@case("SanaControlNetModel")
def sana_controlnet():
    config, given = sana()
    return config, given | {"controlnet_cond": image(patch=1, seed=3)}


@case("BriaFibo2Transformer2DModel")
def bria_fibo2():
    config = {"dim": WIDTH, "cap_feat_dim": TEXT_WIDTH, "injection_layer_ids": (1,)}
    config |= {"perceiver_num_layers": 1, "min_num_gist_tokens": 3, "max_num_gist_tokens": 9}
    config |= {"gist_step": 2, "gist_min_text_len": 2, "gist_max_text_len": 8}
    given = {"hidden_states": image(), "context_latents": [noise(2, 4, 4, 6)]}
    given |= {"encoder_hidden_states": torch.stack([prompt(TEXT), prompt(TEXT, seed=3)], 1)}
    given |= {"encoder_attention_mask": padding(TEXT, torch.bool)}
    return config | {"axes_lens": (32, 32, 32)}, given


@case("JoyImageEditTransformer3DModel")
def joy_image():
    return {}, {"hidden_states": noise(2, 5, 4, 1, 2, 14)}


@case("JoyImageEditPlusTransformer3DModel")
def joy_image_plus():
    shapes = [[(1, 3, 7), (1, 2, 7)], [(1, 3, 7), (1, 2, 2)]]
    return {}, {"hidden_states": noise(2, TOKENS, 4, 1, 2, 2), "shape_list": shapes}


@case("NucleusMoEImageTransformer2DModel")
def nucleus():
    config = {"out_channels": 1, "num_key_value_heads": 1, "num_experts": 4}
    config |= {"moe_intermediate_dim": 16, "capacity_factors": 2.0, "num_layers": 4}
    config |= {"dense_moe_strategy": "leave_first_three_blocks_dense"}
    return config, {"hidden_states": tokens(), "img_shapes": [[(1, 5, 7)]] * 2}


@case("OmniGenTransformer2DModel")
def omnigen():
    config = {"num_key_value_heads": 3, "vocab_size": 9, "pad_token_id": 0, "time_step_dim": 16}
    config |= {"rope_scaling": {"short_factor": [1] * 8, "long_factor": [1] * 8}}
    length = TEXT + 1 + TOKENS
    visible = torch.ones(2, length, length).tril()
    visible[:, -TOKENS:] = 1
    given = {"hidden_states": image(), "input_ids": integers(9, 2, TEXT)}
    given |= {"input_img_latents": [noise(1, 4, 4, 4)], "input_image_sizes": {0: [[1, 5]]}}
    given |= {"attention_mask": visible, "position_ids": torch.arange(length).repeat(2, 1)}
    return config | {"pos_embed_max_size": 8}, given


@case("RFD4ProteinaTransformer")
def proteina():
    config = {"nlayers": 3, "token_dim": WIDTH, "nheads": 3, "dim_cond": 16, "pair_repr_dim": 8}
    config |= {"latent_dim": 4, "t_emb_dim": 16, "tri_mult_c": 8}
    config |= {"feats_seq": ("xt_bb_ca", "xt_local_latents")}
    config |= {"feats_pair_repr": ("xt_bb_ca_pair_dists",)}
    real, time = padding(13, torch.bool), torch.tensor([0.3, 0.8])
    given = {"bb_ca": noise(2, 13, 3), "local_latents": noise(2, 13, 4), "padding_mask": real}
    return config, given | {
        "bb_ca_time": time,
        "local_latents_time": time,
        "conditioning": {"is_in_context_conditioning": ~real, "supports_local_latent": real},
    }


@case("ErnieImageTransformer2DModel")
def ernie():
    given = {"hidden_states": image(patch=1), "text_bth": prompt(TEXT)}
    given |= {"text_lens": padding(TEXT).sum(1)}
    return {"ffn_hidden_size": 32, "text_in_dim": TEXT_WIDTH}, given


@case("GlmImageTransformer2DModel")
def glm():
    given = {"hidden_states": image(), "attention_mask": padding(TEXT)}
    given |= {"prior_token_id": integers(9, 2, TOKENS), "prior_token_drop": noise(2, TOKENS) > 1}
    given |= {"target_size": noise(2, 2), "crop_coords": noise(2, 2, seed=1)}
    return {"prior_vq_quantizer_codebook_size": 9}, given
