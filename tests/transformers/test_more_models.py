"""Models that are approved by a trial: other decoders, encoders, and those that read images."""

import copy

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn

import ringlet
from ringlet import ContextParallelConfig as Config
from ringlet.transformers import numbering
from ringlet.transformers.stack_trial import try_stack
from tests.support import oracle
from tests.support.cases import GPU
from tests.support.decoders import batch, step
from tests.support.vision_language import FAMILIES, picture_batch, with_vision
from tests.support.watching import watching_attention
from tests.sweeps import transformers_parallel as sweep
from tests.transformers.test_parallel import TEXT

SAMPLE = {
    "gpt2": "matches",  # learned positions
    "opt": "matches",  # positions that skip padding
    "roberta": "matches",  # positions from the pad token
    "stablelm": "matches",  # layers that pass no keywords on
    "deepseek_v3": "matches",  # latent attention, and experts
    "gemma4_text": "matches",  # layers that share keys
    "modernbert": "matches",  # a window on both sides
    "bloom": "outside transformers' attention interface",
    "lfm2_moe": "layers of the type 'conv'",
    "mobilebert": "depends on more than its own id",
    "whisper": "the decoder of an encoder-decoder",
    "mllama": "its head isn't apart",
}


@pytest.mark.parametrize("family", SAMPLE)
def test_a_sample_of_the_sweep(ranks, family):
    verdict, reason = ranks(2).run(sweep.judge, family)[0]
    assert verdict == SAMPLE[family] or (verdict == "refused" and SAMPLE[family] in reason)


def tiny(family, head=transformers.AutoModelForCausalLM, **settings):
    shape = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    shape |= {"num_key_value_heads": 2} if family in ("stablelm", "starcoder2") else {}
    shape |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "initializer_range": 0.15}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **shape | settings)
    return head.from_config(config, attn_implementation="eager").eval()


def phi3(**settings):
    return tiny("phi3", intermediate_size=16, **settings)


def assert_same_step(results, expected):
    for found in results:
        torch.testing.assert_close(found[:2], expected[:2], rtol=0, atol=2e-5)
    assert oracle.relative_error(sum(x[2] for x in results) / len(results), expected[2]) < 2e-5


def step_on_a_gpu(family, dtype, config=None):
    model = tiny(family, hidden_size=256, initializer_range=0.05).to("cuda", dtype)
    given, real = batch("padded", 300)
    if config:
        ringlet.enable_parallelism(model, config)
    given = {name: x.cuda() if torch.is_tensor(x) else x for name, x in given.items()}
    with watching_attention() as plans:
        results = [x.cpu() for x in step(model, given, real.cuda())]
    return results, {plan.backend.name for plan in plans}


@GPU
@pytest.mark.parametrize(("family", "config"), [("gpt2", Config(2)), ("stablelm", Config(1, 2))])
def test_the_trial_allows_for_a_gpus_rounding(ranks, family, config):
    exact, plain = (step_on_a_gpu(family, dtype)[0] for dtype in (torch.float32, torch.bfloat16))
    results = ranks(2, "cuda").run(step_on_a_gpu, family, torch.bfloat16, config)
    (first, backends), (second, _) = results
    assert backends == {"hopper"}
    oracle.assert_accurate(first[0], exact[0].double(), plain[0])
    oracle.assert_accurate((first[2].float() + second[2]) / 2, exact[2].double(), plain[2])


def step_with_images(family, kind, config=None):
    model = with_vision(family)
    if config:
        ringlet.enable_parallelism(model, config)
        model.gradient_checkpointing_enable()
    tokens = []
    model.lm_head.register_forward_pre_hook(lambda _, args: tokens.append(args[0].shape[1]))
    return *step(model.train(), *picture_batch(family, kind)), tokens[-1]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("kind", "config"), [("plain", Config(2, 2)), ("padded", Config(1, 4))])
def test_the_language_model_behind_a_vision_tower(ranks, family, kind, config):
    """Each image's tokens lie on several ranks. The gradient covers the tower too."""
    results = ranks(4).run(step_with_images, family, kind, config)
    assert_same_step(results, expected := step_with_images(family, kind))
    assert sum(x[3] for x in results) == expected[3]


def misuse_with_images():
    model, (given, _) = with_vision("gemma3"), picture_batch("gemma3", "padded")
    with pytest.raises(ringlet.UnsupportedError, match="it takes images"):
        ringlet.enable_parallelism(model, ringlet.ParallelConfig(Config(2), shard_kv_cache=True))
    expected = model.generate(**given | {"use_cache": True}, max_new_tokens=2)
    ringlet.enable_parallelism(model, Config(2))
    for name in ("pixel_values", "attention_mask"):
        with pytest.raises(ValueError, match="Ranks were given different"):
            model(**given | {name: given[name].roll(dist.get_rank(), -1)})
    with pytest.warns(UserWarning, match="runs whole on every rank"):
        return model.generate(**given | {"use_cache": True}, max_new_tokens=2).equal(expected)


