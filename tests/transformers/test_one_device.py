"""`attn_implementation="ringlet"`, against transformers' eager attention."""

import subprocess
import sys

import pytest
import torch
import transformers

import ringlet
from ringlet.transformers.visibility import FAMILIES
from tests.support import decoders, oracle
from tests.support.cases import GPU
from tests.support.decoders import batch, decoder, require, step


@pytest.mark.parametrize("kind", ["plain", "padded", "packed"])
@pytest.mark.parametrize("family", FAMILIES)
def test_logits_loss_and_gradients(family, kind, plans):
    require(family, kind)
    logits, loss, gradients = step(decoder(family), *batch(kind))
    ours = step(decoder(family, "ringlet"), *batch(kind))
    torch.testing.assert_close(ours[:2], (logits, loss), rtol=0, atol=1e-5)
    assert oracle.relative_error(ours[2], gradients) < 1e-5
    features = set().union(*(plan.problem.features for plan in plans))
    assert "mask" not in features
    assert ("key_mask" in features, "packed" in features) == (kind == "padded", kind == "packed")


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("family", ["llama", "mistral", "gemma2", "gpt_oss"])
def test_generate(family, cache):
    given, real = batch("plain", 9)
    real[0, :3] = False
    options = {"attention_mask": real.long(), "cache_implementation": cache, "max_new_tokens": 6}
    options |= {"return_dict_in_generate": True, "output_logits": True}
    models = [decoder(family, name) for name in ("eager", "ringlet")]
    for model in models:
        model.config.output_router_logits = False
    expected, ours = (model.generate(given["input_ids"], **options) for model in models)
    assert ours.sequences.equal(expected.sequences)
    torch.testing.assert_close(ours.logits, expected.logits, rtol=0, atol=1e-5)


def test_a_mask_that_hides_nothing_is_left_out_of_the_calls(plans):
    model, ids = decoder("llama", "ringlet"), torch.arange(12).view(2, 6)
    with torch.no_grad():
        masked = model(ids, attention_mask=torch.ones_like(ids)).logits
        assert plans and not any("key_mask" in plan.problem.features for plan in plans)
        torch.testing.assert_close(masked, decoder("llama", "eager")(ids).logits)


def test_the_totals_of_a_flattening_collator_are_honoured():
    documents = [{"input_ids": ids} for ids in ([5, 6, 7], [8, 9, 10, 11])]
    given = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)(documents)
    alone = [decoder("llama")(torch.tensor([x["input_ids"]])).logits for x in documents]
    torch.testing.assert_close(decoder("llama", "ringlet")(**given).logits, torch.cat(alone, 1))


@pytest.mark.parametrize("family", ["bert", "gpt2"])
def test_other_models_get_the_mask_that_torch_would(family):
    settings = {"vocab_size": 50, "hidden_size": 32, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(family, num_hidden_layers=1, **settings)
    model = transformers.AutoModel.from_config(config).eval()
    inputs = [batch(kind)[0] for kind in ("plain", "padded")]
    expected = [model(**given)[0] for given in inputs]
    ringlet.set_attention_backend(model, "reference")
    torch.testing.assert_close([model(**given)[0] for given in inputs], expected)


def test_a_backend_is_one_models_own():
    first, second = decoder("llama"), decoder("llama", "ringlet")
    ringlet.set_attention_backend(first, "hopper")
    with pytest.raises(ringlet.UnsupportedError, match="hopper"):
        first(**batch("plain")[0])
    assert second(**batch("plain")[0]).logits.isfinite().all()


def test_attention_weights_are_refused():
    with pytest.raises(ringlet.UnsupportedError, match="output_attentions"):
        decoder("llama", "ringlet")(**batch("plain")[0], output_attentions=True)


def test_importing_ringlet_first_is_enough_and_imports_no_transformers():
    script = (
        "import sys, ringlet; assert 'transformers' not in sys.modules; import transformers; "
        "assert 'ringlet' in transformers.AttentionInterface()"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


@GPU
@pytest.mark.parametrize("kind", ["padded", "packed"])
@pytest.mark.parametrize("family", ["gemma2", "gpt_oss"])
def test_on_hopper(family, kind, plans, monkeypatch):
    require(family, kind)
    monkeypatch.setitem(decoders.FAMILIES[family], "head_dim", 64)
    given, real = batch(kind, 300)
    given = {name: x.cuda() if torch.is_tensor(x) else x for name, x in given.items()}
    exact = step(decoder(family).cuda(), given, real.cuda())
    model = decoder(family).cuda().bfloat16()
    plain = step(model, given, real.cuda())
    ringlet.set_attention_backend(model, "hopper")
    ours = step(model, given, real.cuda())
    assert plans
    for part in (0, 2):
        allowed = 2 * oracle.relative_error(plain[part], exact[part].double())
        assert oracle.relative_error(ours[part], exact[part].double()) < allowed
