"""What is known of diffusers' denoisers. The tests check each entry against the model itself."""

from typing import Any

from torch import nn

# Each sample's result depends on that sample alone, and on nothing else in the batch.
SAMPLEWISE = set(
    """
    AuraFlowTransformer2DModel BriaTransformer2DModel ChromaTransformer2DModel
    CogVideoXTransformer3DModel CogView3PlusTransformer2DModel ConsisIDTransformer3DModel
    DiTTransformer2DModel EasyAnimateTransformer3DModel FluxTransformer2DModel
    HiDreamImageTransformer2DModel HunyuanDiT2DModel I2VGenXLUNet Kandinsky3UNet
    LatteTransformer3DModel LTX2VideoTransformer3DModel LTXVideoTransformer3DModel
    MochiTransformer3DModel PixArtTransformer2DModel PRXTransformer2DModel SanaTransformer2DModel
    SanaVideoTransformer3DModel SD3Transformer2DModel StableAudioDiTModel UNet2DConditionModel
    UNet3DConditionModel UNetMotionModel UNetSpatioTemporalConditionModel WanTransformer3DModel
    ZImageTransformer2DModel
    """.split()  # noqa: SIM905
)
# Some of their arguments have each sample's frames, one after another, in the first dimension.
FOLD_FRAMES = {"UNet3DConditionModel", "UNetMotionModel"}
# They take a list of samples in place of a batch, and return one.
TAKE_LISTS = {"ZImageTransformer2DModel"}
# With `return_dict=False` they return a tuple of one tensor.
RETURN_ONE_TENSOR = (SAMPLEWISE - TAKE_LISTS - {"LTX2VideoTransformer3DModel"}) | set(
    """
    AllegroTransformer3DModel ChronoEditTransformer3DModel CogView4Transformer2DModel
    CosmosTransformer3DModel Flux2Transformer2DModel HeliosTransformer3DModel
    HunyuanImageTransformer2DModel HunyuanVideo15Transformer3DModel
    HunyuanVideoFramepackTransformer3DModel HunyuanVideoTransformer3DModel
    LongCatImageTransformer2DModel Lumina2Transformer2DModel LuminaNextDiT2DModel
    OvisImageTransformer2DModel PAN2Transformer3DModel QwenImage21Transformer2DModel
    QwenImageTransformer2DModel SkyReelsV2Transformer3DModel WanAnimateTransformer3DModel
    WanVACETransformer3DModel
    """.split()  # noqa: SIM905
)
# Their pipelines call them once for each branch, so their batches needn't be split.
CALLED_FOR_EACH_BRANCH = set(
    """
    BriaFibo2Transformer2DModel ChronoEditTransformer3DModel CogView4Transformer2DModel
    CosmosTransformer3DModel Flux2Transformer2DModel HeliosTransformer3DModel
    JoyImageEditTransformer3DModel Kandinsky5Transformer3DModel Kandinsky6Transformer3DModel
    Krea2Transformer2DModel LongCatImageTransformer2DModel Lumina2Transformer2DModel
    NucleusMoEImageTransformer2DModel OvisImageTransformer2DModel SkyReelsV2Transformer3DModel
    WanAnimateTransformer3DModel WanTransformer3DModel WanVACETransformer3DModel
    """.split()  # noqa: SIM905
)
# With `kv_cache_mode="cached"` they only read their `kv_cache`, which every branch has filled.
_READ_A_CACHE = {
    "Flux2Transformer2DModel",
    "QwenImage21Transformer2DModel",
    "WanAnimate2Transformer3DModel",
}
# Otherwise they write to no argument, but these empty a list that they are given.
_EMPTIED = {
    "HunyuanDiT2DModel": "controlnet_block_samples",
    "UNet2DConditionModel": "down_intrablock_additional_residuals",
}

# Arguments of those in `SAMPLEWISE`, and keys of their dicts, whose tensors begin with the batch.
BATCHED = set(
    """
    added_time_ids aspect_ratio attention_mask audio_coords audio_encoder_attention_mask
    audio_encoder_hidden_states audio_hidden_states audio_sigma audio_timestep
    block_controlnet_hidden_states cap_feats class_labels control_latents controlnet_block_samples
    controlnet_single_block_samples crop_coords down_block_additional_residuals
    encoder_attention_mask encoder_hidden_states encoder_hidden_states_image
    encoder_hidden_states_t5 fps global_hidden_states guidance hidden_states hint id_cond
    id_vit_hidden image_embeddings image_embeds image_latents image_meta_size inpaint_latents
    ip_adapter_image_embeds mid_block_additional_residual ofs original_size pooled_embeds
    pooled_projections resolution sample sigma style t target_size text_embedding_mask
    text_embedding_mask_t5 text_embeds time_ids timestep timestep_cond timesteps video_coords
    video_self_attention_mask x
    """.split()  # noqa: SIM905
)
# These are tables of positions, which serve every sample if they have just this many dimensions.
TABLES = {"image_rotary_emb": (1, 2), "img_ids": (2,), "txt_ids": (2,), "rotary_embedding": (2,)}
# These are lists of numbers that have nothing to do with samples.
OPTIONS = {"rope_interpolation_scale", "skip_layers", "spatio_temporal_guidance_blocks"}


def name_of(model: nn.Module) -> Any:
    """Of the model's class in diffusers, if it has one."""
    kinds = [x for x in type(model).__mro__ if x.__module__.startswith("diffusers.models.")]
    return kinds[0].__name__ if kinds else None


def is_known_call(name: str, given: dict[str, Any]) -> bool:
    is_usual = given.get("kv_cache_mode") is None or only_reads_cache(name, given)
    return is_usual and given.get(_EMPTIED.get(name, "")) is None


def only_reads_cache(name: str, given: dict[str, Any]) -> bool:
    is_stock = type(given.get("kv_cache")).__module__.startswith("diffusers.")
    return name in _READ_A_CACHE and is_stock and given.get("kv_cache_mode") == "cached"
