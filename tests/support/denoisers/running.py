"""What the tests of plans do round a model's forward."""

import contextlib
import functools

import diffusers
import pytest
from torch.utils._pytree import tree_leaves

import ringlet
from ringlet.diffusers import plan_for
from ringlet.diffusers.plans.model_plan import modules_at

from .registry import available


def require(name):
    if not available(name):
        pytest.skip(f"diffusers {diffusers.__version__} doesn't have it")


@contextlib.contextmanager
def parallel(model, config):
    if config:
        ringlet.enable_parallelism(model, config)
    yield
    ringlet.disable_parallelism(model)


@contextlib.contextmanager
def counting_tokens(model):
    """A list that gains the number of tokens in each call of a layer that should see shards."""
    tokens = []

    def count(forward, *args, **kwargs):
        tokens.append(tree_leaves((args, kwargs))[0].shape[1])
        return forward(*args, **kwargs)

    patterns = [pattern for pattern, streams in plan_for(model).attention.items() if streams]
    layers = [layer for pattern in patterns for layer in modules_at(model, pattern).values()]
    for layer in layers:
        layer.forward = functools.partial(count, layer.forward)
    yield tokens
    for layer in layers:
        del layer.forward
