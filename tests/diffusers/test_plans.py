"""Every model that has a plan matches one process."""

import collections
import functools
import inspect

import diffusers
import pytest
import torch
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import ringlet
from ringlet.diffusers import ContextParallelConfig as Config
from ringlet.diffusers.plans import PLANS
from ringlet.diffusers.plans.model_plan import modules_at
from tests.support import denoisers, oracle
from tests.support.denoisers import CASES
from tests.support.watching import watching_attention

STRATEGIES = {"ring 2": Config(2, 1), "Ulysses 2": Config(1, 2), "2 x 2": Config(2, 2)}
STRATEGIES["3 ranks"] = Config(1, 3)  # Every other case takes a ring instead.
# These are trained under each strategy, and the others on 3 ranks.
TRAINED = ("FluxTransformer2DModel", "WanTransformer3DModel", "QwenImageTransformer2DModel")
UNTRAINED = ("WanAnimate2Transformer3DModel from its cache",)  # Flex has no backward on a CPU.
# Only masks that the model itself needs dense are dense: in a text refiner, or for causal text.
DENSE = "mask", "HunyuanVideo", "HunyuanImage", "Ideogram4", "QwenImage21"
Result = collections.namedtuple("Result", "outputs gradients features tokens")


def require(name):
    if not denoisers.available(name):
        pytest.skip(f"diffusers {diffusers.__version__} doesn't have it")


def sizes_for(name):
    """The second call changes the resolution, and leaves ranks without text where that may be."""
    plan = PLANS[name.split()[0]]
    short = "text" in (*plan.may_be_empty, *plan.may_be_padded)
    return [(7, 5), (1 if short else 5, 7)]


def forward(model, given, as_dict):
    if "return_dict" not in inspect.signature(model.forward).parameters:
        return model(**given)
    output = model(**given, return_dict=as_dict)
    assert isinstance(output, diffusers.utils.BaseOutput) == as_dict
    return output


def note_tokens(model):
    """A list that gains the tokens of each call of a layer that should see shards."""
    tokens = []
    for pattern, streams in ringlet.diffusers.plan_for(model).attention.items():
        for layer in modules_at(model, pattern).values() if streams else ():

            def note(*args, call=layer.forward, **kwargs):
                tokens.append(tree_leaves((args, kwargs))[0].shape[1])
                return call(*args, **kwargs)

            layer.forward = functools.wraps(layer.forward)(note)
    return tokens


def forward_twice(name, config=None, trains=False):
    model = denoisers.build(name)
    tokens = note_tokens(model)
    if config:
        ringlet.enable_parallelism(model, config)
    # Blocks then run again in backward, after both forwards. Chroma's would lose their mask.
    if config and model._supports_gradient_checkpointing and "Chroma" not in name:
        model.enable_gradient_checkpointing(functools.partial(checkpoint, use_reentrant=False))
    inputs = [denoisers.input_for(name, *sizes) for sizes in sizes_for(name)]
    with watching_attention() as plans, torch.set_grad_enabled(trains):
        outputs = [forward(model, *each) for each in zip(inputs, (True, False), strict=True)]
    outputs = [out for out in tree_leaves(outputs) if out is not None]
    gradients, counts = torch.zeros(0), torch.tensor(tokens)
    if trains:
        sum(out.square().mean() for out in outputs).backward()
        each = [p * 0 if p.grad is None else p.grad for p in model.parameters()]
        gradients = torch.cat([gradient.detach().flatten() for gradient in each])
    caches = [x for given in inputs if "kv_cache" in given for x in given["kv_cache"].layer_caches]
    outputs += tree_leaves([cache.get() for cache in caches])
    features = {feature for plan in plans for feature in plan.problem.features}
    return Result([out.detach() for out in outputs], gradients, features, counts)


in_one_process = functools.cache(forward_twice)


def test_every_plan_has_a_case():
    assert {kind for kind, _ in CASES.values()} == set(PLANS) and len(PLANS) >= 45


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("name", CASES)
def test_a_model_matches_one_process(ranks, name, strategy):
    require(name)
    config = STRATEGIES[strategy]
    if strategy == "3 ranks" and len(name) % 2:
        config = Config(3, 1)
    size = config.ring_degree * config.ulysses_degree
    trains = name in TRAINED or (size == 3 and name not in UNTRAINED)
    expected = in_one_process(name, None, name not in UNTRAINED)
    by_rank = ranks(size).run(forward_twice, name, config, trains)
    for result in by_rank:
        torch.testing.assert_close(result.outputs, expected.outputs, rtol=0, atol=1e-5)
        assert "mask" not in result.features or any(word in name for word in DENSE)
    # Each token is on one rank. Only a stream of fewer tokens than ranks is padded.
    extra = sum(result.tokens for result in by_rank) - expected.tokens
    assert extra.min() >= 0 and extra.max() <= size * len(PLANS[name.split()[0]].may_be_padded)
    if trains:
        average = sum(result.gradients for result in by_rank) / size
        assert oracle.relative_error(average, expected.gradients) < 1e-5


@pytest.mark.parametrize("name", CASES)
@torch.no_grad()
def test_a_backend_alone_serves_it_and_can_be_taken_off(name):
    require(name)
    model = denoisers.build(name)

    def run():
        return tree_leaves(model(**denoisers.input_for(name)))

    kinds = [type(layer.processor) for layer in model.modules() if hasattr(layer, "processor")]
    stock = run()
    ringlet.set_attention_backend(model, "hopper")
    with pytest.raises(ringlet.UnsupportedError, match="hopper"):
        run()
    ringlet.set_attention_backend(model, "reference")
    torch.testing.assert_close(run(), stock, rtol=0, atol=1e-5)
    model.reset_attention_backend()
    torch.testing.assert_close(run(), stock, rtol=0, atol=0)
    assert kinds == [type(x.processor) for x in model.modules() if hasattr(x, "processor")]


@torch.no_grad()
def shapes_in_whole_modules(config=None):
    shapes = {}
    for name in [name for name in PLANS if PLANS[name].whole and denoisers.available(name)]:
        model = denoisers.build(name)
        if config:
            ringlet.enable_parallelism(model, config)
        patterns = ringlet.diffusers.plan_for(model).whole
        for path in [path for pattern in patterns for path in modules_at(model, pattern)]:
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
