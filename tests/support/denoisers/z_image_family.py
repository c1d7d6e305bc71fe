"""Z-Image, its ControlNets, and Lumina 2."""

import functools

from tests.support.cases import noise

from .inputs import (
    TEXT_WIDTH,
    TIMESTEP,
    WIDTH,
    image,
    padding,
    prompt,
    residuals,
)
from .registry import build, case


@case("ZImageTransformer2DModel")
def z_image(text, side):
    config = {"in_channels": 4, "dim": WIDTH, "n_layers": 2, "n_heads": 3, "n_kv_heads": 3}
    config |= {"cap_feat_dim": TEXT_WIDTH, "axes_dims": [4, 6, 6], "axes_lens": [256, 32, 32]}
    images = [noise(4, 1, 6, 2 * side), noise(4, 1, 14, 2 * side, seed=1)]
    return config, {
        "x": images,
        "t": TIMESTEP,
        "cap_feats": [prompt(text)[0], prompt(text + 32)[1]],
    }


@case("ZImageTransformer2DModel", "with a ControlNet")
def z_image_controlled(text, side):
    config, given = z_image(text, side)
    tokens = sum(-(-n // 32) * 32 for n in (7 * side, text + 32))
    return config, given | {"controlnet_block_samples": {1: residuals(tokens)[0]}}


def borrows_from_a_transformer(model):
    type(model).from_transformer(model, build("ZImageTransformer2DModel"))
    model.gradient_checkpointing = False  # Its forward reads this, and nothing sets it.


def z_image_controlnet(text, side, refiner=None):
    given = z_image(text, side)[1]
    config = {"dim": WIDTH, "n_heads": 3, "n_kv_heads": 3, "control_in_dim": 4}
    config |= {"control_layers_places": [0, 1], "control_refiner_layers_places": [0, 1]}
    given |= {"control_context": [noise(*x.shape, seed=4) for x in given["x"]]}
    return config | {"add_control_noise_refiner": refiner}, given


for refiner in (None, "control_layers", "control_noise_refiner"):
    case("ZImageControlNetModel", refiner or "", adjust=borrows_from_a_transformer)(
        functools.partial(z_image_controlnet, refiner=refiner)
    )


@case("Lumina2Transformer2DModel")
def lumina2(text, side):
    config = {"in_channels": 4, "hidden_size": WIDTH, "num_layers": 2, "multiple_of": 16}
    config |= {"num_attention_heads": 3, "num_kv_heads": 1, "cap_feat_dim": TEXT_WIDTH}
    config |= {"axes_dim_rope": (4, 6, 6), "axes_lens": (32, 32, 32)}
    given = {"hidden_states": image(side), "encoder_hidden_states": prompt(text)}
    return config, given | {"timestep": TIMESTEP, "encoder_attention_mask": padding(text)}
