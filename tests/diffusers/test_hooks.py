"""Users' hooks, processors and adapters are approved by their class or by a trial."""

import copy
import dataclasses

import peft
import pytest
import torch
from diffusers.hooks import HookRegistry, ModelHook
from diffusers.hooks.layerwise_casting import PeftInputAutocastDisableHook
from diffusers.models.transformers import transformer_flux

import ringlet
from ringlet.diffusers import ContextParallelConfig as Config
from ringlet.diffusers import plan_for
from tests.support.caching import has_cache
from tests.support.denoisers import build, input_for
from tests.sweeps import diffusers_features as sweep

FLUX, WAN = "FluxTransformer2DModel", "WanTransformer3DModel"
SD3 = "SD3Transformer2DModel"


def centre(x):
    return x - x.mean(1, keepdim=True)


class After(ModelHook):
    def __init__(self, change, first_step=0):
        super().__init__()
        self.change, self.first_step, self.step = change, first_step, -1

    def post_forward(self, module, output):
        self.step += 1
        return self.change(output) if self.step >= self.first_step else output


class Before(ModelHook):
    def pre_forward(self, module, *args, **kwargs):
        if args:
            return (centre(args[0]), *args[1:]), kwargs
        return args, kwargs | {"hidden_states": centre(kwargs["hidden_states"])}


class Forecast(ModelHook):
    """Every other step adds the last residual. It also logs, which decides nothing."""

    def __init__(self):
        super().__init__()
        self.step, self.residual, self.norms = 0, None, []

    def reuses(self, x):
        self.norms.append(x.norm().item())
        assert x.isfinite().all()
        return self.step % 2 == 0

    def new_forward(self, module, x, *args, **kwargs):
        self.step += 1
        if not (self.reuses(x) and self.residual is not None):
            self.residual = self.fn_ref.original_forward(x, *args, **kwargs) - x
        return x + self.residual


class Threshold(Forecast):
    def reuses(self, x):
        return x.abs().mean().item() < 100


class Reference(ModelHook):
    """It only observes in the first step."""

    mean = None

    def post_forward(self, module, output):
        if self.mean is None:
            self.mean = output.mean(1, keepdim=True)
            return output
        return output - self.mean


class Later(ModelHook):
    step = 0

    def post_forward(self, module, output):
        self.step += 1
        return centre(output) if self.step == 4 else output / 2


class Subclass(PeftInputAutocastDisableHook):
    def post_forward(self, module, output):
        return centre(output)


def model_hook(path, make):
    def add(model):
        registry = HookRegistry.check_if_exists_or_initialize(model.get_submodule(path))
        registry.register_hook(make(), "forecast_cache")
        return lambda: registry.remove_hook("forecast_cache")

    return add


def torch_hook(path, change):
    def add(model):
        return model.get_submodule(path).register_forward_hook(lambda _, __, y: change(y)).remove

    return add


def torch_pre_hook(path):
    def add(model):
        hook = lambda _, args, kwargs: Before().pre_forward(None, *args, **kwargs)  # noqa: E731
        return model.get_submodule(path).register_forward_pre_hook(hook, with_kwargs=True).remove

    return add


def in_place(x):
    x[:, 0] = 0
    return x


RIGHT = {
    "scales": (WAN, model_hook("blocks.0", lambda: After(lambda x: 2 * x))),
    "caches": (WAN, model_hook("blocks.1", Forecast)),
    "scales two streams": (
        FLUX,
        model_hook("transformer_blocks.0", lambda: After(lambda x: (x[0] / 2, x[1].tanh()))),
    ),
    "mixes the whole text": (
        WAN,
        model_hook("condition_embedder.text_embedder", lambda: After(centre)),
    ),
    "mixes the whole input": (WAN, model_hook("", Before)),
    "mixes before the split": (SD3, model_hook("pos_embed", lambda: After(centre))),
    "torch's scales": (FLUX, torch_hook("x_embedder", torch.tanh)),
    "torch's mixes the whole text": (WAN, torch_hook("blocks.0.attn2.to_k", centre)),
    "torch's mixes after the gather": (WAN, torch_hook("proj_out", centre)),
    "torch's mixes the whole input": (FLUX, torch_pre_hook("")),
}
WRONG = {
    "mixes": (WAN, model_hook("blocks.0", lambda: After(centre))),
    "mixes its input": (WAN, model_hook("blocks.1.ffn", Before)),
    "mixes the model's input": (FLUX, model_hook("", Before)),
    "mixes from the last step": (WAN, model_hook("blocks.0", lambda: After(centre, 3))),
    "scales, and later mixes": (WAN, model_hook("blocks.0", Later)),
    "mixes in an embedder": (FLUX, model_hook("x_embedder", lambda: After(centre))),
    "mixes before the gather": (WAN, model_hook("proj_out", lambda: After(centre))),
    "counts": (WAN, model_hook("blocks.0", lambda: After(lambda x: x / x.shape[1]))),
    "writes by position": (WAN, model_hook("blocks.0", lambda: After(in_place))),
    "decides": (WAN, model_hook("blocks.1", Threshold)),
    "remembers a mean": (WAN, model_hook("blocks.0", Reference)),
    "overrides a known class": (WAN, model_hook("blocks.0", Subclass)),
    "torch's mixes": (FLUX, torch_hook("proj_out", centre)),
    "torch's mixes after the split": (SD3, torch_hook("pos_embed", centre)),
    "torch's mixes its input": (WAN, torch_pre_hook("norm_out")),
}


