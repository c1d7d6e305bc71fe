"""Every model that has a plan matches one process."""

import re
from pathlib import Path

import diffusers
import pytest
import torch
from torch.utils._pytree import tree_leaves

import ringlet
from ringlet.diffusers import ContextParallelConfig as Config
from ringlet.diffusers.plans import PLANS
from tests.support import denoisers, oracle
from tests.support.denoisers import CASES
from tests.support.watching import watching_attention

STRATEGIES = {"ring 2": Config(2, 1), "Ulysses 2": Config(1, 2), "2 x 2": Config(2, 2)}
TRAINED = ("FluxTransformer2DModel", "WanTransformer3DModel", "QwenImageTransformer2DModel")


def require(name):
    if not denoisers.available(name):
        pytest.skip(f"diffusers {diffusers.__version__} doesn't have it")


def sizes_for(name):
    """The second call changes the resolution, and leaves ranks without text where that may be."""
    plan = PLANS[name.split()[0]]
    short = "text" in (*plan.may_be_empty, *plan.may_be_padded)
    return [(7, 5), (1 if short else 5, 7)]


def forward_twice(name, config=None):
    """The outputs, the gradients, and the problems that reached the kernels."""
    model = denoisers.build(name)
    if config:
        ringlet.enable_parallelism(model, config)
    if name in TRAINED:  # The blocks then run again in backward, after both forwards.
        model.enable_gradient_checkpointing()
    with watching_attention() as plans, torch.set_grad_enabled(name in TRAINED):
        outputs = [
            model(**denoisers.input_for(name, *sizes), return_dict=as_dict)
            for sizes, as_dict in zip(sizes_for(name), (True, False), strict=True)
        ]
    assert isinstance(outputs[0], diffusers.utils.BaseOutput) and isinstance(outputs[1], tuple)
    outputs = tree_leaves(outputs)
    gradients = torch.zeros(0)
    if name in TRAINED:
        sum(out.square().mean() for out in outputs).backward()
        gradients = torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])
    features = {feature for plan in plans for feature in plan.problem.features}
    return [out.detach() for out in outputs], gradients, features


def test_every_plan_has_a_case():
    assert {kind for kind, _ in CASES.values()} == set(PLANS) and len(PLANS) >= 20


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("name", CASES)
def test_a_model_matches_one_process(ranks, name, strategy):
    require(name)
    config = STRATEGIES[strategy]
    size = config.ring_degree * config.ulysses_degree
    expected, gradients, _ = forward_twice(name)
    by_rank = ranks(size).run(forward_twice, name, config)
    for outputs, _, features in by_rank:
        torch.testing.assert_close(outputs, expected, rtol=0, atol=1e-5)
        # Only masks that the model itself needs dense are dense. Hunyuan's text refiner has one.
        assert "mask" not in features or any(word in name for word in ("mask", "Hunyuan"))
    if name in TRAINED:
        average = sum(shares for _, shares, _ in by_rank) / size
        assert oracle.relative_error(average, gradients) < 1e-5


@pytest.mark.parametrize("name", CASES)
@torch.no_grad()
def test_a_backend_alone_serves_it_and_can_be_taken_off(name):
    require(name)
    model, given = denoisers.build(name), denoisers.input_for(name)
    kinds = [type(layer.processor) for layer in model.modules() if hasattr(layer, "processor")]
    stock = model(**given)[0]
    ringlet.set_attention_backend(model, "hopper")
    with pytest.raises(ringlet.UnsupportedError, match="hopper"):
        model(**given)
    ringlet.set_attention_backend(model, "reference")
    torch.testing.assert_close(model(**given)[0], stock, rtol=0, atol=1e-5)
    model.reset_attention_backend()
    torch.testing.assert_close(model(**given)[0], stock, rtol=0, atol=0)
    assert kinds == [type(x.processor) for x in model.modules() if hasattr(x, "processor")]


@torch.no_grad()
def shapes_in_whole_modules(config=None):
    shapes = {}
    for name in [name for name in PLANS if PLANS[name].whole and denoisers.available(name)]:
        model = denoisers.build(name)
        if config:
            ringlet.enable_parallelism(model, config)
        for path in ringlet.diffusers.plan_for(model).whole:
            for inner, module in model.get_submodule(path).named_modules(prefix=path):
                seen = shapes[name, inner] = []
                module.register_forward_hook(
                    lambda _, *given, seen=seen: seen.extend(
                        getattr(x, "shape", None) for x in tree_leaves(given)
                    )
                )
        model(**denoisers.input_for(name))
    return shapes


def test_the_modules_that_a_plan_calls_whole_see_no_shards(ranks):
    expected = shapes_in_whole_modules()
    assert any(expected.values())
    assert ranks(2).run(shapes_in_whole_modules, Config(2)) == [expected] * 2


def test_the_manual_lists_every_class():
    page = (Path(__file__).parents[2] / "docs/diffusers.md").read_text()
    assert set(re.findall(r"`(\w+DModel)`", page)) == set(PLANS)
