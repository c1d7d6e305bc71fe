"""Plans that users pass, `verify`, and what is refused."""

import copy
import dataclasses

import diffusers
import pytest
import torch
import torch.nn.functional as F
from diffusers.models.attention_processor import AttnProcessor
from diffusers.models.transformers.transformer_flux import FluxAttnProcessor

import ringlet
from ringlet.diffusers import ContextParallelConfig as Config
from ringlet.diffusers import ModelPlan, plan_for
from tests.support import denoisers
from tests.support.cases import noise
from tests.support.denoisers import build, input_for

FLUX, WAN = "FluxTransformer2DModel", "WanTransformer3DModel"


class SelfAttention(torch.nn.Module):
    def forward(self, x):
        heads = x.unflatten(2, (2, -1)).transpose(1, 2)
        out = F.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
        return out.transpose(1, 2).flatten(2)


class OwnModel(diffusers.ModelMixin):
    def __init__(self, extra=torch.nn.Identity):
        super().__init__()
        torch.manual_seed(0)
        parts = {"linear": torch.nn.Linear(8, 8), "attn": SelfAttention(), "extra": extra()}
        self.block = torch.nn.ModuleDict(parts)

    def forward(self, x, centre=False):
        x = self.block.extra(self.block.attn(self.block.linear(x)))
        return x - x.mean(1, keepdim=True) if centre else x


OWN_PLAN = ModelPlan(
    split={"tokens": {"x": 1}}, gather={"tokens": {"return": 1}}, attention={"block.attn": "tokens"}
)


def verify_own_model(config):
    model, x = OwnModel().train(), noise(2, 11, 8)
    ringlet.enable_parallelism(model, config, plan=OWN_PLAN)
    differences = ringlet.verify(model, x), ringlet.verify(model, x, centre=True)
    assert model.training
    with pytest.raises(ValueError, match="tokens has 1 tokens, too few for 2 ranks"):
        model(x[:, :1])
    return model(x).detach(), *differences


def test_verify_passes_a_right_plan_and_reports_a_wrong_one(ranks):
    for out, right, wrong in ranks(2).run(verify_own_model, Config(2)):
        torch.testing.assert_close(out, OwnModel()(noise(2, 11, 8)))
        assert right and right.relative < 1e-6 and "within rounding" in str(right)
        assert not wrong and wrong.relative > 0.01 and "beyond rounding" in str(wrong)


def test_verify_needs_a_parallel_model():
    with pytest.raises(ValueError, match="isn't parallel"):
        ringlet.verify(OwnModel(), noise(2, 11, 8))


class ForgetfulProcessor(FluxAttnProcessor):
    """It doesn't tell the dispatcher that it holds shards."""

    def __call__(
        self,
        attn,
        hidden_states,
        encoder_hidden_states=None,
        attention_mask=None,
        image_rotary_emb=None,
    ):
        stock = FluxAttnProcessor()
        return stock(attn, hidden_states, encoder_hidden_states, attention_mask, image_rotary_emb)


def verify_own_processor(config):
    model = build(FLUX)
    model.set_attn_processor(ForgetfulProcessor())
    plan = dataclasses.replace(plan_for(model), processors=("ForgetfulProcessor",))
    ringlet.enable_parallelism(model, config, plan=plan)
    return ringlet.verify(model, **input_for(FLUX))


def test_a_built_in_plan_can_be_adapted_to_a_processor(ranks):
    assert all(ranks(2).run(verify_own_processor, Config(1, 2)))


def verify_cp_plan(name, config):
    model = build(name)
    model.enable_parallelism(config=config, cp_plan=model._cp_plan)
    inputs = [input_for(name, text, side) for text, side in [(7, 5), (8, 4), (6, 5)]]
    # Its plans don't split ControlNet residuals, or say where a joint mask belongs.
    unplanned = ("controlnet", "joint_attention_kwargs")
    inputs = [{k: x for k, x in given.items() if not k.startswith(unplanned)} for given in inputs]
    if name.startswith("LTX"):
        inputs = [given | {"timestep": torch.ones(2)} for given in inputs]
    return [ringlet.verify(model, **given) for given in inputs]


