"""Whatever a model does with masks and attention, `attn_implementation="ringlet"` equals eager."""

import copy
import json
import re
import warnings

import pytest
import torch
import transformers
from torch import nn
from transformers.masking_utils import create_causal_mask
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama import modeling_llama
from transformers.models.llama.modeling_llama import eager_attention_forward

import ringlet
from tests.support.commands import python
from tests.support.decoders import batch, decoder
from tests.sweeps import tiny_transformers as tiny

SAMPLE = {
    "bloom": "own attention",
    "mpnet": "own attention",
    "mpt": "own attention",
    "git": "matches",  # looks its attention's class up by name
    "umt5": "matches",  # a position bias, and cross-attention
    "pegasus_x": "matches",  # a causal layer whose `is_causal` is False
    "phi4_multimodal_vision": "matches",  # and the reverse
    "splinter": "matches",  # no `is_causal` at all
    "doge": "matches",  # edits the mask
    "gemma4_text": "matches",  # tests for "sdpa" by name
    "inkling2_text": "matches",  # sinks for each token
}


def test_a_sample_of_the_sweep():
    sample = {name: verdict for name, verdict in SAMPLE.items() if name in tiny.FAMILIES}
    done = python("-m", "tests.sweeps.transformers_families", *sample)
    assert dict(re.findall(r"^(\w+) +([a-zA-Z ]+?) +\d+\.\d s", done.stdout, re.M)) == sample
    assert done.returncode == 0


def test_a_model_that_ringlet_cannot_reach_says_so(tmp_path):
    config = transformers.BloomConfig(vocab_size=50, hidden_size=16, n_layer=1, n_head=2)
    eager = tiny.build(transformers.BloomModel, config, "eager")
    eager.save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="BloomModel .* runs its own attention, not Ringlet's"):
        ours = transformers.AutoModel.from_pretrained(tmp_path, attn_implementation="ringlet")
    assert_same(ours, eager)
    with pytest.raises(ringlet.UnsupportedError, match="BloomModel, which doesn't use"):
        ringlet.set_attention_backend(eager, "reference")


class Layer(nn.Module):
    """It has no `is_causal`, as eager attention needs none."""

    num_key_value_groups = 1

    def __init__(self, config):
        super().__init__()
        self.config = config

    def forward(self, x, mask):
        attend = ALL_ATTENTION_FUNCTIONS.get_interface(
            self.config._attn_implementation, eager_attention_forward
        )
        return attend(self, x, x, x, mask, scaling=0.5, dropout=0.5)[0].transpose(1, 2)


class OwnAttention(Layer):
    def forward(self, x, mask):
        return super().forward(x, mask) + (x @ x.mT + mask).softmax(-1) @ x


class EditsInPlace(Layer):
    def forward(self, x, mask):
        mask[..., 5:, 2] -= 3
        return super().forward(x, mask)


class DropsTheMask(Layer):
    def forward(self, x, mask):
        return super().forward(x, None)


def relu_eager(module, query, key, value, mask, **others):
    return ((query @ key.mT + mask).relu() @ value).transpose(1, 2), None


def eager_with_keyword(module, query, key, value, mask, **others):
    return eager_attention_forward(
        module, query, key, value, mask + others.get("slope", 0), 8**-0.5
    )


def eager_with_attribute(module, query, key, value, mask, **others):
    return eager_attention_forward(module, query, key, value, mask + module.slope, 8**-0.5)


class NoSoftmax(Layer):
    def forward(self, x, mask):
        attend = ALL_ATTENTION_FUNCTIONS.get_interface(self.config._attn_implementation, relu_eager)
        return attend(self, x, x, x, mask)[0]


class UnknownKeyword(Layer):
    def forward(self, x, mask):
        name = self.config._attn_implementation
        attend = ALL_ATTENTION_FUNCTIONS.get_interface(name, eager_with_keyword)
        return attend(self, x, x, x, mask, slope=torch.arange(x.shape[2]))[0]


class UnknownAttribute(Layer):
    slope = torch.arange(23)

    def forward(self, x, mask):
        name = self.config._attn_implementation
        attend = ALL_ATTENTION_FUNCTIONS.get_interface(name, eager_with_attribute)
        return attend(self, x, x, x, mask)[0]


class ListsNames(Layer):
    def forward(self, x, mask):
        if self.config._attn_implementation in ("eager", "sdpa"):
            mask = mask + torch.arange(x.shape[2])
        return super().forward(x, mask)


