"""Decoders on real ranks, against transformers' own attention in one process."""

import copy
import functools
import pickle
import tempfile
import types

import peft
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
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


def test_pretrained_smollm2_on_real_text(ranks, much_memory):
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


@torch.no_grad()
def compiled_with_hooks(hooks_first):
    """Both hooks mix tokens, so either would be wrong on a shard."""
    model, ids = decoder("llama"), batch("plain")[0]["input_ids"]

    def reverse(_, args, kwargs):
        return args, kwargs | {"input_ids": kwargs["input_ids"].flip(1)}

    def accumulate(_, __, output):
        output.last_hidden_state = output.last_hidden_state.cumsum(1) / ids.shape[1] ** 0.5

    def add_hooks(model):
        model.model.register_forward_pre_hook(reverse, with_kwargs=True)
        model.model.register_forward_hook(accumulate)

    add_hooks(plain := decoder("llama"))
    steps = [add_hooks, lambda model: ringlet.enable_parallelism(model, Config(2))]
    for each in steps if hooks_first else steps[::-1]:
        each(model)
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(ids).logits, plain(ids).logits, rtol=0, atol=1e-5)


@pytest.mark.parametrize("hooks_first", [False, True])
def test_it_compiles_whole_with_a_users_hooks(ranks, hooks_first):
    ranks(2).run(compiled_with_hooks, hooks_first)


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


def shifting_loss(logits, labels, **others):
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


def add_fused_head(model):
    """As TRL and Liger do: a forward that takes the loss from the hidden states."""

    @functools.wraps(type(model).forward)
    def forward(self, labels=None, **given):
        if labels is None:
            return type(self).forward(self, **given)
        logits = F.linear(self.base_model(**given).last_hidden_state, self.lm_head.weight)
        return types.SimpleNamespace(loss=shifting_loss(logits, labels))

    model.forward = types.MethodType(forward, model)
    return model


def steps_with_other_losses(config=None):
    own_loss, own_head = decoder("llama"), decoder("llama")
    for model in (own_loss, own_head) if config else ():
        ringlet.enable_parallelism(model, config)
    own_loss.loss_function = shifting_loss
    return [step(model, *batch("padded")) for model in (own_loss, add_fused_head(own_head))]


def test_a_loss_or_head_that_shifts_the_labels_itself(ranks):
    by_rank = ranks(2).run(steps_with_other_losses, Config(2))
    for expected, *results in zip(steps_with_other_losses(), *by_rank, strict=True):
        for result in results:
            torch.testing.assert_close(result[:2], expected[:2], rtol=0, atol=1e-5)
        assert oracle.relative_error(sum(x[2] for x in results) / 2, expected[2]) < 1e-5


def step_of_a_trainer():
    """Each rank has its own batch, of the same length or not."""
    model, rank = decoder("llama").train(), dist.get_rank()
    ringlet.enable_parallelism(model, Config(2))
    add_fused_head(model)
    rows = batch("plain")[0]["input_ids"]
    for ids in (rows[rank, None], rows[:, rank:]):
        with pytest.raises(ValueError, match=r"ringlet.enable_parallelism\(trainer, config\)"):
            model(input_ids=ids, labels=ids)
    ringlet.disable_parallelism(model)
    return model(input_ids=ids, labels=ids).loss.item(), decoder("llama")(
        ids, labels=ids
    ).loss.item()


def test_a_trainer_that_was_not_made_parallel_is_told_how(ranks):
    for loss, expected in ranks(2).run(step_of_a_trainer):
        assert loss == pytest.approx(expected, abs=1e-5)


def cached_step():
    model, ids, lengths = decoder("llama"), batch("plain")[0]["input_ids"], []
    ringlet.enable_parallelism(model, Config(2))
    model.model.norm.register_forward_pre_hook(lambda _, args: lengths.append(args[0].shape[1]))
    caches = [
        model(ids[:, :-1]).past_key_values,
        model(ids[:, :3]).past_key_values,  # too short to share
        copy.deepcopy(model.model(ids[:, :-1], return_dict=False)[1]),
    ]
    assert lengths == [11, 3, 11] and model(ids, use_cache=False).past_key_values is None
    for cache in caches:
        with pytest.raises(ringlet.UnsupportedError, match="Pass use_cache=True"):
            model(ids[:, -1:], past_key_values=cache)
    with pytest.raises(ringlet.UnsupportedError, match="Pass use_cache=True"):
        model.generate(ids, past_key_values=caches[0], max_new_tokens=1)
    cache = model(ids[:, :-1], use_cache=True).past_key_values
    return model(ids[:, -1:], past_key_values=cache).logits.detach()


def test_a_cache_that_was_not_kept_is_refused_and_the_advice_works(ranks):
    expected = decoder("llama")(batch("plain")[0]["input_ids"]).logits[:, -1:]
    for logits in ranks(2).run(cached_step):
        torch.testing.assert_close(logits, expected, rtol=0, atol=1e-5)


def pickled_models():
    ids, errors = batch("plain")[0]["input_ids"], []
    lora = peft.LoraConfig(lora_dropout=0.1)
    for model in (
        decoder("llama"),
        decoder("llama", head=transformers.AutoModelForSequenceClassification),
        peft.get_peft_model(decoder("llama"), lora).eval(),
    ):
        expected = model(ids).logits
        ringlet.set_attention_backend(model, "reference")
        ringlet.enable_parallelism(model, Config(2))
        errors.append(oracle.relative_error(copy.deepcopy(model)(ids).logits, expected))
        model(ids)
        with pytest.raises(pickle.PicklingError, match=r"call ringlet.disable_parallelism"):
            pickle.dumps(model)
        ringlet.disable_parallelism(model)
        errors.append(
            oracle.relative_error(pickle.loads(pickle.dumps(model))(ids).logits, expected)
        )
    return float(max(errors))


def test_a_parallel_model_is_copied_and_only_one_with_a_backend_is_pickled(ranks):
    assert max(ranks(2).run(pickled_models)) < 1e-5
