"""A tiny model of every diffusers class that has a plan, and input of odd lengths for it."""

import functools
import inspect

import diffusers
import torch

from tests.support.cases import noise

HEADS = {"num_attention_heads": 3, "attention_head_dim": 16}
WIDTH, TEXT_WIDTH = 48, 12
TIMESTEP = torch.tensor([0.3, 0.8])
CASES = {}


def case(kind, variant=""):
    """The function returns the config and the input, given the lengths of the text and a side."""

    def register(function):
        CASES[f"{kind} {variant}".strip()] = kind, function
        return function

    return register


def available(name):
    kind, function = CASES[name]
    if not hasattr(diffusers, kind):
        return False
    config, given = function(7, 5)
    model_class = getattr(diffusers, kind)
    takes = (
        inspect.signature(model_class).parameters
        | inspect.signature(model_class.forward).parameters
    )
    return set(config) | set(given) <= set(takes)


def build(name):
    kind, function = CASES[name]
    torch.manual_seed(0)
    model = getattr(diffusers, kind)(**function(7, 5)[0]).eval()
    with torch.no_grad():
        for path, weight in model.named_parameters():
            if "norm_q" in path or "norm_k" in path or "norm_added" in path:
                weight.fill_(1.5)  # Flat attention would hide a key that is missing.
            elif weight.dim() > 1 and path.endswith("weight"):
                weight.normal_(std=weight[0].numel() ** -0.5)
            elif not path.endswith("weight"):
                weight.normal_(std=0.3)  # Some gates start at 0, and some tables uninitialised.
    return model


def input_for(name, text=7, side=5):
    return CASES[name][1](text, side)[1]


def padding(length, dtype=torch.long):
    """The second sample's padding covers a rank's whole shard."""
    return (torch.arange(length) < torch.tensor([[length - 1], [2]]).clamp(min=1)).to(dtype)


def prompt(length, seed=2):
    return noise(2, length, TEXT_WIDTH, seed=seed)


def grid(rows, columns, axes=3):
    ids = torch.cartesian_prod(torch.arange(rows), torch.arange(columns)).float()
    return torch.nn.functional.pad(ids, (1, axes - 3))


def residuals(tokens, count=2):
    return [noise(2, tokens, WIDTH, seed=10 + n) for n in range(count)]


def like_flux(text, side, axes=3):
    config = {**HEADS, "in_channels": 4, "num_layers": 2, "num_single_layers": 2}
    config |= {
        "joint_attention_dim": TEXT_WIDTH,
        "axes_dims_rope": (4, 6, 6) if axes == 3 else (4,) * 4,
    }
    given = {"hidden_states": noise(2, 3 * side, 4), "encoder_hidden_states": prompt(text)}
    given |= {"timestep": TIMESTEP, "img_ids": grid(3, side, axes), "txt_ids": grid(1, text, axes)}
    return config, given


@case("FluxTransformer2DModel")
def flux(text, side):
    config, given = like_flux(text, side)
    mask = torch.cat([padding(text), torch.ones(2, 3 * side)], 1).bool()[:, None, None]
    return config | {"pooled_projection_dim": 8}, given | {
        "pooled_projections": noise(2, 8),
        "joint_attention_kwargs": {"attention_mask": mask},
        "controlnet_block_samples": residuals(3 * side),
        "controlnet_single_block_samples": residuals(3 * side, 1),
    }


@case("Flux2Transformer2DModel")
def flux2(text, side):
    config, given = like_flux(text, side, axes=4)
    given |= {name: given[name].expand(2, -1, -1) for name in ("img_ids", "txt_ids")}
    return config, given | {"guidance": TIMESTEP}


@case("ChromaTransformer2DModel")
def chroma(text, side, dtype=torch.bool):
    config, given = like_flux(text, side)
    config |= {
        "approximator_num_channels": 8,
        "approximator_hidden_dim": 16,
        "approximator_layers": 1,
    }
    mask = torch.cat([padding(text), torch.ones(2, 3 * side)], 1).to(dtype)
    return config, given | {"attention_mask": mask, "controlnet_block_samples": residuals(3 * side)}


case("ChromaTransformer2DModel", "float mask")(functools.partial(chroma, dtype=torch.float32))


def video(side, frames=3, channels=4, seed=1):
    """With patches of 1 x 2 x 2, a frame has `side` tokens."""
    return noise(2, channels, frames, 2, 2 * side, seed=seed)


@case("WanTransformer3DModel")
def wan(text, side):
    config = {**HEADS, "in_channels": 4, "out_channels": 4, "text_dim": TEXT_WIDTH}
    config |= {"freq_dim": 16, "ffn_dim": 32, "num_layers": 2}
    given = {"hidden_states": video(side), "encoder_hidden_states": prompt(text)}
    return config, given | {"timestep": 1000 * TIMESTEP}