@pytest.mark.parametrize(
    "name",
    [
        FLUX,
        WAN,
        "QwenImageTransformer2DModel",
        "LTXVideoTransformer3DModel",
        "PAN2Transformer3DModel",
    ],
)
def test_plans_in_diffusers_format(ranks, name):
    if not denoisers.available(name):
        pytest.skip(f"diffusers {diffusers.__version__} doesn't have it")
    for differences in ranks(2).run(verify_cp_plan, name, Config(2)):
        assert all(differences), differences


def test_a_cp_plan_refuses_a_mask_that_it_cannot_place():
    model = build(FLUX)
    ringlet.enable_parallelism(model, Config(), plan=model._cp_plan)
    mask = {"joint_attention_kwargs": {"attention_mask": noise(2, 1, 22, 22)}}
    with pytest.raises(ringlet.UnsupportedError, match="doesn't give their order"):
        model(**input_for(FLUX) | mask)


class OwnForward(diffusers.FluxTransformer2DModel):
    def forward(self, hidden_states):
        return hidden_states


def test_a_forward_that_ringlet_does_not_know_has_no_plan():
    for model in (OwnModel(), OwnForward.from_config(build(FLUX).config)):
        with pytest.raises(ringlet.UnsupportedError, match="which Ringlet has no plan"):
            plan_for(model)


def changed(**fields):
    return dataclasses.replace(OWN_PLAN, **fields)


@pytest.mark.parametrize(
    ("make", "plan", "error", "message"),
    [
        (OwnModel, changed(split={"tokens": {"block.attn:y": 1}}), ValueError, "'block.attn:y'"),
        (OwnModel, changed(gather={}), ValueError, "gathers nothing"),
        (OwnModel, changed(attention={"block.attn": "text"}), ValueError, r"streams \['text'\]"),
        (OwnModel, changed(attention={}), NotImplementedError, "block.attn is a SelfAttention"),
        (OwnModel, {"": 1}, TypeError, "plan is"),
        (lambda: OwnModel(SelfAttention), OWN_PLAN, NotImplementedError, "block.extra is a SelfA"),
        (lambda: OwnModel(lambda: torch.nn.Conv1d(8, 8, 3)), OWN_PLAN, NotImplementedError, "Conv"),
    ],
)
def test_a_plan_that_would_be_wrong_is_refused_and_changes_nothing(make, plan, error, message):
    model = make()
    kinds = [type(module) for module in model.modules()]
    with pytest.raises(error, match=message):
        ringlet.enable_parallelism(model, Config(), plan=plan)
    assert kinds == [type(module) for module in model.modules()]
    assert not any(module._forward_pre_hooks or module._forward_hooks for module in model.modules())


def test_a_processor_that_ringlet_cannot_reach_is_refused():
    model = build("PixArtTransformer2DModel")
    model.set_attn_processor(AttnProcessor())
    ringlet.set_attention_backend(model, "auto")
    with pytest.raises(ringlet.UnsupportedError, match="AttnProcessor didn't call torch's"):
        model(**input_for("PixArtTransformer2DModel"))


def test_an_argument_that_cannot_be_sharded_is_refused():
    model = build("Flux2Transformer2DModel")
    if not plan_for(model).refuse:
        pytest.skip(f"diffusers {diffusers.__version__} doesn't have it")
    ringlet.enable_parallelism(model, Config())
    with pytest.raises(ringlet.UnsupportedError, match="kv_cache_mode is 'extract'"):
        model(**input_for("Flux2Transformer2DModel"), kv_cache_mode="extract")


@torch.no_grad()
def test_padding_survives_a_layer_that_leaves_ringlet_and_a_copy_of_the_model():
    name = "LTXVideoTransformer3DModel"
    model, given = build(name), input_for(name)
    stock = model(**given).sample
    ringlet.set_attention_backend(model, "reference")
    twin = copy.deepcopy(model)
    model.transformer_blocks[0].attn2.set_attention_backend("native")
    for each in (model, twin):
        torch.testing.assert_close(each(**given).sample, stock, rtol=0, atol=1e-5)
