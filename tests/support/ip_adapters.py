"""Random weights of IP-Adapters, in the layouts of the published files, and models for them."""

import functools

import torch
from diffusers.loaders import FluxIPAdapterMixin, IPAdapterMixin, SD3IPAdapterMixin

from tests.support import denoisers, unplanned
from tests.support.cases import noise

EMBEDDING = 6  # the width of an image's embedding
_SD3 = "SD3Transformer2DModel"


def _random(shapes, seed):
    generator = torch.Generator().manual_seed(seed)
    return {
        name: torch.randn(shape, generator=generator) * (shape[-1] ** -0.5 if shape[1:] else 1)
        for name, shape in shapes.items()
    }


def _adapter(projection, layers, seed):
    return {"image_proj": _random(projection, seed), "ip_adapter": _random(layers, seed + 100)}


def _linear_projection(width):
    shapes = {"proj.weight": (4 * width, EMBEDDING), "proj.bias": (4 * width,)}
    return shapes | {"norm.weight": (width,), "norm.bias": (width,)}


def for_flux(model, seed=0):
    text, layers = model.config.joint_attention_dim, {}
    for block in range(model.config.num_layers):
        for name in ("to_k_ip", "to_v_ip"):
            layers[f"{block}.{name}.weight"] = (model.inner_dim, text)
            layers[f"{block}.{name}.bias"] = (model.inner_dim,)
    return _adapter(_linear_projection(text), layers, seed)


def for_unet(model, seed=0):
    text = model.config.cross_attention_dim
    paths = [path.removesuffix(".processor") for path in model.attn_processors if "attn2" in path]
    layers = {
        f"{2 * index + 1}.{name}.weight": (model.get_submodule(path).inner_dim, text)
        for index, path in enumerate(paths)
        for name in ("to_k_ip", "to_v_ip")
    }
    return _adapter(_linear_projection(text), layers, seed)


def for_sd3(model, tokens=5, seed=0):
    width, inner = model.inner_dim, 64  # The loader assumes heads of 64, in 4 layers.
    projection = {"latents": (1, tokens, inner)}
    affine = {"proj_in": (inner, EMBEDDING), "proj_out": (width, inner), "norm_out": (width,)}
    affine |= {"time_embedding.linear_1": (inner, 8), "time_embedding.linear_2": (inner, inner)}
    linear = {"0.to_q": (1, 1), "0.to_kv": (2, 1), "0.to_out": (1, 1), "1.1": (4, 1), "1.3": (1, 4)}
    for layer in range(4):
        affine |= {f"layers.{layer}.{name}": (inner,) for name in ("0.norm1", "0.norm2", "1.0")}
        affine[f"layers.{layer}.2.1"] = (4 * inner, inner)
        for name, (rows, columns) in linear.items():
            projection[f"layers.{layer}.{name}.weight"] = (rows * inner, columns * inner)
    for name, shape in affine.items():
        projection |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    own = {"to_k_ip.weight": (width, width), "to_v_ip.weight": (width, width)}
    own |= {"norm_ip.linear.weight": (2 * width, inner), "norm_ip.linear.bias": (2 * width,)}
    own |= {f"norm_{x}.weight": (model.config.attention_head_dim,) for x in ("q", "k", "ip_k")}
    count = len(model.attn_processors)
    layers = {f"{index}.{name}": shape for index in range(count) for name, shape in own.items()}
    return _adapter(projection, layers, seed)


def embeddings(batch, *images):
    """For each adapter, those of so many images."""
    return [noise(batch, count, EMBEDDING, seed=20 + n) for n, count in enumerate(images)]


class _Holder:
    """What the pipelines' mixins need of a pipeline."""

    unet_name = "unet"

    def __init__(self, model):
        self.transformer = self.unet = model


def setting(name):
    """The model, its pipeline, and functions that load adapters and make its input."""
    source = unplanned if name in unplanned.CASES else denoisers
    model = source.build(name)
    mixin = SD3IPAdapterMixin if name == _SD3 else FluxIPAdapterMixin
    pipeline = type("Pipeline", (_Holder, IPAdapterMixin if source is unplanned else mixin), {})(
        model
    )
    if name == _SD3:
        load = functools.partial(pipeline.load_ip_adapter, for_sd3(model))
    else:
        make = for_unet if source is unplanned else for_flux
        files = {"subfolder": "", "weight_name": ["first", "second"]}
        load = functools.partial(pipeline.load_ip_adapter, [make(model), make(model, 1)], **files)

    def input_for(prompted=True):
        given = source.input_for(name)
        if not prompted:
            return given
        if source is unplanned:
            added = given.get("added_cond_kwargs", {}) | {"image_embeds": embeddings(1, 1, 2)}
            masks = {"ip_adapter_masks": [None, noise(1, 2, 10, 14).sigmoid()]}
            return given | {"added_cond_kwargs": added, "cross_attention_kwargs": masks}
        images = noise(2, 3, EMBEDDING) if name == _SD3 else embeddings(2, 1, 2)
        options = given.get("joint_attention_kwargs", {}) | {"ip_adapter_image_embeds": images}
        return given | {"joint_attention_kwargs": options}

    return model, pipeline, load, input_for