def test_other_images_or_padding_on_one_rank_are_noticed_and_generate_runs_whole(ranks):
    assert all(ranks(2).run(misuse_with_images))


def step_of_a_classifier(config=None):
    """Its pooler reads the first token, through an adapter and a hook."""
    model = tiny("bert", transformers.AutoModelForSequenceClassification, intermediate_size=16)
    lora = peft.LoraConfig(target_modules=["dense"], init_lora_weights=False)
    model, (given, _) = peft.get_peft_model(model, lora), batch("padded")
    model.bert.pooler.register_forward_pre_hook(lambda _, args: args[0].flip(1))
    if config:
        ringlet.enable_parallelism(model, config)
    loss, logits = model(**given, labels=torch.tensor([0, 1]), return_dict=False)
    gradients = torch.autograd.grad(loss, [x for x in model.parameters() if x.requires_grad])
    pooled = model.bert(**given, return_dict=False)[1].detach()
    return (logits.detach(), pooled), loss.detach(), torch.cat([x.flatten() for x in gradients])


def test_a_pooler_sees_the_whole_sequence(ranks):
    assert_same_step(ranks(2).run(step_of_a_classifier, Config(2)), step_of_a_classifier())


def tiny_modernbert(head):
    settings = {"intermediate_size": 16, "local_attention": 8, "cls_token_id": 1, "sep_token_id": 2}
    return tiny("modernbert", head, classifier_pooling="mean", **settings)


def steps_of_modernbert(config=None):
    heads = transformers.AutoModelForMaskedLM, transformers.AutoModelForSequenceClassification
    filling, sorting = map(tiny_modernbert, heads)
    for model in (filling, sorting) if config else ():
        ringlet.enable_parallelism(model, config)
    given, real = batch("padded")
    del given["use_cache"]
    return step(filling.train(), given, real), sorting(**given).logits.detach()


@pytest.mark.parametrize("config", [Config(2, 2), Config(4)], ids=str)
def test_modernbert(ranks, config):
    expected, classes = steps_of_modernbert()
    steps, found = zip(*ranks(4).run(steps_of_modernbert, config), strict=True)
    assert_same_step(steps, expected)
    torch.testing.assert_close(found, (classes,) * 4, rtol=0, atol=2e-5)


@torch.no_grad()
def pretrained_on_text(name, config=None):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    given = tokenizer([TEXT, TEXT[:90]], padding=True, return_tensors="pt")
    model = transformers.AutoModel.from_pretrained(name, attn_implementation="eager")
    if config:
        ringlet.enable_parallelism(model, config)
    with watching_attention() as plans:
        hidden = model(**given).last_hidden_state[given["attention_mask"].bool()]
    return hidden, {plan.mesh.size for plan in plans}


def test_a_pretrained_encoder_on_real_text(ranks):
    name = "intfloat/e5-small-v2"
    expected, _ = pretrained_on_text(name)
    for found, sizes in ranks(2).run(pretrained_on_text, name, Config(2)):
        assert sizes == {2} and oracle.relative_error(found, expected) < 1e-5


class Mixing(nn.Module):
    """Round a layer's MLP. Its gate starts shut, as an adapter's does."""

    def __init__(self, mlp, mix):
        super().__init__()
        self.mlp, self.mix, self.gate = mlp, mix, nn.Parameter(torch.zeros(()))

    def forward(self, x):
        return self.mlp(x) + self.gate * self.mix(x)


