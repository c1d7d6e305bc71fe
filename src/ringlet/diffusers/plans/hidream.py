"""HiDream. Its blocks join T5's text, Llama's last layer, and a layer of Llama of their own."""

from .model_plan import ModelPlan

_ALL = "image + T5 text + Llama text + Llama text"

HIDREAM = ModelPlan(
    split={
        "T5 text": {"encoder_hidden_states_t5": 1},
        "Llama text": {"encoder_hidden_states_llama3": -2},
        "image": {"x_embedder:latent": 1},
        # The model extends these by the length of the text, which is a shard by then.
        "image + ...": {
            "pe_embedder:ids": 1,
            "double_stream_blocks.*:hidden_states_masks": 1,
            "single_stream_blocks.*:hidden_states_masks": 1,
        },
    },
    gather={"image": {"final_layer:return": 1}},
    attention={
        "double_stream_blocks.*.block.attn1": _ALL,
        "single_stream_blocks.*.block.attn1": _ALL,
    },
    processors=("HiDreamAttnProcessor",),
    sparse=("image",),
    timestep="timesteps",
)
