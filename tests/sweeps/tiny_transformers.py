"""A tiny model of any transformers family, and input for it, found by trying."""

import copy
import dataclasses
import importlib
import inspect
import re

import torch
import transformers
from transformers.models.auto import modeling_auto
from transformers.models.auto.configuration_auto import CONFIG_MAPPING, CONFIG_MAPPING_NAMES

from tests.sweeps.transformers_settings import SETTINGS

FAMILIES = sorted(CONFIG_MAPPING_NAMES)
TOKENS, REAL = 16, 11  # The second row of a padded batch has fewer.
_MOST_PARAMETERS = 40e6

_DEPTH = r"(\w+_)?(num_\w*layers|n_layers?|(en|de)coder_layers|depth|num_blocks)"
_HEADS = r"(\w+_)?(attention_heads|num_heads|n_heads?)"
_KV_HEADS = r"(\w+_)?(key_value_heads|kv_heads)"
_WIDTH = r"(\w+_)?(hidden_size|d_model|n_embd|embed_dim|hidden_dim|emb_dim|model_dim)|dim"
_CAPS = {
    r"\w*(intermediate_size|intermediate_dim|ffn_dim|ffn_hidden_size|d_ff|d_inner|mlp_dim)\w*": 64,
    r"\w*lora_rank|hidden_size_per_layer_input": 32,
    r"(\w+_)?(num|n)_(local_|routed_)?experts": 4,
    r"num_experts_per_tok(en)?|moe_topk|top_k_experts|moe_k|moe_top_k": 2,
    r"n_group|topk_group|first_k_dense_replace|num_dense_layers": 1,
    r"sliding_window(_size)?|attention_chunk_size|index_topk|local_attention": 6,
    r"(mamba_)?chunk_size|\w*(d_state|state_size)": 16,
    r"\w*vocab(_size)?\w*|codebook_size": 512,
    r"linear_\w+_head_dim": 16,
    r"linear_num_\w+_heads": 2,
    r"\w*(out_hidden_size|projector_hidden_size|projection_hidden_dim|text_hidden_size)": 64,
    r"num_queries": 4,  # They are chosen by rank, which rounding would change among hundreds.
    r"max_source_positions": 32,
}
# For settings whose default is None, and that no model can do without.
_MISSING = {"vocab_size": 512, "prediction_length": 4, "moe_intermediate_size": 64}
_MISSING |= {"num_experts": 4, "n_routed_experts": 4, "n_shared_experts": 1}
_MISSING |= {"num_experts_per_tok": 2, "top_k_experts": 2}


