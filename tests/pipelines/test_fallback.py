"""Models that have no plan: the ranks share attention and feed-forward modules."""

import contextlib
import copy
import functools
import io
import logging
import pickle

import diffusers
import peft
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from diffusers.hooks import HookRegistry, ModelHook, apply_group_offloading
from diffusers.models.attention import FeedForward
from diffusers.models.attention_processor import AttnProcessor, AttnProcessor2_0
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

import ringlet
from ringlet.diffusers import ContextParallelConfig as Config
from ringlet.diffusers.fallback import shares
from ringlet.diffusers.internals import VERSION
from tests.support.cases import noise
from tests.support.ip_adapters import setting
from tests.support.unplanned import Mixer, build, input_for, sharing
from tests.support.watching import watching_attention

assert_close = functools.partial(torch.testing.assert_close, rtol=1e-5, atol=1e-5)
TWO = Config(1, 2)


def built(name, config):
    model = build(name)
    if config:
        ringlet.enable_parallelism(model, config)
    return model


@torch.no_grad()
def forward_of_each(names, config=None):
    results = {}
    for name in names:
        model = built(name, config)
        with sharing(model) as work:
            results[name] = tree_leaves(model(**input_for(name))), work
    return results


@pytest.mark.parametrize(
    ("config", "names"),
    [
        (Config(1, 3), ["sd", "controlnet", "unconditional", "motion"]),
        (Config(2, 1), ["sdxl"]),
        (Config(2, 2), ["own_forward"]),
    ],
)
def test_a_model_matches_and_each_rank_does_a_share(ranks, config, names):
    by_rank = ranks(config.ring_degree * config.ulysses_degree).run(forward_of_each, names, config)
    for name, (expected, whole) in forward_of_each(names).items():
        for results in by_rank:
            assert_close(results[name][0], expected)
        assert whole["scores"] and (whole["rows"] or name == "unconditional")
        for kind, count in whole.items():  # Between them, the ranks do it once.
            assert sum(results[name][1][kind] for results in by_rank) == count, (name, kind)


def gradients_of(name, config=None, is_reentrant=False):
    model, given = built(name, config).train(), input_for(name)
    if config:
        call = functools.partial(torch.utils.checkpoint.checkpoint, use_reentrant=is_reentrant)
        model.enable_gradient_checkpointing(lambda module, *args: call(module, *args))
    # It isn't linear, so it has to be given the whole gradient.
    model.conv_in.register_full_backward_pre_hook(lambda module, x: (x[0].clamp(-0.01, 0.01),))
    sample = given["sample"].requires_grad_()
    loss = model(**given).sample.square().mean()
    with torch.no_grad():
        model(**given)
    loss.backward()
    gradients = torch.cat([x.grad.flatten() for x in model.parameters()])
    if config:
        dist.all_reduce(gradients)
        gradients /= dist.get_world_size()
    return gradients, sample.grad


@pytest.mark.parametrize(("config", "is_reentrant"), [(TWO, True), (Config(3, 1), False)])
def test_the_mean_of_the_ranks_gradients_is_that_of_one_device(ranks, config, is_reentrant):
    pool, expected = ranks(config.ring_degree * config.ulysses_degree), gradients_of("small")
    for gradients in pool.run(gradients_of, "small", config, is_reentrant):
        assert_close(gradients, expected)


def centred(x):
    return x - x.mean(1, keepdim=True)


class CentringHook(ModelHook):
    def post_forward(self, module, output):
        return centred(output)


class CentringProcessor(AttnProcessor2_0):
    def __call__(self, attn, hidden_states, *args, **kwargs):
        return centred(super().__call__(attn, hidden_states.flip(1), *args, **kwargs))


