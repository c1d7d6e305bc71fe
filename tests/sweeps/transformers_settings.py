"""What the general rules for a tiny config get wrong, by `model_type`. Sub-configs get it too."""

_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_n_groups": 1}


def _rope(sections):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": sections}
    return {"rope_parameters": rope}


SETTINGS = {
    "bamba": _MAMBA | {"attn_layer_indices": [1]},
    "falcon_h1": _MAMBA | {"mamba_d_ssm": 128},
    "granitemoehybrid": _MAMBA | {"layer_types": ["mamba", "attention"]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"], "lru_width": 64},
    "mamba2": {"num_heads": 8, "n_groups": 1},
    "nemotron_h": {"mamba_num_heads": 8, "mamba_head_dim": 16, "n_groups": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 6},
    "jetmoe": {"hidden_size": 64, "kv_channels": 16, "num_key_value_heads": 2},
    "rwkv": {"hidden_size": 64, "attention_hidden_size": 64},
    "perceiver": {"d_latents": 64, "d_model": 64, "num_self_attends_per_block": 2},
    "luke": {"entity_emb_size": 16},
    "mimi mimi_encoder mimi_decoder": {"upsample_groups": 64, "num_filters": 4},
    "swin donut-swin": {"embed_dim": 12, "depths": [2, 2], "num_heads": [2, 2], "window_size": 4},
    "swin2sr": {"embed_dim": 12, "depths": [2], "num_heads": [2], "image_size": 16},
    "efficientnet align_vision_model": {
        "width_coefficient": 0.2,
        "depth_coefficient": 0.3,
        "hidden_dim": 256,
        "image_size": 64,
    },
    "qwen2_vl_text qwen2_5_vl_text qwen2_5_omni_text glm4v_text glm_image_text": _rope([2, 3, 3]),
    "glm4v_moe_text": _rope([2, 1, 1]),
    "glm5_next_text": {"index_topk": 8, "index_kpool": 4},
    "qwen4_text qwen4_moe_text qwen4_exp_text": {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 16,
        "indexer_budget": 8,
        "indexer_compress_ratio": 4,
    },
    "kolibri1_1": {"index_layers": None, "kv_source_layers": None},
    "t5gemma2_text t5gemma2_encoder t5gemma2_decoder": {"dropout_rate": 0.0},
    "pix2struct_text_model": {"initializer_range": 0.02},
    "qwen3_omni_moe_talker_text": {"shared_expert_intermediate_size": 64},
    "hunyuan_vl_text": _rope([2, 2, 2, 2]),
    "emu3_vqgan janus_vqgan glm_image_vqmodel chameleon_vqgan": {"base_channels": 32}
    | {"hidden_size": 64, "latent_channels": 4, "embed_dim": 4},
    "florence_vision": {"embed_dim": [16] * 4, "num_heads": [1] * 4, "num_groups": [1] * 4},
    "wav2vec2-bert": {"feature_projection_input_dim": 80},
    "dory": {"num_hidden_layers": 3, "layer_types": None, "n_recurrent_layers": 1}
    | {"n_input_layers": 1, "n_output_layers": 1},
    "hrm_text": {"num_layers_per_stack": None, "H_cycles": 1, "L_cycles": 1},
    "dots3_note_vision_encoder": {"adapter_in_dim": 64, "adapter_out_dim": 64},
    "dots3_note_audio_encoder": {"adapter_input_size": 64, "adapter_out_dim": 64},
    "dots3_note_text": {"num_key_value_heads": 4, "index_n_heads": 2},
    # Only layers that reuse another's keys drop the queries whose logits aren't kept.
    "gemma4_text gemma4_unified_text": {"num_hidden_layers": 4, "num_kv_shared_layers": 2}
    | {"layer_types": ["sliding_attention", "full_attention"] * 2},
    "sam_vision_model sam_hq_vision_model": {"output_channels": 64, "num_pos_feats": 32}
    | {"global_attn_indexes": [1], "window_size": 2},
    "sam sam_hq": {
        "prompt_encoder_config": {"hidden_size": 64, "image_size": 64},
        "mask_decoder_config": {"hidden_size": 64, "mlp_dim": 64, "vit_dim": 64},
    },
    "vits": {"upsample_initial_channel": 16},
    "textnet": {"image_size": [64, 64]},
    "xmod": {"default_language": "en_XX"},
    "blt_local_encoder blt_local_decoder": {"hidden_size_global": 64},
    "zamba": {"num_hidden_layers": 3, "layers_block_type": ["mamba", "hybrid", "hybrid"]},
    "vibevoice_acoustic_tokenizer vibevoice_acoustic_tokenizer_encoder": {"num_filters": 2},
    "step3p5": {"sliding_window": 6},
    "chameleon emu3": {"vocabulary_map": {"<image>": 400}},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense", "sparse"]},
    "gemma3n_text": {"intermediate_size": 64},
    "molmo2_adapter molmo3_adapter": {"vision_feature_layer": [0, 1]},
    "minimax_m3_vl_text": {"layer_types": ["full_attention", "minimax_m3_sparse"]}
    | {"index_block_size": 4, "index_topk_blocks": 2, "rotary_dim": 8, "index_head_dim": 16},
}
