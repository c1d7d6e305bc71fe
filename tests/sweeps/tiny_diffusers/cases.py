"""A case gives only what is particular to its class. The rest follows from the arguments' names."""

import inspect

import torch

from tests.support.cases import noise
from tests.support.denoisers import TEXT_WIDTH, TIMESTEP, WIDTH, padding, prompt

TEXT, TOKENS = 7, 35  # Neither divides by 2, 3 or 4.
CASES = {}

_SIZES = {
    1: "layers_per_block n_refiner_layers num_refiner_layers num_text_blocks",
    2: "num_layers num_single_layers num_hidden_layers n_layers depth num_visual_blocks",
    3: "num_attention_heads num_heads n_heads",
    4: "in_channels out_channels norm_num_groups in_visual_dim out_visual_dim",
    8: "pooled_projection_dim condition_dim in_text_dim2",
    16: "attention_head_dim head_dim time_embed_dim freq_dim time_dim sample_size",
    32: "intermediate_size ffn_dim ff_dim",
    TEXT_WIDTH: "cross_attention_dim caption_channels joint_attention_dim text_dim text_embed_dim "
    "in_text_dim",
    WIDTH: "hidden_size model_dim",
    (4, 6, 6): "axes_dims axes_dims_rope rope_axes_dim rope_dim_list",
}
_USUAL_CONFIG = {name: size for size, names in _SIZES.items() for name in names.split()}


def _usual_input():
    return {
        "timestep": TIMESTEP.clone(),
        "encoder_hidden_states": prompt(TEXT),
        "encoder_attention_mask": padding(TEXT),
        "encoder_hidden_states_mask": padding(TEXT),
        "pooled_projections": noise(2, 8),
    }


def case(kind, variant=""):
    """The function returns the config and the input, less what is usual."""

    def register(function):
        CASES[f"{kind} {variant}".strip()] = kind, function
        return function

    return register


def construct(kind, config):
    takes = inspect.signature(kind).parameters
    return kind(**{name: x for name, x in _USUAL_CONFIG.items() if name in takes} | config)


def complete(kind, given):
    takes = inspect.signature(kind.forward).parameters
    return {name: x for name, x in _usual_input().items() if name in takes} | given


def image(channels=4, patch=2, seed=1):
    return noise(2, channels, 5 * patch, 7 * patch, seed=seed)


def video(channels=4, patch=2, frames=5, seed=1):
    return noise(2, channels, frames, patch, 7 * patch, seed=seed)


def tokens(width=4, seed=1):
    return noise(2, TOKENS, width, seed=seed)


def sound(channels=4, seed=1):
    return noise(2, channels, TOKENS, seed=seed)


def rope(length, width=16):
    angles = noise(length, width // 2).repeat_interleave(2, 1)
    return angles.cos(), angles.sin()


def integers(below, *shape):
    return torch.randint(below, shape, generator=torch.Generator().manual_seed(0))