class CentringMode(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        out = func(*args, **(kwargs or {}))
        if func is torch._C._nn.scaled_dot_product_attention:
            return out.flip(1, 2)
        return centred(out) if func is F.gelu else out


def with_lora(model, **options):
    torch.manual_seed(1)
    targets = ["to_q", "net.0.proj", "net.2"]
    model.add_adapter(peft.LoraConfig(target_modules=targets, init_lora_weights=False, **options))


def on_all_modules(module, args, output):
    return centred(output) if isinstance(module, nn.Linear) and output.dim() == 3 else None


def patched_attention():
    function, patch = F.scaled_dot_product_attention, pytest.MonkeyPatch()
    patch.setattr(
        F, "scaled_dot_product_attention", lambda *args, **named: function(*args, **named).flip(2)
    )
    return undoing(patch.undo)


def replaced_attention():
    patch = pytest.MonkeyPatch()
    patch.setattr(F, "scaled_dot_product_attention", ringlet.scaled_dot_product_attention)
    return undoing(patch.undo)


def undoing(undo):
    (stack := contextlib.ExitStack()).callback(undo)
    return stack


def with_a_model_hook(module):
    HookRegistry.check_if_exists_or_initialize(module).register_hook(CentringHook(), "centre")


def offload(model):
    if VERSION > (0, 36):  # That one can't offload groups without an accelerator.
        apply_group_offloading(model, torch.device("cpu"), offload_type="leaf_level")
    model.enable_layerwise_casting(torch.float64, torch.float32)


# What is attached, and whether the feed-forward module `ff` is still shared.
ATTACHMENTS = [
    (lambda model, ff: with_lora(model), True),
    (lambda model, ff: offload(model), True),
    (lambda model, ff: model.fuse_qkv_projections(), True),
    (lambda model, ff: model.set_attn_processor(CentringProcessor()), True),
    (lambda model, ff: patched_attention(), True),
    (lambda model, ff: replaced_attention(), True),
    (lambda model, ff: CentringMode(), False),
    (lambda model, ff: ff.register_forward_pre_hook(lambda _, x: centred(x[0])), False),
    (lambda model, ff: ff.net[2].register_forward_hook(lambda _, x, y: centred(y)), False),
    (lambda model, ff: nn.modules.module.register_module_forward_hook(on_all_modules), False),
    (lambda model, ff: with_a_model_hook(ff), False),
    (lambda model, ff: setattr(ff.net[1], "forward", centred), False),
    (lambda model, ff: ff.net.append(nn.Softmax(1)) and None, False),
    (lambda model, ff: ff.net.append(diffusers.models.attention.Attention(12)) and None, False),
]


@torch.no_grad()
def with_each_attachment(config=None):
    results, given, stock = [], input_for("small"), built("small", config)
    stock(**given)
    for attach, _ in ATTACHMENTS:
        model = copy.deepcopy(stock)
        ff = next(x for x in model.modules() if isinstance(x, FeedForward))
        torch.manual_seed(2)
        with sharing(model) as work, attach(model, ff) or contextlib.nullcontext():
            results.append((model(**given).sample, work))
    return results


def test_whatever_is_attached_is_right_or_stays_whole(ranks):
    expected, by_rank = with_each_attachment(), ranks(2).run(with_each_attachment, TWO)
    for index, ((_, is_shared), (output, whole)) in enumerate(
        zip(ATTACHMENTS, expected, strict=True)
    ):
        for own, work in (results[index] for results in by_rank):
            assert_close(own, output, msg=lambda text, index=index: f"{index}: {text}")
            assert 0 < work["scores"] < whole["scores"], index
        assert (sum(x[index][1]["rows"] for x in by_rank) == whole["rows"]) == is_shared, index


@torch.no_grad()
def with_an_adapter_for_each_sample(config=None):
    """There are more samples than tokens, so it is the batch that would be split."""
    torch.manual_seed(0)
    lora = peft.LoraConfig(target_modules=["net.2"], init_lora_weights=False)
    model, ids = peft.get_peft_model(Mixer(), lora).eval(), torch.arange(15).view(5, 3)
    if config:
        ringlet.enable_parallelism(model, config)
    return model(ids), model(ids, adapter_names=["default", "__base__"] * 2 + ["default"])


def test_samples_keep_their_adapters(ranks):
    for outputs in ranks(2).run(with_an_adapter_for_each_sample, TWO):
        assert_close(outputs, with_an_adapter_for_each_sample())


@contextlib.contextmanager
def logged():
    logger, handler = logging.getLogger("ringlet"), logging.StreamHandler(text := io.StringIO())
    logger.addHandler(handler)
    try:
        yield text
    finally:
        logger.removeHandler(handler)


@torch.no_grad()
def say_what_stays_whole():
    with logged() as text:
        model = built("sd", TWO)
        for _ in range(2):
            model(**input_for("sd"))
        block = model.mid_block.attentions[0].transformer_blocks[0]
        block.attn1.set_processor(AttnProcessor())
        block.ff.register_forward_hook(on_all_modules)
        for _ in range(2):
            assert ringlet.verify(model, **input_for("sd"))
    return text.getvalue().splitlines()


def test_it_says_once_what_is_shared_and_what_stays_whole(ranks):
    first, second = ranks(2).run(say_what_stays_whole)[0]
    assert "UNet2DConditionModel has no plan" in first
    assert "attention layers (8) and feed-forward modules (4)" in first
    assert "attention layers (7) and feed-forward modules (3)" in second
    assert "AttnProcessor" in second and "on_all_modules" in second


def train_with_dropout(config=None):
    """The ranks' generators differ, and rank 0's has the seed of the one process."""
    model, given, outputs = built("small", config), input_for("small"), []
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.3
    model.train().enable_gradient_checkpointing()
    for seed in (0, dist.get_rank() if config else 0, None):
        if seed is not None:
            torch.manual_seed(seed)
        model.zero_grad()
        outputs.append(model(**given).sample)
        outputs[-1].square().mean().backward()
    return [x.detach() for x in outputs], model.conv_in.weight.grad, torch.rand(())


def test_dropout_is_the_same_on_ranks_whose_generators_differ(ranks):
    (ours, gradient, draw), (theirs, other, next_draw) = ranks(2).run(train_with_dropout, TWO)
    assert_close(ours[0], train_with_dropout()[0][0])
    assert_close((ours, gradient), (theirs, other))
    assert not torch.allclose(ours[1], ours[2]) and draw != next_draw


@torch.no_grad()
def differ_and_follow_the_advice():
    rank = dist.get_rank()
    torch.manual_seed(0)
    ringlet.enable_parallelism(model := Mixer().eval(), TWO)
    ids = torch.arange(7)[None]

    def refused(match, *args, **kwargs):
        with pytest.raises(ValueError, match=match):
            model(*args, **kwargs)

    refused("different ids", ids + rank)
    refused("different ids", [{"first": ids}, {"second": ids + rank}])
    refused("different argument 1", ids, ids + rank)
    refused("different shift", ids, shift=torch.tensor([1.0 + rank]))
    refused("the strings in mode", ids, mode="ab"[rank])
    refused("the numbers in ids", 5 + rank)
    with model.ff.register_forward_hook(lambda *_: None) if rank else contextlib.nullcontext():
        refused("attach the same hooks on every rank", ids)
    model.train(bool(rank))
    refused(r"call train\(\) or eval\(\) on every rank", ids)
    with model.eval().embed.register_forward_hook(lambda _, x, y: y + torch.rand(y.shape)):
        torch.manual_seed(rank)
        refused(r"torch\.manual_seed\(seed\) on every rank", ids)
        torch.manual_seed(0)
        noisy = model(ids)
    if rank:  # Outside a forward, a layer needs no peer.
        model.ff(noise(1, 7, 12))
    assert ringlet.verify(model, 5) and ringlet.verify(model, [{"first": ids}], ids)
    return noisy, model(ids, shift=torch.tensor([1 + rank / 1000]))


def test_ranks_that_differ_are_refused_and_rounding_is_evened_out(ranks):
    assert_close(*ranks(2).run(differ_and_follow_the_advice), rtol=0, atol=0)


@torch.no_grad()
def switch_backends_and_undo():
    model, given = build("own_forward"), input_for("own_forward")
    expected, stock = model(**given).sample, [(type(x), set(vars(x))) for x in model.modules()]
    model.transformer_blocks[0].attn.set_attention_backend("_native_math")
    model.transformer_blocks[1].attn.set_attention_backend("flex")
    backends = [x._attention_backend for x in model.attn_processors.values()]
    ringlet.enable_parallelism(model, TWO)
    with pytest.raises(pickle.PicklingError, match="disable_parallelism"):
        pickle.dumps(model)
    ringlet.disable_parallelism(model)
    assert [(type(x), set(vars(x))) for x in model.modules()] == stock
    assert [x._attention_backend for x in model.attn_processors.values()] == backends
    ringlet.enable_parallelism(model, TWO)
    model.set_attention_backend("reference")
    with watching_attention() as plans:
        assert_close(model(**given).sample, expected)
    return [(plan.backend.name, plan.problem.batch) for plan in plans]


def test_a_backend_is_honoured_and_disabling_restores_the_model(ranks):
    assert ranks(2).run(switch_backends_and_undo) == [[("reference", 1)] * 4] * 2


def compiled(how, config=None):
    """The whole model is compiled with its checkpoint and its backward."""
    torch.manual_seed(0)
    call = model = Mixer().eval()
    ids = torch.arange(7)[None]
    if config:
        ringlet.enable_parallelism(model, config)
        if how == "blocks":
            ringlet.compile(model)
        else:
            call = torch.compile(model, fullgraph=True, backend="aot_eager")
    with torch.set_grad_enabled(how == "whole"), sharing(model, counts_rows=False) as work:
        out, scores = call(ids), work["scores"]
        if how == "whole":
            out.square().mean().backward()
        if config:
            with pytest.raises(ValueError, match="different ids"):
                call(ids + dist.get_rank())
    return (out.detach(), model.embed.weight.grad), scores


@pytest.mark.parametrize("how", ["whole", "blocks"])
def test_it_compiles(ranks, how):
    expected, whole = compiled(how)
    for results, scores in ranks(2).run(compiled, how, TWO):
        assert_close(results, expected)
        assert 2 * scores == whole


def draw_with_a_controlnet(config=None):
    """With perturbed-attention guidance, whose processors attend for a part of the batch."""
    models = {"unet": build("sd"), "controlnet": build("controlnet")}
    models["vae"] = diffusers.AutoencoderKL(block_out_channels=(4,), norm_num_groups=2)
    absent = dict.fromkeys(("text_encoder", "tokenizer", "safety_checker", "feature_extractor"))
    pipeline = diffusers.StableDiffusionControlNetPAGPipeline(
        **models,
        **absent,
        scheduler=diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
        requires_safety_checker=False,
    )
    pipeline.set_progress_bar_config(disable=True)
    if config:
        ringlet.enable_parallelism(pipeline, config)
    prompts = {"prompt_embeds": noise(1, 7, 12), "negative_prompt_embeds": noise(1, 7, 12, seed=1)}
    options = {"image": noise(1, 3, 8, 8).sigmoid(), "generator": torch.Generator().manual_seed(0)}
    options |= {"num_inference_steps": 2, "guidance_scale": 2, "pag_scale": 1}
    with sharing(pipeline.controlnet) as work:
        latents = pipeline(**prompts, **options, output_type="latent").images
    return latents, work["rows"]


@pytest.mark.parametrize("cfg_degree", [1, 2])
def test_a_pipeline_matches_with_sharded_weights_or_guidance_branches(ranks, cfg_degree):
    config = ringlet.ParallelConfig(TWO, cfg_degree=cfg_degree, shard_weights=cfg_degree == 1)
    expected, whole = draw_with_a_controlnet()
    for latents, rows in ranks(2 * cfg_degree).run(draw_with_a_controlnet, config):
        assert_close(latents, expected)
        assert 0 < 2 * rows <= whole


@torch.no_grad()
def on_a_gpu(name, config):
    """Tiny calls wouldn't gain, so they are told that they do."""
    model, _, load, input_with_prompt = setting(name)
    load()
    given = tree_map_only(torch.Tensor, torch.Tensor.cuda, input_with_prompt())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.backends.cudnn, "allow_tf32", False)
        expected = model.cuda()(**given)[0]
        ringlet.enable_parallelism(model, config)
        with sharing(model) as unshared:
            outputs = [model(**given)[0]]
        patch.setattr(shares, "_LATENCY", -1.0)
        with sharing(model) as shared:
            outputs.append(model(**given)[0])
    torch.testing.assert_close(outputs, [expected] * 2, rtol=1e-4, atol=1e-4)
    return unshared, shared


@pytest.mark.gpu
def test_a_unet_and_ip_adapters_match_over_nccl(ranks):
    for unshared, shared in ranks(2, "cuda").run(on_a_gpu, "sd", TWO):
        assert shared["scores"] < unshared["scores"] and shared["rows"] < unshared["rows"]
    ranks(2, "cuda").run(on_a_gpu, "FluxTransformer2DModel", TWO)
