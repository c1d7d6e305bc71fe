"""Tiny models of transformers that read images and text, and input for them."""

import torch
import transformers

from tests.support.decoders import batch

_START, _IMAGE, _END, _VIDEO = 50, 51, 52, 53
_TEXT = {"vocab_size": 54, "hidden_size": 48, "intermediate_size": 32, "num_hidden_layers": 2}
_TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 12}
_TEXT |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "initializer_range": 0.15}
_AXES = {"rope_parameters": {"rope_type": "default", "rope_theta": 100, "mrope_section": [2, 2, 2]}}
_TOWER = {"depth": 2, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "patch_size": 2}
_TOWER |= {"out_hidden_size": 48, "temporal_patch_size": 1, "initializer_range": 0.15}
_DEEPSTACK = _TOWER | {"deepstack_visual_indexes": [0, 1], "num_position_embeddings": 16}
_EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_QWEN = {"image_token_id": _IMAGE, "video_token_id": _VIDEO}
_QWEN |= {"vision_start_token_id": _START, "vision_end_token_id": _END}
_SIGLIP = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "image_size": 12}
_SIGLIP |= {"num_attention_heads": 2, "patch_size": 2, "vision_use_head": False}
# The language model's settings, the tower's, and the whole model's
FAMILIES = {
    "qwen2_vl": (_AXES, _TOWER | {"embed_dim": 16, "hidden_size": 48}, _QWEN),
    "qwen2_5_vl": (_AXES, _TOWER | {"window_size": 8, "fullatt_block_indexes": [1]}, _QWEN),
    "qwen3_vl": (_AXES, _DEEPSTACK, _QWEN),
    "qwen3_vl_moe": (_AXES | _EXPERTS, _DEEPSTACK, _QWEN),
    "gemma3": (
        {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]},
        _SIGLIP,
        {"image_token_index": _IMAGE, "mm_tokens_per_image": 9},
    ),
}


def with_vision(family):
    text, tower, others = FAMILIES[family]
    parts = {"text_config": _TEXT | text, "vision_config": dict(tower)}
    config = transformers.AutoConfig.for_model(family, **parts, **others)
    torch.manual_seed(0)
    kind = transformers.AutoModelForImageTextToText
    model = kind.from_config(config, attn_implementation="eager").eval()
    if family == "gemma3":  # It starts at zero.
        model.model.multi_modal_projector.mm_input_projection_weight.data.normal_(std=0.2)
    return model


def picture_batch(family, kind):
    """Each row has one image of nine tokens."""
    given, real = batch(kind, length=27)
    ids, draws = given["input_ids"], torch.Generator().manual_seed(2)
    for row, start in enumerate((9, 2)):
        ids[row, start : start + 11] = torch.tensor([_START, *[_IMAGE] * 9, _END])
    if family == "gemma3":
        given["pixel_values"] = torch.randn(2, 3, 12, 12, generator=draws)
        return given | {"token_type_ids": (ids == _IMAGE).long()}, real
    given["pixel_values"] = torch.randn(72, 12, generator=draws)
    given["image_grid_thw"] = torch.tensor([[1, 6, 6]] * 2)
    return given | {"mm_token_type_ids": (ids == _IMAGE).long()}, real
