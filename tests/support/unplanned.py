"""Tiny models that have no plan, and input of sizes that don't divide."""

import contextlib
from collections import Counter

import diffusers
import pytest
import torch
import torch.nn.functional as F
from diffusers.models.attention import FeedForward
from torch import nn
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from ringlet.dispatch.prepared import PreparedCall
from ringlet.dispatch.sdpa import TORCH_SDPA
from tests.support import denoisers
from tests.support.cases import noise

TEXT_WIDTH = 12
CASES = {}
_UNET = {"block_out_channels": (12, 24), "norm_num_groups": 4, "layers_per_block": 1}
_CONDITIONED = _UNET | {
    "cross_attention_dim": TEXT_WIDTH,
    "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
    "attention_head_dim": (2, 3),  # In these models, that is the number of heads.
}
_UP = {"up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D")}


def case(function):
    CASES[function.__name__] = function
    return function


def build(name):
    torch.manual_seed(0)
    model = CASES[name]()[0]().eval()
    with torch.no_grad():
        for weight in model.parameters():
            if weight.dim() > 1:  # Some start at 0.
                weight.normal_(std=weight[0].numel() ** -0.5)
    return model


def input_for(name):
    return CASES[name]()[1]


def _image():
    given = {"sample": noise(1, 4, 5, 7), "timestep": torch.tensor([3])}
    return given | {"encoder_hidden_states": noise(1, 7, TEXT_WIDTH, seed=1)}


@case
def sd():
    given = _image() | {"encoder_attention_mask": denoisers.padding(7)[:1]}
    return lambda: diffusers.UNet2DConditionModel(**_CONDITIONED, **_UP), given


@case
def small():
    config = _UNET | {"block_out_channels": (12,), "cross_attention_dim": TEXT_WIDTH}
    config |= {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",)}
    return lambda: diffusers.UNet2DConditionModel(**config, attention_head_dim=2), _image()


@case
def sdxl():
    config = _CONDITIONED | _UP | {"use_linear_projection": True, "addition_time_embed_dim": 2}
    config |= {"addition_embed_type": "text_time", "projection_class_embeddings_input_dim": 17}
    added = {"text_embeds": noise(1, 5, seed=2), "time_ids": noise(1, 6, seed=3)}
    return lambda: diffusers.UNet2DConditionModel(**config), _image() | {"added_cond_kwargs": added}


@case
def controlnet():
    config = _CONDITIONED | {"conditioning_embedding_out_channels": (4,)}
    given = _image() | {"controlnet_cond": noise(1, 3, 5, 7, seed=2)}
    return lambda: diffusers.ControlNetModel(**config), given


@case
def unconditional():
    config = _UNET | {"down_block_types": ("DownBlock2D", "AttnDownBlock2D")}
    config |= {"up_block_types": ("AttnUpBlock2D", "UpBlock2D"), "attention_head_dim": 8}
    return lambda: diffusers.UNet2DModel(**config), {"sample": noise(1, 3, 6, 10), "timestep": 3}


@case
def motion():
    config = _UNET | {"cross_attention_dim": TEXT_WIDTH, "num_attention_heads": 2}
    config |= {"down_block_types": ("CrossAttnDownBlockMotion", "DownBlockMotion")}
    config |= {"up_block_types": ("UpBlockMotion", "CrossAttnUpBlockMotion")}
    given = {"sample": noise(1, 4, 5, 2, 6), "timestep": 3}
    given |= {"encoder_hidden_states": noise(5, 7, TEXT_WIDTH, seed=1)}
    return lambda: diffusers.UNetMotionModel(**config, motion_num_attention_heads=3), given


class CentredFlux(diffusers.FluxTransformer2DModel):
    def forward(self, hidden_states, *args, **kwargs):
        return super().forward(hidden_states - hidden_states.mean(1, keepdim=True), *args, **kwargs)


@case
def own_forward():
    config, given = denoisers.flux(7, 5)
    return lambda: CentredFlux(**config), given


class Mixer(diffusers.ModelMixin):
    """It takes ids in any container, or their number, and its block attends with no processor."""

    def __init__(self, width=12):
        super().__init__()
        self.embed, self.blocks = nn.Embedding(4096, width), nn.ModuleList([_Block(width)])

    @property
    def ff(self):
        return self.blocks[0].ff

    def forward(self, ids, *more, shift=0, mode="a"):
        ids = torch.arange(ids)[None] if isinstance(ids, int) else ids
        x = self.embed(torch.cat(tree_leaves((ids, more)), 1)) + shift
        if x.requires_grad:
            return checkpoint(self.blocks[0], x, use_reentrant=False)
        return self.blocks[0](x)


class _Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.attn, self.ff = _Attention(), FeedForward(width)

    def forward(self, x):
        return x + self.ff(self.attn(x).cumsum(1) / x.shape[1])


class _Attention(nn.Module):
    def forward(self, x):
        return self._attend(x.unflatten(2, (2, -1)).transpose(1, 2)).transpose(1, 2).flatten(2)

    @staticmethod
    def _attend(x):
        return F.scaled_dot_product_attention(x, x, x)


@contextlib.contextmanager
def sharing(model, counts_rows=True):
    """The work that this rank does: attention's scores, and the rows of feed-forward modules.

    A hook or a mode would change what is shared, so functions are patched.
    """
    work, plan, linear = Counter(), PreparedCall.plan, F.linear
    feed_forwards = [x for x in model.modules() if isinstance(x, FeedForward)]
    weights = {id(x.net[2].weight) for x in feed_forwards}

    def planning(call, inputs, is_heads_first=False):
        work["scores"] += inputs[0].shape[:3].numel() * inputs[1].shape[1 + is_heads_first]
        return plan(call, inputs, is_heads_first)

    def attending(query, key, value, *args, **kwargs):
        work["scores"] += query.shape[:-1].numel() * key.shape[-2]
        return TORCH_SDPA(query, key, value, *args, **kwargs)

    def projecting(x, weight, bias=None):
        work["rows"] += x.shape[:-1].numel() * (id(weight) in weights)
        return linear(x, weight, bias)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(PreparedCall, "plan", planning)
        if counts_rows:
            patch.setattr(F, "linear", projecting)
        if not hasattr(model, "_ringlet_hooks"):
            patch.setattr(F, "scaled_dot_product_attention", attending)
        yield work
