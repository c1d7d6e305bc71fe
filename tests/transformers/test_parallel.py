"""Decoders on real ranks, against transformers' own attention in one process."""

import functools
import tempfile

import peft
import pytest
import torch
import torch.distributed as dist
import transformers

import ringlet
from ringlet import ContextParallelConfig as Config
from ringlet.transformers.visibility import FAMILIES
from tests.support import oracle
from tests.support.decoders import batch, decoder, require, step

STRATEGIES = {"ring 2": Config(2, 1), "Ulysses 2": Config(1, 2), "2 x 2": Config(2, 2)}
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = (  # from the United States' Declaration of Independence
    "We hold these truths to be self-evident, that all men are created equal, that they are "
    "endowed by their Creator with certain unalienable Rights, that among these are Life, Liberty "
    "and the pursuit of Happiness. That to secure these rights, Governments are instituted among "
    "Men, deriving their just powers from the consent of the governed."
)


def parallel_steps(family, config):
    model, seen = decoder(family), set()
    ringlet.enable_parallelism(model, config)
    model.gradient_checkpointing_enable()
    model.train()
    model.lm_head.register_forward_hook(
        lambda _, __, logits: seen.add(logits.shape[1]) if logits.requires_grad else None
    )
    return [step(model, *batch(kind)) for kind in ("plain", "padded", "packed")], seen


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("family", FAMILIES)
def test_logits_loss_and_averaged_gradients(ranks, family, strategy):
    config, model = STRATEGIES[strategy], decoder(family)
    size = config.ring_degree * config.ulysses_degree
    by_rank, tokens = zip(*ranks(size).run(parallel_steps, family, config), strict=True)
    assert sum(count for [count] in tokens) == 23  # No rank computed another's logits to train.
    for kind, *results in zip(("plain", "padded", "packed"), *by_rank, strict=True):
        require(family, kind)
        logits, loss, gradients = step(model, *batch(kind))
        for result in results:
            torch.testing.assert_close(result[:2], (logits, loss), rtol=0, atol=1e-5)
        assert oracle.relative_error(sum(x[2] for x in results) / size, gradients) < 1e-5


@functools.cache
def real_text():
    """One row is padded on the left, and one on the right."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM)
    ids = torch.tensor(tokenizer(TEXT).input_ids[:62]).view(2, 31)
    real = torch.ones_like(ids, dtype=torch.bool)
    real[0, :12] = real[1, -7:] = False
    ids = torch.stack([ids[0].roll(12), ids[1]]).where(real, tokenizer.pad_token_id)
    return {"input_ids": ids, "attention_mask": real.long()}, real


def smollm():
    return transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)


def parallel_smollm_step(given, real, config, expected_gradients):
    """Rank 0 returns the gradient's error. Half a gigabyte would take seconds through a pipe."""
    model = smollm()
    ringlet.enable_parallelism(model, config)
    logits, loss, gradients = step(model, given, real)
    dist.reduce(gradients, 0)
    if dist.get_rank():
        return logits, loss, None
    expected = torch.load(expected_gradients, mmap=True)
    return logits, loss, oracle.relative_error(gradients.div_(dist.get_world_size()), expected)


def test_pretrained_smollm2_on_real_text(ranks):
    logits, loss, gradients = step(smollm(), *real_text())
    assert loss < 5  # It knows English.
    with tempfile.NamedTemporaryFile() as file:
        torch.save(gradients, file.name)
        for size, config in [(2, Config(2, 1)), (2, Config(1, 2)), (3, Config(3, 1))]:
            results = ranks(size).run(parallel_smollm_step, *real_text(), config, file.name)
            for result in results:
                assert oracle.relative_error(result[0], logits) < 1e-5
                torch.testing.assert_close(result[1], loss, rtol=0, atol=1e-5)
            assert results[0][2] < 1e-4  # through 30 layers


def other_calls(config=None):
    model, (given, _) = decoder("llama"), batch("padded")
    ids, lower = given["input_ids"], torch.ones(1, 1, 23, 23).tril()
    classifier = decoder("llama", head=transformers.AutoModelForSequenceClassification)
    adapted = peft.get_peft_model(decoder("llama"), peft.LoraConfig(init_lora_weights=False))
    for each in (model, classifier, adapted) if config else ():
        ringlet.enable_parallelism(each, config)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager") if config else model
    with torch.no_grad():
        return [
            model(ids, logits_to_keep=2).logits,
            model(inputs_embeds=model.model.embed_tokens(ids), return_dict=False)[0],
            model(ids, output_hidden_states=True).hidden_states,
            model(ids, (lower * lower.flip(2).clamp(min=torch.eye(23))).log()).logits,
            model(ids, labels=ids, num_items_in_batch=100, return_dict=False)[0],
            model(ids[:, :3], labels=ids[:, :3]).loss,  # too short to share
            model.generate(ids, max_new_tokens=3),
            model.generate(ids, max_new_tokens=3, use_cache=False),
            classifier(ids).logits,
            adapted(ids, labels=ids).loss,
            compiled(ids, labels=ids).loss,
        ]


def test_other_calls_and_heads(ranks):
    expected = other_calls()
    for results in ranks(2).run(other_calls, Config(2)):
        torch.testing.assert_close(results, expected, rtol=0, atol=1e-5)


def verify_and_misuse(config):
    model, (given, _) = decoder("mixtral").train(), batch("packed")
    ringlet.enable_parallelism(model, config)
    difference = ringlet.verify(model, given["input_ids"], position_ids=given["position_ids"])
    assert model.training and model(**given, labels=given["input_ids"]).logits is None
    given["input_ids"][1, 5] += dist.get_rank()
    with pytest.raises(ValueError, match="Ranks were given different input_ids"):
        model(**given)
    with pytest.raises(ValueError, match=r"attention_mask has shape \[2, 4\]"):
        model(**given, attention_mask=torch.ones(2, 4))
    ringlet.disable_parallelism(model)
    assert model.config._attn_implementation == "eager" and not model._forward_pre_hooks
    return difference


def test_verify_and_bad_input(ranks):
    for difference in ranks(2).run(verify_and_misuse, Config(2)):
        assert difference and difference.relative > 0


def test_a_model_that_is_not_known_is_refused_and_left_alone():
    model = transformers.GPT2Model(transformers.GPT2Config(n_layer=1, n_embd=12, vocab_size=10))
    with pytest.raises(ringlet.UnsupportedError, match="GPT2Model, which Ringlet can't shard"):
        ringlet.enable_parallelism(model, Config())
    assert model.config._attn_implementation == "sdpa" and not model._forward_pre_hooks