@case("WanTransformer3DModel", "from an image")
@case("ChronoEditTransformer3DModel")
def wan_from_an_image(text, side):
    config, given = wan(512, side)
    return config | {"image_dim": 8, "added_kv_proj_dim": WIDTH}, given | {
        "encoder_hidden_states_image": noise(2, text, 8),
        "timestep": 100 * noise(2, 3 * side).abs(),
    }


@case("WanVACETransformer3DModel")
def wan_vace(text, side):
    config, given = wan(text, side)
    config |= {"vace_layers": [0, 1], "vace_in_channels": 6}
    return config, given | {"control_hidden_states": video(side, frames=2, channels=6)}


@case("HeliosTransformer3DModel")
def helios(text, side):
    config, given = wan(text, side)
    config |= {"rope_dim": (4, 6, 6), "is_amplify_history": True}
    for term, frames in {"short": 3, "mid": 2, "long": 4}.items():
        given[f"latents_history_{term}"] = video(side, frames, seed=frames)
        given[f"indices_latents_history_{term}"] = torch.arange(frames).expand(2, -1)
    return config, given


@case("QwenImageTransformer2DModel")
def qwen_image(text, side):
    config = {**HEADS, "in_channels": 4, "out_channels": 1, "num_layers": 2}
    config |= {"joint_attention_dim": TEXT_WIDTH, "axes_dims_rope": (4, 6, 6)}
    given = {"hidden_states": noise(2, 3 * side, 4), "encoder_hidden_states": prompt(text)}
    given |= {"encoder_hidden_states_mask": padding(text), "timestep": TIMESTEP}
    given |= {"img_shapes": [[(1, 3, side)]] * 2, "controlnet_block_samples": residuals(3 * side)}
    if diffusers.__version__.startswith("0.36"):
        given["txt_seq_lens"] = [text] * 2
    return config, given


@case("QwenImageTransformer2DModel", "editing")
def qwen_image_editing(text, side):
    config, given = qwen_image(text, side)
    return config | {"zero_cond_t": True}, given | {
        "img_shapes": [[(1, 1, side), (1, 2, side)]] * 2
    }


@case("LTXVideoTransformer3DModel")
def ltx(text, side):
    config = {**HEADS, "in_channels": 4, "out_channels": 4, "num_layers": 2}
    config |= {"cross_attention_dim": WIDTH, "caption_channels": TEXT_WIDTH}
    given = {"hidden_states": noise(2, 3 * side, 4), "encoder_hidden_states": prompt(text)}
    given |= {"encoder_attention_mask": padding(text), "timestep": 100 * noise(2, 3 * side).abs()}
    return config, given | {"num_frames": 3, "height": 1, "width": side}


@case("LTX2VideoTransformer3DModel")
def ltx2(text, side):
    config, given = ltx(text, side)
    config |= {"audio_in_channels": 4, "audio_out_channels": 4, "audio_num_attention_heads": 3}
    config |= {"audio_attention_head_dim": 8, "audio_cross_attention_dim": 24}
    return config, given | {
        "audio_hidden_states": noise(2, 9, 4),
        "audio_encoder_hidden_states": prompt(text + 2, seed=3),
        "audio_encoder_attention_mask": padding(text + 2),
        "audio_timestep": 1000 * TIMESTEP,
        "audio_num_frames": 9,
    }


@case("LTX2VideoTransformer3DModel", "perturbed and masked")
def ltx2_perturbed(text, side):
    config, given = ltx2(text, side)
    config |= {"rope_type": "split", "perturbed_attn": True, "gated_attn": True}
    visible = (noise(2, 3 * side, 3 * side) > 0) | torch.eye(3 * side, dtype=torch.bool)
    return config, given | {
        "spatio_temporal_guidance_blocks": [1],
        "video_self_attention_mask": visible,
    }