def model_class(family):
    """One that generates, where the family is meant to."""
    tasks = ["SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "IMAGE_TEXT_TO_TEXT"]
    if family not in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES:
        tasks.append("CAUSAL_LM")
    tables = [f"MODEL_FOR_{task}_MAPPING_NAMES" for task in tasks] + ["MODEL_MAPPING_NAMES"]
    tables += [name for name in vars(modeling_auto) if re.fullmatch("MODEL_.*_NAMES", name)]
    for table in tables:
        names = getattr(modeling_auto, table).get(family, "")
        if kind := getattr(transformers, names if isinstance(names, str) else names[0], None):
            return kind
    # A part of a composite model, such as its vision tower, is in no table.
    config = CONFIG_MAPPING[family]
    file = importlib.import_module(config.__module__.replace(".configuration_", ".modeling_"))
    for kind in vars(file).values():
        if getattr(kind, "config_class", None) is config and "forward" in vars(kind):
            return kind
    raise LookupError("it is a config with no model of its own")


def tiny_configs(family, kind):
    """From the smallest, each as a function that may raise."""

    def make(width):
        config = _shrunk(CONFIG_MAPPING[family](), width)
        with torch.device("meta"):
            size = kind._from_config(copy.deepcopy(config)).num_parameters()
        if size > _MOST_PARAMETERS:
            raise MemoryError(f"it still has {size / 1e6:.0f} M parameters")
        return config

    return [lambda width=width: make(width) for width in ("narrow", "few heads", "whole")]


def _shrunk(config, width):
    settings = {x.name: vars(config).get(x.name, x.default) for x in dataclasses.fields(config)}
    settings = {name: x for name, x in settings.items() if x is not dataclasses.MISSING}
    settings |= {name: x for name, x in _MISSING.items() if settings.get(name, 0) is None}
    numbers = {name: x for name, x in settings.items() if type(x) is int and x > 0}

    def named(pattern):
        return {name: x for name, x in numbers.items() if re.fullmatch(pattern, name)}

    for pattern, cap in _CAPS.items():
        settings |= {name: min(x, cap) for name, x in named(pattern).items()}
    for name, x in settings.items():
        if re.search("token_(id|index)$", name) and type(x) is int and x >= 512:
            settings[name] = 400 + x % 100
    for name, depth in named(_DEPTH).items():
        _cut_depth(settings, name, depth)
    settings |= dict.fromkeys(named("num_kv_shared_layers|num_nextn_predict_layers"), 0)
    heads, widths = named(_HEADS), named(_WIDTH)
    if width != "whole" and heads and widths:
        size = numbers.get("head_dim") or max(widths.values()) // next(iter(heads.values()))
        size, count = (16, 4) if width == "narrow" else (size, 2)
        grouped = any(x < max(heads.values()) for x in named(_KV_HEADS).values())
        settings |= dict.fromkeys(heads, count) | dict.fromkeys(widths, count * size)
        settings |= dict.fromkeys(named(_KV_HEADS), count // 2 if grouped else count)
        if width == "narrow":
            settings |= dict.fromkeys(named("head_dim|d_kv|kv_channels"), size)
    if width != "whole" and {"image_size", "patch_size"} <= numbers.keys():
        settings["image_size"] = min(numbers["image_size"], max(64, 4 * numbers["patch_size"]))
    for name in config.sub_configs:
        if isinstance(part := getattr(config, name, None), transformers.PreTrainedConfig):
            settings[name] = _shrunk(part, width)
    if settings.get("head_dim", 0) is None and width == "narrow":
        settings["head_dim"] = 16
    if settings.get("num_key_value_heads", 0) is None:
        settings["num_key_value_heads"] = settings.get("num_attention_heads")
    for families, special in SETTINGS.items():
        if config.model_type in families.split():
            settings |= copy.deepcopy(special)
    return type(config)(**settings)


def _cut_depth(settings, name, depth):
    """Two layers, or one of each kind where lists say what each layer is."""
    lists = {k: x for k, x in settings.items() if isinstance(x, list | tuple) and len(x) == depth}
    kinds = [str([x[i] for k, x in lists.items() if "type" in k]) for i in range(depth)]
    kept = sorted({0, min(1, depth - 1), *map(kinds.index, kinds)})[:4]
    if depth > 4:
        settings[name] = len(kept)
        settings |= {key: [x[i] for i in kept] for key, x in lists.items()}


def build(kind, config, attention):
    """With weights large enough that attention is far from uniform, and no gate shut."""
    torch.manual_seed(0)
    options = {"attn_implementation": attention, "dtype": torch.float32}
    model = kind._from_config(copy.deepcopy(config), **options).eval()
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for module in model.modules():
            for weight in module.parameters(recurse=False):
                if not weight.is_floating_point() or not weight.numel():
                    continue
                if isinstance(module, torch.nn.Embedding):
                    weight.normal_(0, 0.5, generator=generator)
                elif weight.dim() > 1:
                    inputs = weight[0].numel() if weight.dim() != 3 else max(weight.shape[1:])
                    weight.normal_(0, inputs**-0.5, generator=generator)
                elif not weight.abs().max() > 0.11:
                    weight.normal_(0, 0.3, generator=generator)
    return model


def inputs_for(model):
    """Guesses, from the most complete. Each is unpadded, with a mask of ones if it takes one."""
    config, takes = model.config, inspect.signature(model.forward).parameters
    generator = torch.Generator().manual_seed(1)

    def random(*shape):
        return torch.randn(shape, generator=generator)

    def setting(*names, default=None):
        parts = [getattr(config, name, None) for name in config.sub_configs]
        for owner in [getattr(config, "vision_config", None), config, *parts]:
            for name in names:
                if value := getattr(owner, name, None):
                    return value
        return default

    def first(x):
        return x if isinstance(x, int) else x[0]

    ids = torch.randint(3, 20, (2, TOKENS), generator=generator)
    ones = torch.ones_like(ids)
    text = {"input_ids": ids, "attention_mask": ones, "decoder_input_ids": ids[:, :7]}
    side, channels = setting("image_size", default=64), first(setting("num_channels", default=3))
    side = [side, side] if isinstance(side, int) else list(side)[-2:]
    frames, mels = (
        setting("num_frames", default=2),
        setting("num_mel_bins", "feature_size", default=80),
    )
    patch = first(setting("patch_size", default=14))
    patches = random(32, 3 * setting("temporal_patch_size", default=1) * patch**2)
    grid = torch.tensor([[1, 4, 4]] * 2)
    width = setting("hidden_size", "d_model", default=64)
    others = [
        {"pixel_values": random(2, channels, *side)},
        {"pixel_values": random(2, channels, 64, 64)},
        {"pixel_values": random(2, frames, channels, *side)},
        {"pixel_values_videos": random(2, frames, channels, *side)},
        {"hidden_states": patches, "grid_thw": grid},
        {"pixel_values": patches, "grid_thw": grid},
        {"input_values": random(2, 4000), "attention_mask": torch.ones(2, 4000).long()},
        {"input_values": random(2, 1, 4000)},
        {"input_features": random(2, mels, 2 * setting("max_source_positions", default=32))},
        {"input_features": random(2, 64, mels), "attention_mask": torch.ones(2, 64).long()},
        {"inputs_embeds": random(2, TOKENS, width), "attention_mask": ones},
    ]
    series = random(2, setting("context_length", default=32), 1)
    history = random(2, series.shape[1] + max(setting("lags_sequence", default=[0])))
    others += [
        {"past_values": series},
        {"past_values": series[..., 0], "freq": torch.zeros(2, 1).long()},
        {
            "past_values": history,
            "past_time_features": history[..., None][..., :0],
            "past_observed_mask": torch.ones_like(history),
            "future_values": random(2, 4),
            "future_time_features": random(2, 4, 0),
        },
        {"input_values": random(2, setting("max_length", default=64), mels)},
        {"input_features": random(2, mels, 64), "input_features_mask": torch.ones(2, 64).long()},
        {"input_features": random(2, 64, mels), "input_features_mask": torch.ones(2, 64).long()},
        {"flattened_patches": random(2, TOKENS, 770).abs(), "attention_mask": ones},
        {"pixel_values": patches.view(32, -1, patch, patch), "grid_thw": grid},
        {"pixel_values": patches, "grid_thw": grid, "merge_sizes": torch.tensor([2, 2])},
        {"pixel_values": patches, "image_grid_thw": grid},
        {
            "pixel_values": patches.view(2, TOKENS, -1),
            "pixel_attention_mask": ones,
            "spatial_shapes": grid[:, 1:],
        },
    ]
    if model.config.model_type == "bros":
        text["bbox"] = ids[..., None].expand(-1, -1, 4)
    others = [x for x in others if next(iter(x)) in takes]
    if "input_ids" in takes:
        guesses = [text | x for x in others[:4] if "attention_mask" not in x] + [text] + others
    else:
        guesses = [{"decoder_input_ids": ids[:, :7]} | x for x in others]
    return [{name: x for name, x in guess.items() if name in takes} for guess in guesses]
