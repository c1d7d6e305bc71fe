"""Every model that has a plan matches one process."""

import collections
import contextlib
import functools
import inspect

import diffusers
import pytest
import torch
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import ringlet
from ringlet.diffusers import ContextParallelConfig as Config
from ringlet.diffusers import plan_for
from ringlet.diffusers.plans import PLANS
from ringlet.diffusers.plans.model_plan import modules_at
from tests.support import denoisers, oracle
from tests.support.denoisers import CASES
from tests.support.denoisers.running import counting_tokens, parallel, require
from tests.support.watching import watching_attention

# There are three heads, so the last also has ranks with unequal shares of them.
STRATEGIES = {"ring 2": Config(2, 1), "Ulysses 3": Config(1, 3), "2 x 2": Config(2, 2)}
TRAINED = ("FluxTransformer2DModel", "WanTransformer3DModel", "QwenImageTransformer2DModel")
# Each splits or attends in a way of its own. One strategy shows that its gradients follow.
TRAINED_ON_A_RING = (
    "Flux3Transformer2DModel with a reference",
    "FluxControlNetModel union with a hint block",
    "HiDreamImageTransformer2DModel",
    "Kandinsky6Transformer3DModel",
    "QwenImage21Transformer2DModel",
    "QwenImage21Transformer2DModel from its cache",
    "WanAnimateTransformer3DModel",
    "WanAnimate2Transformer3DModel",
    "ZImageControlNetModel control_layers",
)
# Only masks that the model itself needs dense are dense, as in a text refiner or for causal text.
DENSE = "mask", "HunyuanVideo", "HunyuanImage", "Ideogram4", "QwenImage21"
Result = collections.namedtuple("Result", "outputs gradients features tokens")
built = functools.cache(denoisers.build)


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


def forward_twice(name, config, trains):
    model, gradients = built(name), torch.zeros(0)
    if trains and config:  # The blocks then run again in backward, after both forwards.
        model.enable_gradient_checkpointing(functools.partial(checkpoint, use_reentrant=False))
    inputs = [denoisers.input_for(name, *sizes) for sizes in sizes_for(name)]
    with counting_tokens(model) as tokens, parallel(model, config):
        with watching_attention() as plans, torch.set_grad_enabled(trains):
            outputs = [forward(model, *each) for each in zip(inputs, (True, False), strict=True)]
        outputs, counts = [x for x in tree_leaves(outputs) if x is not None], torch.tensor(tokens)
        if trains:
            loss, weights = sum(out.square().mean() for out in outputs), list(model.parameters())
            each = torch.autograd.grad(loss, weights, materialize_grads=True)
            gradients = torch.cat([gradient.flatten() for gradient in each])
    caches = [x for given in inputs if "kv_cache" in given for x in given["kv_cache"].layer_caches]
    outputs += tree_leaves([cache.get() for cache in caches])
    features = {feature for plan in plans for feature in plan.problem.features}
    return Result([out.detach() for out in outputs], gradients, features, counts)


@functools.cache
def in_one_process(name):
    return forward_twice(name, None, name in (*TRAINED, *TRAINED_ON_A_RING))


def test_every_plan_has_a_case():
    assert {kind for kind, _ in CASES.values()} == set(PLANS) and len(PLANS) >= 48


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("name", CASES)
def test_a_model_matches_one_process(ranks, name, strategy):
    require(name)
    config, expected = STRATEGIES[strategy], in_one_process(name)
    size = config.ring_degree * config.ulysses_degree
    trains = name in TRAINED or (name in TRAINED_ON_A_RING and strategy == "ring 2")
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
    model = built(name)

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


def note_sizes(seen, module, *given):
    seen.extend(x.numel() for x in tree_leaves(given) if isinstance(x, torch.Tensor))


@torch.no_grad()
def sizes_in_whole_modules(config=None):
    sizes = {}
    for name in [name for name in PLANS if PLANS[name].whole and denoisers.available(name)]:
        model = built(name)
        roots = [x for pattern in plan_for(model).whole for x in modules_at(model, pattern).items()]
        with parallel(model, config), contextlib.ExitStack() as hooks:
            for path, module in [x for at, root in roots for x in root.named_modules(prefix=at)]:
                note = functools.partial(note_sizes, sizes.setdefault((name, path), []))
                hooks.enter_context(module.register_forward_hook(note))
            model(**denoisers.input_for(name))
    return sizes


def test_the_modules_that_a_plan_calls_whole_see_no_shards(ranks):
    expected = sizes_in_whole_modules()
    assert any(expected.values())
    assert ranks(2).run(sizes_in_whole_modules, Config(2)) == [expected] * 2