MIXES = {
    "a shift": lambda x: x.roll(1, 1),
    "a faint mean": lambda x: 1e-6 * x.mean(1, keepdim=True),
    "a mean without a gradient": lambda x: x.detach().mean(1, keepdim=True),
    "a scale by the length": lambda x: x * 10 * x.shape[1],
    "positions that count only later": lambda x: x * (torch.arange(x.shape[1])[:, None] // 8192),
}


@pytest.mark.parametrize("mix", MIXES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_layer_that_mixes_or_numbers_tokens_is_refused_and_left_alone(mix, dtype):
    model = phi3().train()
    model.model.layers[1].mlp = Mixing(model.model.layers[1].mlp, MIXES[mix])
    model.to(dtype)
    weights, generator = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    with pytest.raises(ringlet.UnsupportedError, match="Phi3ForCausalLM, which Ringlet can't"):
        ringlet.enable_parallelism(model, Config())
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    assert model.config._attn_implementation == "eager" and torch.get_rng_state().equal(generator)
    assert all(x.training and not x._forward_hooks for x in model.modules())


def test_falcon_whose_head_passes_no_keywords_is_served_unless_it_has_alibi(ranks):
    if not hasattr(transformers.models.falcon.modeling_falcon, "ALL_ATTENTION_FUNCTIONS"):
        pytest.skip("this version's Falcon has its own attention")
    assert ranks(2).run(sweep.judge, "falcon")[0][0] == "matches"
    with pytest.raises(ringlet.UnsupportedError, match="can't shard"):
        ringlet.enable_parallelism(tiny("falcon", alibi=True), Config())


def test_a_model_without_weights_is_told_to_load_them():
    with pytest.raises(ringlet.UnsupportedError, match="Load them on every rank first"):
        ringlet.enable_parallelism(phi3().to("meta"), Config())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_trial_approves_in_16_bits(dtype):
    model = phi3().to(dtype)
    ringlet.enable_parallelism(model, ringlet.ParallelConfig(Config(), shard_kv_cache=True))
    assert model._ringlet_parallelism.head is not None


def test_positions_that_matter_little_are_still_told_apart_in_16_bits():
    model = tiny("opt")
    model.model.decoder.embed_positions.weight.data *= 0.02
    assert try_stack(model.bfloat16()).numbering is numbering.without_padding


def steps_of_long_rope(config=None):
    """Only one rank holds a position beyond 20, where the angles change."""
    factors = {"short_factor": [1.0] * 4, "long_factor": [3.0] * 4}
    rope = {"rope_type": "longrope", "rope_theta": 100.0, **factors}
    model = phi3(rope_parameters=rope, original_max_position_embeddings=20)
    if config:
        ringlet.enable_parallelism(model, config)
    return step(model, *batch("plain"))


def test_angles_that_follow_the_whole_length(ranks):
    assert_same_step(ranks(2).run(steps_of_long_rope, Config(1, 2)), steps_of_long_rope())


def other_calls(family, config=None):
    model, (given, _) = tiny(family), batch("padded")
    ids, mask = given["input_ids"], given["attention_mask"].flip(1).sort(1).values
    if config:
        ringlet.enable_parallelism(model, ringlet.ParallelConfig(config, shard_kv_cache=True))
    compiled = torch.compile(model, backend="aot_eager") if config else model
    with torch.no_grad():
        cache = transformers.DynamicCache()
        model(ids[:, :-1], attention_mask=mask[:, :-1], past_key_values=cache)
        dense = torch.ones(1, 1, 23, 23).tril().triu(-4).log()
        return [
            model(ids[:, -1:], attention_mask=mask, past_key_values=cache).logits,
            model(ids, attention_mask=dense, position_ids=torch.arange(23)[None]).logits,
            compiled(ids, labels=ids).loss,
        ]


@pytest.mark.parametrize("family", ["opt", "stablelm"])
def test_a_cache_a_dense_mask_and_the_compiler(ranks, family):
    for found in ranks(2).run(other_calls, family, Config(2)):
        torch.testing.assert_close(found, other_calls(family), rtol=0, atol=2e-5)


def misuse():
    ids = batch("plain")[0]["input_ids"]
    ringlet.enable_parallelism(model := tiny("starcoder2", residual_dropout=0.1).train(), Config(2))
    with pytest.raises(ringlet.UnsupportedError, match="Set its dropout rates to 0"):
        model(ids)
    losses = [model.eval()(ids, labels=ids).loss]
    ringlet.enable_parallelism(model := tiny("starcoder2").train(), Config(2))
    losses.append(model(ids, labels=ids).loss)

    ringlet.enable_parallelism(model := tiny("bert", transformers.AutoModel), Config(2))
    with pytest.raises(ringlet.UnsupportedError, match="encoder_hidden_states is given"):
        model(ids, encoder_hidden_states=torch.ones(2, 23, 32))
    with pytest.raises(ValueError, match=r"token_type_ids has shape \[2, 4\]"):
        model(ids, token_type_ids=ids[:, :4] % 2)
    with pytest.raises(ringlet.UnsupportedError, match="is_causal is True"):
        model(ids, is_causal=True)
    return [x.item() for x in losses], model(ids, token_type_ids=ids % 2)[0].detach()


def test_what_no_trial_covers_is_refused_and_the_advice_works(ranks):
    ids = batch("plain")[0]["input_ids"]
    loss = tiny("starcoder2")(ids, labels=ids).loss.item()
    expected = tiny("bert", transformers.AutoModel)(ids, token_type_ids=ids % 2)[0]
    for losses, hidden in ranks(2).run(misuse):
        assert losses == pytest.approx([loss] * 2, abs=1e-5)
        torch.testing.assert_close(hidden, expected, rtol=0, atol=2e-5)
