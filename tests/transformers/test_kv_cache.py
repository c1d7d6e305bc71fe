"""With `shard_kv_cache`, `generate` gives one process's tokens from a share of the cache."""

import copy

import pytest
import torch
import torch.distributed as dist
import transformers

import ringlet
from ringlet import ContextParallelConfig as Config
from tests.support import oracle
from tests.support.cases import GPU
from tests.support.decoders import batch, decoder
from tests.support.flux import tiny_pipeline
from tests.transformers.test_parallel import SMOLLM, smollm

FULL = {"return_dict_in_generate": True, "output_logits": True, "eos_token_id": None}


def with_sharded_cache(model, config):
    if config:
        ringlet.enable_parallelism(model, ringlet.ParallelConfig(config, shard_kv_cache=True))
    return model


def cache_of(output):
    return output["cache" if "cache" in output else "past_key_values"]


def left_padded(*lengths):
    ids = torch.randint(3, 50, (len(lengths), max(lengths)), generator=torch.Generator())
    mask = torch.arange(max(lengths)) >= max(lengths) - torch.tensor(lengths)[:, None]
    return {"input_ids": ids * mask, "attention_mask": mask.long()}


def converse(family, lengths, config=None, device="cpu", dtype=torch.float32, **options):
    """Two turns on one cache: the tokens and the logits of both."""
    model = with_sharded_cache(decoder(family).to(device, dtype), config)
    model.config.output_router_logits = False  # transformers' own can't pad and generate with it.
    given, options = left_padded(*lengths), FULL | {"max_new_tokens": 6} | options
    given = {name: x.to(device) for name, x in given.items()}
    torch.manual_seed(dist.get_rank() if config else 0)
    first = model.generate(**given, **options)
    if "num_beams" in options:  # Their cache has a row for each beam.
        return first.sequences, torch.stack(first.logits)
    reply = given["input_ids"][-1:].expand(len(lengths), -1).repeat(1, 9)[:, :9]
    ids = torch.cat([first.sequences, reply], 1)
    mask = torch.ones_like(ids)
    mask[:, : max(lengths)] = given["attention_mask"]
    second = model.generate(ids, attention_mask=mask, past_key_values=cache_of(first), **options)
    return second.sequences.cpu(), torch.stack([*first.logits, *second.logits]).cpu()


def assert_same_turns(ranks, config, *arguments, **options):
    tokens, logits = converse(*arguments, **options)
    pool = ranks(config.ring_degree * config.ulysses_degree)
    for found in pool.run(converse, *arguments, config, **options):
        assert found[0].equal(tokens)
        torch.testing.assert_close(found[1], logits, rtol=0, atol=2e-5)


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("llama", Config(2, 2)),
        ("mistral", Config(4)),  # a window
        ("gemma2", Config(1, 2)),  # a window in every other layer, and a soft cap
        ("gpt_oss", Config(2)),  # sinks
        ("qwen3", Config(2, rotate_method="allgather")),  # RoPE that follows the length
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
@pytest.mark.parametrize("lengths", [(1, 3, 9), (13,), (1,)], ids=str)
def test_each_steps_logits_match_even_if_a_ranks_cache_is_empty(ranks, family, config, lengths):
    assert_same_turns(ranks, config, family, lengths)


@pytest.mark.parametrize(
    "options",
    [{"num_beams": 3}, {"do_sample": True}, {"prompt_lookup_num_tokens": 3}],
    ids=lambda x: next(iter(x)),
)
def test_ranks_with_other_seeds_take_the_first_ones_tokens(ranks, options):
    lengths = (11,) if "prompt_lookup_num_tokens" in options else (4, 11)
    assert_same_turns(ranks, Config(2), "qwen2", lengths, **options)


def stop_early(config=None):
    model = with_sharded_cache(decoder("llama"), config)
    torch.manual_seed(dist.get_rank() if config else 0)
    options = {"do_sample": True, "max_new_tokens": 40, "eos_token_id": [*range(3, 13)]}
    return model.generate(**left_padded(9), **options), torch.rand(())


def test_ranks_stop_together_and_keep_their_own_generators(ranks):
    (tokens, draw), (first, second) = stop_early(), ranks(2).run(stop_early, Config(2))
    assert tokens.shape[1] < 40 and first[0].equal(tokens) and second[0].equal(tokens)
    assert first[1] == draw and second[1] == torch.rand(
        (), generator=torch.Generator().manual_seed(1)
    )


def continue_the_manual(config=None):
    from pydoc_data.topics import topics

    ids = transformers.AutoTokenizer.from_pretrained(SMOLLM)(topics["objects"]).input_ids[:70]
    model = with_sharded_cache(smollm(), config)
    output = model.generate(torch.tensor([ids]), max_new_tokens=6, do_sample=False, **FULL)
    held = [x for layer in cache_of(output).layers for x in (layer.keys, layer.values)]
    return output.sequences, sum(x.untyped_storage().nbytes() for x in held)