def like_minimax(text, tokens):
    config = {**HEADS, "hidden_size": 40, "num_layers": 2, "num_refiner_layers": 1, "ffn_dim": 32}
    config |= {"in_channels": 1, "text_dim": TEXT_WIDTH, "freq_dim": 16, "rope_freq_dim": 2}
    config |= {"time_embed_hidden_dim": 16, "time_embed_dim": 16}
    places = torch.arange(text + tokens)
    given = {
        "encoder_hidden_states": prompt(text),
        "timestep": TIMESTEP,
        "text_indices": places[:text],
    }
    given |= {"timestep_indices": places % 5 // 3, "token_tags": places % 3}
    return config, given | {"position_ids": grid(1, len(places))}, places[text:]


@case("MiniMaxH3Transformer3DModel")
def minimax(text, side):
    config, given, places = like_minimax(text, 3 * side + 5)
    given |= {"hidden_states": noise(2, 3 * side, 4), "video_indices": places[5:]}
    given |= {"audio_hidden_states": noise(2, 5, 6), "audio_indices": places[:5]}
    return config | {"audio_in_channels": 6}, given


@case("MiniMaxH3ImageTransformer2DModel")
def minimax_image(text, side):
    config, given, places = like_minimax(text, 4 * side)
    given |= {"hidden_states": noise(2, 4 * side, 4), "image_indices": places, "pdd_step_index": 1}
    return config | {"num_pdd_heads": 2}, given


def like_hunyuan(text, side):
    config = {**HEADS, "in_channels": 4, "out_channels": 4, "num_layers": 2}
    config |= {"num_refiner_layers": 1, "text_embed_dim": TEXT_WIDTH, "rope_axes_dim": (4, 6, 6)}
    given = {"hidden_states": video(side), "encoder_hidden_states": prompt(text)}
    return config, given | {"timestep": 1000 * TIMESTEP}


case("PAN2Transformer3DModel")(like_hunyuan)


@case("HunyuanVideoTransformer3DModel")
def hunyuan(text, side, **options):
    config, given = like_hunyuan(text, side)
    config |= {"num_single_layers": 2, "pooled_projection_dim": 8, **options}
    given |= {"pooled_projections": noise(2, 8), "guidance": TIMESTEP}
    return config, given | {"encoder_attention_mask": padding(text)}


case("HunyuanVideoTransformer3DModel", "from an image")(
    functools.partial(hunyuan, image_condition_type="token_replace")
)


@case("HunyuanVideo15Transformer3DModel")
def hunyuan15(text, side):
    config, given = like_hunyuan(text, side)
    config |= {"patch_size": 2, "text_embed_2_dim": TEXT_WIDTH, "image_embed_dim": 8}
    given |= {"encoder_hidden_states_2": prompt(1, seed=3), "encoder_attention_mask_2": padding(1)}
    return config, given | {"encoder_attention_mask": padding(text), "image_embeds": noise(2, 1, 8)}


@case("MochiTransformer3DModel")
def mochi(text, side):
    config = {**HEADS, "in_channels": 4, "num_layers": 2, "pooled_projection_dim": 16}
    given = {"hidden_states": video(side), "encoder_hidden_states": noise(2, text, 16)}
    given |= {"timestep": 1000 * TIMESTEP, "encoder_attention_mask": padding(text, torch.bool)}
    return config | {"text_embed_dim": 16, "time_embed_dim": 8}, given


@case("CogVideoXTransformer3DModel")
def cogvideox(text, side):
    config = {**HEADS, "in_channels": 4, "out_channels": 4, "num_layers": 2, "time_embed_dim": 8}
    config |= {"text_embed_dim": TEXT_WIDTH, "use_rotary_positional_embeddings": True}
    angles = noise(3 * side, 8).repeat_interleave(2, 1)
    given = {"hidden_states": video(side).transpose(1, 2), "encoder_hidden_states": prompt(text)}
    return config, given | {
        "timestep": 1000 * TIMESTEP,
        "image_rotary_emb": (angles.cos(), angles.sin()),
    }


@case("SD3Transformer2DModel")
def sd3(text, side):
    config = {**HEADS, "in_channels": 4, "out_channels": 4, "num_layers": 3, "sample_size": 16}
    config |= {"joint_attention_dim": TEXT_WIDTH, "caption_projection_dim": WIDTH}
    config |= {"pooled_projection_dim": 8, "dual_attention_layers": (1,), "qk_norm": "rms_norm"}
    given = {"hidden_states": noise(2, 4, 6, 2 * side), "encoder_hidden_states": prompt(text)}
    given |= {"pooled_projections": noise(2, 8), "timestep": 1000 * TIMESTEP, "skip_layers": [0]}
    return config, given | {"block_controlnet_hidden_states": residuals(3 * side)}


@case("PixArtTransformer2DModel")
def pixart(text, side):
    config = {**HEADS, "num_layers": 2, "cross_attention_dim": WIDTH, "sample_size": 16}
    given = {"hidden_states": noise(2, 4, 6, 2 * side), "encoder_hidden_states": prompt(text)}
    given |= {"timestep": 1000 * TIMESTEP, "encoder_attention_mask": padding(text)}
    given |= {
        "attention_mask": padding(3 * side),
        "added_cond_kwargs": {"resolution": None, "aspect_ratio": None},
    }
    return config | {"caption_channels": TEXT_WIDTH}, given


@case("CosmosTransformer3DModel")
def cosmos(text, side):
    config = {**HEADS, "in_channels": 4, "out_channels": 4, "num_layers": 2, "adaln_lora_dim": 8}
    config |= {"text_embed_dim": TEXT_WIDTH, "max_size": (4, 32, 32), "concat_padding_mask": False}
    given = {"hidden_states": video(side), "encoder_hidden_states": prompt(text)}
    return config, given | {"timestep": TIMESTEP, "attention_mask": padding(text, torch.bool)}


@case("CosmosTransformer3DModel", "with a timestep a frame")
def cosmos_by_frame(text, side):
    config, given = cosmos(text, side)
    return config, given | {"timestep": noise(2, 1, 3, 1, 1).abs()}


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
