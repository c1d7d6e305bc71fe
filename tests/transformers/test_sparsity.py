"""`sparsity` in a transformers model: prefill is routed, and decoding stays dense."""

import copy

import pytest
import torch
import transformers

import ringlet
from ringlet import ContextParallelConfig as Config
from ringlet import UnsupportedError
from tests.support.decoders import batch, decoder
from tests.support.sparse_models import routed, sparse

TOKENS = 520


@torch.no_grad()
def logits(model, kind="plain"):
    given, real = batch(kind, TOKENS)
    return model(**given).logits[real]


def test_prefill_is_sparse_after_the_first_layers_and_decoding_is_dense():
    model, ids = decoder("llama"), batch("plain", TOKENS)[0]["input_ids"][:1]
    exact = logits(model)
    for layers in (0, 1, 2):
        sparse(model, exact_layers=layers)
        spans = routed(lambda: model.generate(ids, min_new_tokens=3, max_new_tokens=3))
        assert len(spans) == 2 - layers
    approximate = logits(copy.deepcopy(sparse(model)))
    assert (approximate - exact).abs().max() > 1e-2 and approximate.equal(logits(model))
    torch.testing.assert_close(logits(sparse(model, sparsity=0)), exact, rtol=0, atol=1e-5)


def test_an_encoder_is_sparse_and_a_bias_stays_exact(caplog):
    ids, sizes = batch("plain", 200)[0]["input_ids"], {"vocab_size": 50, "num_attention_heads": 2}
    bert = transformers.BertConfig(
        hidden_size=16, intermediate_size=8, num_hidden_layers=3, **sizes
    )
    t5 = transformers.T5Config(vocab_size=50, d_model=16, d_kv=8, d_ff=8, num_layers=3, num_heads=2)
    with torch.no_grad():
        assert len(routed(sparse(transformers.BertModel(bert).eval()), ids)) == 2
        assert not routed(sparse(transformers.T5EncoderModel(t5).eval()), ids)
    assert caplog.text.count("stays exact despite sparsity") == 1


@pytest.mark.parametrize("option", [{"exact_text": True}, {"exact_steps": 0}])
def test_a_denoisers_options_are_refused(option):
    model = decoder("llama")
    with pytest.raises(UnsupportedError, match=f"{next(iter(option))} is .* Leave it out"):
        sparse(model, **option)
    assert model.config._attn_implementation == "eager"


def test_gradients_and_dropout_are_refused():
    model, given = sparse(decoder("llama")), batch("plain", 200)[0]
    with pytest.raises(UnsupportedError, match="again without sparsity"):
        model(**given)
    model.train().model.layers[1].self_attn.attention_dropout = 0.1
    with torch.no_grad():
        with pytest.raises(UnsupportedError, match=r"model.eval\(\)"):
            model(**given)
        assert routed(lambda: model.eval()(**given))
    assert sparse(model, sparsity=0)(**given).logits.requires_grad


def in_parallel(config, kind):
    model = decoder("llama")
    ringlet.enable_parallelism(model, config)
    with pytest.raises(ValueError, match="sparsity"):
        logits(sparse(model, sparsity=torch.distributed.get_rank() / 2))
    return logits(sparse(model), kind)


@pytest.mark.parametrize(
    ("config", "kind"), [(Config(2), "plain"), (Config(1, 2), "padded"), (Config(2), "packed")]
)
def test_a_parallel_decoder_equals_one_process(ranks, config, kind):
    expected = logits(sparse(decoder("llama")), kind)
    for output in ranks(2).run(in_parallel, config, kind):
        torch.testing.assert_close(output, expected, rtol=0, atol=1e-5)