def denoise(model, name, steps=4):
    given, outputs = input_for(name, text=9), []
    for _ in range(steps):
        given["hidden_states"] = given["hidden_states"] * 0.9
        outputs.append(model(**given).sample)
    return torch.stack(outputs)


def hooked(name, add, config, is_early):
    model = build(name)
    remove = add(model) if is_early else None
    if config:
        ringlet.enable_parallelism(model, config)
    return model, remove or add(model)


@torch.inference_mode()
def with_right_hooks(config=None):
    """Every other hook is added before parallelism."""
    return {
        case: denoise(hooked(name, add, config, index % 2 == 0)[0], name, steps=2)
        for index, (case, (name, add)) in enumerate(RIGHT.items())
    }


def test_hooks_that_are_right_on_shards_match(ranks):
    expected = with_right_hooks()
    for outputs in ranks(2).run(with_right_hooks, Config(2)):
        torch.testing.assert_close(outputs, expected, rtol=0, atol=2e-5)


@torch.no_grad()
def with_wrong_hooks(config):
    """The cases that weren't refused, and the outputs once the hooks are removed, as advised."""
    accepted, outputs = [], {}
    for index, (case, (name, add)) in enumerate(WRONG.items()):
        model, remove = hooked(name, add, config, index % 2 == 0)
        try:
            denoise(model, name)
            accepted.append(case)
        except ringlet.UnsupportedError as error:
            assert "one rank's tokens. Remove it" in str(error), error
        remove()
        outputs[case] = denoise(model, name, steps=1)
    return accepted, outputs


@torch.no_grad()
def test_hooks_that_would_be_wrong_are_refused_and_can_be_removed(ranks):
    plain = {name: denoise(build(name), name, steps=1) for name in (FLUX, WAN, SD3)}
    expected = {case: plain[name] for case, (name, _) in WRONG.items()}
    for accepted, outputs in ranks(2).run(with_wrong_hooks, Config(1, 2)):
        assert not accepted
        torch.testing.assert_close(outputs, expected, rtol=0, atol=1e-5)


@torch.no_grad()
def refuse_and_leave(config=None):
    add = model_hook("blocks.0.ffn", lambda: After(centre))
    model, _ = hooked(WAN, add, config, is_early=False)
    if config:
        twin = copy.deepcopy(hooked(WAN, lambda model: None, config, is_early=False)[0])
        add(twin)
        model.blocks[0].ffn.compile(backend="eager")
        for each in (twin, model):
            with pytest.raises(
                ringlet.UnsupportedError, match=r"After on blocks\.0\.ffn mixes tokens"
            ):
                denoise(each, WAN)
        model.blocks[0].ffn._compiled_call_impl = None
        ringlet.disable_parallelism(model)
    return denoise(model, WAN, steps=1)


def test_a_copy_and_a_compiled_layer_refuse_too_and_one_device_works(ranks):
    for output in ranks(2).run(refuse_and_leave, Config(2)):
        torch.testing.assert_close(output, refuse_and_leave(), rtol=0, atol=0)


@torch.no_grad()
def compile_with_a_hook(config=None):
    model, _ = hooked(WAN, model_hook("blocks.0.ffn", lambda: After(torch.tanh)), config, False)
    if config:
        model.blocks[0].ffn.compile(fullgraph=True, backend="eager")
    return denoise(model, WAN, steps=1)


def test_a_hook_that_is_right_compiles_whole(ranks):
    for output in ranks(2).run(compile_with_a_hook, Config(2)):
        torch.testing.assert_close(output, compile_with_a_hook(), rtol=0, atol=1e-5)


def namesake(change, name="FluxAttnProcessor"):
    stock = transformer_flux.FluxAttnProcessor

    def __call__(
        self,
        attn,
        hidden_states,
        encoder_hidden_states=None,
        attention_mask=None,
        image_rotary_emb=None,
    ):
        others = encoder_hidden_states, attention_mask, image_rotary_emb
        return stock.__call__(self, attn, change(hidden_states), *others)

    return type(name, (stock,), {"__call__": __call__})