class Custom(transformers.PreTrainedModel):
    config_class = transformers.LlamaConfig  # Its `model_type` says nothing of its code.

    def __init__(self, config, layer):
        super().__init__(config)
        self.embed, self.layer = nn.Embedding(50, 16), layer(config)
        self.post_init()

    def forward(self, input_ids, attention_mask=None, **others):
        x = self.embed(input_ids)
        mask = create_causal_mask(self.config, x, attention_mask, None)
        return (self.layer(x.unflatten(2, (2, 8)).transpose(1, 2), mask),)


def custom(layer, attention):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(initializer_range=1.0, attn_implementation=attention)
    return Custom(config, layer).eval()


def assert_same(ours, eager):
    given, real = batch("plain")
    real[1, -9:] = False
    for mask in (None, real.long()):
        with torch.inference_mode():
            outputs = [model(**given, attention_mask=mask)[0] for model in (ours, eager)]
        torch.testing.assert_close(*outputs, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("layer", [Layer, OwnAttention, EditsInPlace, DropsTheMask])
def test_a_users_model_gets_eagers_masks(layer, plans):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        built, switched = custom(layer, "ringlet"), custom(layer, "eager")
        ringlet.set_attention_backend(switched, "reference")
    for ours in (built, switched, copy.deepcopy(built)):
        plans.clear()
        assert_same(ours, custom(layer, "eager"))
        # An unpadded batch still reaches kernels that can't read a dense mask.
        assert ("mask" in plans[0].problem.features) == (layer is EditsInPlace)


@pytest.mark.parametrize("layer", [NoSoftmax, UnknownKeyword, UnknownAttribute, ListsNames])
def test_attention_that_is_not_ringlets_is_left_to_the_model(layer):
    with pytest.warns(UserWarning, match=f"{layer.__name__} .* runs eager attention"):
        ours = custom(layer, "ringlet")
    eager = custom(layer, "eager")
    for switch in (
        lambda: eager.set_attn_implementation("ringlet"),
        lambda: ringlet.set_attention_backend(eager, "reference"),
    ):
        with pytest.raises(ringlet.UnsupportedError, match=f"whose {layer.__name__} .*'eager'"):
            switch()
        assert eager.config._attn_implementation == "eager"
    assert_same(ours, eager)


def test_a_layer_put_into_a_known_model_is_reviewed_too(plans):
    class Biased(modeling_llama.LlamaAttention):
        def forward(self, *args, attention_mask, **kwargs):
            if attention_mask is not None:
                attention_mask = attention_mask + torch.arange(attention_mask.shape[-1])
            return super().forward(*args, attention_mask=attention_mask, **kwargs)

    ours, eager = decoder("llama"), decoder("llama")
    for model in (ours, eager):
        model.model.layers[1].self_attn.__class__ = Biased
    ours.set_attn_implementation("ringlet")
    assert_same(ours, eager)
    assert plans


def test_a_subclass_with_its_own_head_keeps_the_fast_masks(plans, tmp_path):
    class Pooled(transformers.LlamaModel):
        def forward(self, input_ids, attention_mask, **others):
            return super().forward(input_ids, attention_mask)[0] * attention_mask[..., None]

    config = decoder("llama").config
    Pooled._from_config(config, attn_implementation="ringlet")(**batch("padded")[0])
    assert plans and all("mask" not in plan.problem.features for plan in plans)
    config.save_pretrained(tmp_path)
    assert "ringlet" not in json.dumps(config.to_dict()) + (tmp_path / "config.json").read_text()


def test_a_position_bias_has_its_gradient():
    config = next(iter(tiny.tiny_configs("t5", transformers.T5Model)))()
    (given, _), gradients = batch("padded"), []
    for attention in ("eager", "ringlet"):
        model = tiny.build(transformers.T5Model, config, attention)
        model(**given, decoder_input_ids=given["input_ids"][:, :5])[0][..., 0].sum().backward()
        gradients.append([x.grad for name, x in model.named_parameters() if "_bias" in name])
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-5)


def test_a_position_bias_with_packed_documents_is_refused():
    config = next(iter(tiny.tiny_configs("t5", transformers.T5EncoderModel)))()
    ours, eager = (tiny.build(transformers.T5EncoderModel, config, x) for x in ("ringlet", "eager"))
    with pytest.raises(ringlet.UnsupportedError, match="Leave out cu_seq_lens_q, and pad"):
        ours(torch.arange(6)[None], cu_seq_lens_q=torch.tensor([0, 2, 6], dtype=torch.int32))
    assert_same(ours, eager)


def test_a_users_model_compiles_whole():
    ours = torch.compile(custom(OwnAttention, "ringlet"), backend="eager", fullgraph=True)
    ids = batch("plain")[0]["input_ids"]
    torch.testing.assert_close(ours(ids), custom(OwnAttention, "eager")(ids))
