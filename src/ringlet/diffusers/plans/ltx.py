"""LTX-Video and LTX-2."""

from .model_plan import ModelPlan

LTX = ModelPlan(
    split={"video": {"hidden_states": 1, "timestep": 1, "rope:return": 1}},
    gather={"video": {"return": 1}},
    attention={
        "transformer_blocks.*.attn1": "video",
        "transformer_blocks.*.attn2": "video <- text",
    },
    padding={"encoder_attention_mask": "text"},
    processors=("LTXVideoAttnProcessor",),
    whole=("caption_projection",),
    sparse=("video",),
)

LTX2 = ModelPlan(
    split={
        "video": {
            "hidden_states": 1,
            "timestep": 1,
            "video_keyframes_mask": 1,
            "rope:return": -2,
            "cross_attn_rope:return": -2,
        },
        "audio": {
            "audio_hidden_states": 1,
            "audio_timestep": 1,
            "audio_rope:return": -2,
            "cross_attn_audio_rope:return": -2,
        },
    },
    gather={"video": {"proj_out:return": 1}, "audio": {"audio_proj_out:return": 1}},
    attention={
        "transformer_blocks.*.attn1": "video",
        "transformer_blocks.*.attn2": "video <- text",
        "transformer_blocks.*.audio_attn1": "audio",
        "transformer_blocks.*.audio_attn2": "audio <- audio text",
        "transformer_blocks.*.audio_to_video_attn": "video <- audio",
        "transformer_blocks.*.video_to_audio_attn": "audio <- video",
    },
    padding={"encoder_attention_mask": "text", "audio_encoder_attention_mask": "audio text"},
    processors=("LTX2AudioVideoAttnProcessor", "LTX2PerturbedAttnProcessor"),
    whole=("caption_projection", "audio_caption_projection"),
    sparse=("video",),
)