@torch.no_grad()
def with_processor(kind, config, processors=None):
    model = build(FLUX)
    model.set_attn_processor(kind())
    if config:
        plan = plan_for(model)
        plan = dataclasses.replace(plan, processors=processors or plan.processors)
        ringlet.enable_parallelism(model, config, plan=plan)
    return denoise(model, FLUX, steps=1)


@torch.no_grad()
def with_namesakes(config):
    for name in (WAN, "QwenImageTransformer2DModel"):
        model = build(name)
        for layer in filter(lambda x: hasattr(x, "processor"), model.modules()):
            layer.processor = type(type(layer.processor).__name__, (type(layer.processor),), {})()
        if config:
            ringlet.enable_parallelism(model, config)
        yield model(**input_for(name)).sample


def with_processors(config=None):
    own = namesake(torch.tanh, "Own")
    if config:
        with pytest.raises(ringlet.UnsupportedError, match="FluxAttnProcessor mixes tokens"):
            with_processor(namesake(centre), config)
        with pytest.raises(ringlet.UnsupportedError, match="Own mixes tokens"):
            with_processor(namesake(centre, "Own"), config, ("Own",))
        with pytest.raises(ringlet.UnsupportedError, match=r"processors=\(...\)\) with it"):
            with_processor(own, config)
    outputs = [with_processor(own, config, listed) for listed in (("Own",), (own,))]
    return *outputs, with_processor(namesake(torch.tanh), config), *with_namesakes(config)


def test_a_processor_is_tried_whatever_its_name(ranks):
    expected = with_processors()
    for outputs in ranks(2).run(with_processors, Config(2)):
        torch.testing.assert_close(outputs, expected, rtol=0, atol=1e-5)


def with_adapters(config):
    model, masks = build(WAN), {}
    ringlet.enable_parallelism(model, config)
    targets = ["blocks.0.attn2.to_q", "blocks.0.attn2.to_k", "text_embedder.linear_1", "proj_out"]
    model.add_adapter(peft.LoraConfig(target_modules=targets, lora_dropout=0.5))
    for path, layer in model.named_modules():
        if path.endswith("lora_dropout.default"):
            layer.register_forward_hook(lambda _, __, y, path=path: masks.update({path: y == 0}))
    torch.manual_seed(0)
    model.train()(**input_for(WAN, side=4))
    return masks


def test_lora_dropout_is_independent_on_shards_and_shared_on_the_whole_text(ranks):
    first, second = ranks(2).run(with_adapters, Config(2))
    assert len(first) == 4
    for path in first:
        agreement = (first[path] == second[path]).float().mean()
        assert agreement == 1 if "to_k" in path or "text" in path else 0.35 < agreement < 0.65


@torch.no_grad()
def with_lily(config):
    model = build(WAN)
    ringlet.set_attention_backend(model, "reference")
    hooks = model._ringlet_hooks
    peft.inject_adapter_in_model(peft.LilyConfig(target_modules=["to_q"]), model)
    with pytest.raises(ringlet.UnsupportedError, match=r"blocks\.0\.attn1\.to_q has Lily"):
        ringlet.enable_parallelism(model, config)
    return model._ringlet_hooks is hooks


def test_a_peft_method_that_mixes_tokens_is_refused_and_changes_nothing(ranks):
    if not hasattr(peft, "LilyConfig"):
        pytest.skip(f"peft {peft.__version__} doesn't have it")
    assert all(ranks(2).run(with_lily, Config(2)))


@pytest.mark.parametrize(
    ("recipe", "in_parallel"),
    [
        ("PerturbedAttentionGuidance", "matches"),
        ("PerturbedAttentionGuidance on PixArt", "matches"),
        ("TaylorSeer", "matches"),
        pytest.param(
            "text K/V cache",
            "matches",
            marks=pytest.mark.skipif(not has_cache("text_kv_cache"), reason="diffusers lacks it"),
        ),
        ("blurred queries", "matches"),
        ("AutoGuidance with dropout", "matches"),
        ("AutoGuidance", "matches"),
    ],
)
def test_a_sample_of_the_sweep(ranks, recipe, in_parallel):
    expected, used = sweep.untouched(recipe)
    assert used and used <= {*sweep.HOOKS, *sweep.GUIDERS}
    for config, verdict in ((None, "matches"), (Config(2), in_parallel)):
        found = sweep.judge(recipe, expected, config, lambda: ranks(2))
        assert found[0] == verdict, found
