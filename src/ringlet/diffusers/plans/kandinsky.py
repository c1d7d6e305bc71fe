"""Kandinsky 5 and 6."""

from .model_plan import ModelPlan

_BLOCKS = "visual_transformer_blocks"
_OF_KEYS = "to_key", "to_value", "key_norm"

KANDINSKY5 = ModelPlan(
    split={"video": {f"{_BLOCKS}.0:visual_embed": 1, f"{_BLOCKS}.*:rope": 1}},
    gather={"video": {f"{_BLOCKS}.-1:return": 1}},  # The last layer takes a grid.
    attention={
        f"{_BLOCKS}.*.self_attention": "video",
        f"{_BLOCKS}.*.cross_attention": "video <- text",
        "text_transformer_blocks": None,
    },
    processors=("Kandinsky5AttnProcessor",),
    refuse=("sparse_params",),
    whole=(
        "text_embeddings",
        "text_rope_embeddings",
        "visual_embeddings",
        "visual_rope_embeddings",
        "out_layer",
        *[f"{_BLOCKS}.*.cross_attention.{name}" for name in _OF_KEYS],
    ),
    sparse=("video",),
)

KANDINSKY6 = ModelPlan(
    split={
        "video": {f"{_BLOCKS}.0:vis": 1, f"{_BLOCKS}.*:vis_rope": 0},
        "audio": {f"{_BLOCKS}.0:aud": 1, f"{_BLOCKS}.*:aud_rope": 0},
    },
    gather={"video": {f"{_BLOCKS}.-1:return.0": 1}, "audio": {"audio_out_layer:return": 1}},
    attention={
        f"{_BLOCKS}.*.video_dec_block.self_attention": "video",
        f"{_BLOCKS}.*.video_dec_block.cross_attention": "video <- text",
        f"{_BLOCKS}.*.audio_dec_block.self_attention": "audio",
        f"{_BLOCKS}.*.audio_dec_block.cross_attention": "audio <- text",
        f"{_BLOCKS}.*.va_cross_attention": "video <- audio",
        f"{_BLOCKS}.*.av_cross_attention": "audio <- video",
        "video_text_transformer_blocks": None,
        "audio_text_transformer_blocks": None,
    },
    processors=("Kandinsky6AttnProcessor",),
    whole=(
        "video_text_embeddings",
        "audio_text_embeddings",
        "visual_embeddings",
        "audio_embeddings",
        "out_layer",
        *[f"{_BLOCKS}.*.*.cross_attention.{name}" for name in _OF_KEYS],
    ),
    sparse=("video",),
)