def test_pretrained_smollm2_from_a_share_of_the_cache(ranks, much_memory):
    expected, whole = continue_the_manual()
    for tokens, held in ranks(4).run(continue_the_manual, Config(2, 2)):
        assert tokens.equal(expected) and held <= 0.3 * whole


def by_hand(config=None):
    """Forwards with a cache: a copied prompt, cropping, hidden states and gradients."""
    model, ids = with_sharded_cache(decoder("qwen2"), config), batch("plain")[0]["input_ids"]
    cache, lengths = transformers.DynamicCache(), []
    model.lm_head.register_forward_pre_hook(lambda _, args: lengths.append(args[0].shape[1]))
    with torch.no_grad():
        results = [model(ids[:, :4], past_key_values=cache, logits_to_keep=3).logits]
        output = model(
            ids[:, 4:20], past_key_values=copy.deepcopy(cache), output_hidden_states=True
        )
        cache.crop(-1)
        results += [
            output.logits,
            *output.hidden_states,
            model(ids[:, 9:], past_key_values=cache)[0],
        ]
    prompt = model(ids[:, :20], use_cache=True)
    loss = model(ids[:, 20:], past_key_values=cache_of(prompt), labels=ids[:, 20:]).loss
    loss.backward()
    gradient = torch.cat([x.grad.flatten() for x in model.parameters()])
    return [*results, prompt.logits.detach(), loss.detach()], gradient


def test_a_loop_of_the_users_own(ranks):
    (expected, gradient), results = by_hand(), ranks(2).run(by_hand, Config(2))
    for found, _ in results:
        torch.testing.assert_close(found, expected, rtol=0, atol=2e-5)
    assert oracle.relative_error(sum(x for _, x in results) / 2, gradient.double()) < 1e-5


def refusals():
    model, given = with_sharded_cache(decoder("mistral"), Config(2)), left_padded(9)
    options = {"max_new_tokens": 2, **FULL}
    filled = cache_of(decoder("mistral").generate(**left_padded(4), **options))
    for bad, words in [
        ({"cache_implementation": "static"}, "leave out cache_implementation|Leave out the cache"),
        ({"past_key_values": filled}, "DynamicCache with 5 tokens"),
        ({"max_time": 3}, "Pass max_new_tokens"),
    ]:
        with pytest.raises(ringlet.UnsupportedError, match=words):
            model.generate(**given, **options, **bad)
    with pytest.raises(ValueError, match="different input_ids"):
        model.generate(given["input_ids"] + dist.get_rank(), **options)
    output = model.generate(**given, **options)
    cache, token = cache_of(output), output.sequences[:, -1:]
    with pytest.raises(ringlet.UnsupportedError, match="activate_past_recording"):
        cache.crop(-1)
    with pytest.raises(ValueError, match="1 tokens after the cache's 10"):
        model(token, past_key_values=cache, attention_mask=torch.ones(1, 3))
    cache.activate_past_recording()
    logits = model(token, past_key_values=cache).logits
    cache.crop(-1)
    assert model(token, past_key_values=cache).logits.equal(logits)
    with_sharded_cache(model, Config(1, 2))
    with pytest.raises(ringlet.UnsupportedError, match="other degrees"):
        model(token, past_key_values=cache)
    ringlet.disable_parallelism(model)
    with pytest.raises(ringlet.UnsupportedError, match="start a new cache"):
        model(token, past_key_values=cache)
    assert "generate" not in vars(model)
    return model.generate(**given, **options).sequences.equal(output.sequences)


def test_what_would_go_wrong_is_refused_and_the_advice_works(ranks):
    assert all(ranks(2).run(refusals))
    with pytest.raises(ringlet.UnsupportedError, match="shard_kv_cache is True"):
        ringlet.enable_parallelism(tiny_pipeline(), ringlet.ParallelConfig(shard_kv_cache=True))
    with pytest.raises(TypeError, match="shard_kv_cache is 1"):
        ringlet.ParallelConfig(shard_kv_cache=1)


@GPU
@pytest.mark.parametrize("family", ["llama", "gpt_oss"])
def test_over_nccl(ranks, family):
    """In bf16, rounding could choose another token, so only the prompt's logits are compared."""
    tokens, logits = converse(family, (1, 3, 9))
    for dtype in (torch.float32, torch.bfloat16):
        for found in ranks(2, "cuda").run(converse, family, (1, 3, 9), Config(2), "cuda", dtype):
            if dtype == torch.float32:
                assert found[0].equal(tokens)
                torch.testing.assert_close(found[1], logits, rtol=0, atol=1e-4)
            assert oracle.relative_error(found[1][0], logits[0].double()) < 0.05
