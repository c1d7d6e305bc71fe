"""Denoisers with enough tokens for several of the router's blocks, and generations on them."""

import torch

import ringlet
from tests.support.cases import noise
from tests.support.denoisers import build, input_for
from tests.support.watching import watching_attention

WAN, COGVIDEOX = "WanTransformer3DModel", "CogVideoXTransformer3DModel"


def sparse(model, backend="reference", sparsity=0.6, **options):
    """A named backend routes at any length. `model` may be the name of a case."""
    model = build(model) if isinstance(model, str) else model
    ringlet.set_attention_backend(model, backend, sparsity=sparsity, **options)
    return model


def long_input(name):
    """It has 405 tokens of video, which for Wan are 3 x 5 x 27."""
    given = input_for(name, side=135)
    return given | {"hidden_states": noise(2, 4, 3, 10, 54)} if name == WAN else given


@torch.no_grad()
def step(model, given, timestep=None):
    if timestep is not None:
        given = given | {"timestep": torch.full_like(given["timestep"], timestep)}
    return model(**given, return_dict=False)[0]


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-5)


def routed(run, *args):
    """For each call of attention that went to the router, its exact tokens."""
    with watching_attention() as plans:
        run(*args)
    return [plan.options.exact_tokens for plan in plans if plan.options.sparsity]


def kinds_of_steps(model, given, timesteps):
    """An S for each step that was sparse, and a dot for an exact one."""
    return "".join(".S"[bool(routed(step, model, given, t))] for t in timesteps)
