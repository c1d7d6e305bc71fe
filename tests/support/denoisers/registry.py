"""The cases by name, and building their models and input."""

import inspect

import diffusers
import torch

CASES = {}
_ADJUSTMENTS = {}


def case(kind, variant="", adjust=None):
    """The function returns the config and the input, given the lengths of the text and a side.

    `adjust` does to the model what a config can't.
    """

    def register(function):
        name = f"{kind} {variant}".strip()
        CASES[name], _ADJUSTMENTS[name] = (kind, function), adjust
        return function

    return register


def available(name):
    kind, function = CASES[name]
    if not hasattr(diffusers, kind):
        return False
    config, given = function(7, 5)
    model_class = getattr(diffusers, kind)
    takes = (
        inspect.signature(model_class).parameters
        | inspect.signature(model_class.forward).parameters
    )
    return set(config) | set(given) <= set(takes)


def build(name):
    kind, function = CASES[name]
    torch.manual_seed(0)
    model = getattr(diffusers, kind)(**function(7, 5)[0]).eval()
    with torch.no_grad():
        for path, weight in model.named_parameters():
            if "norm_q" in path or "norm_k" in path or "norm_added" in path:
                weight.fill_(1.5)  # Flat attention would hide a key that is missing.
            elif weight.dim() > 1 and path.endswith("weight"):
                weight.normal_(std=weight[0].numel() ** -0.5)
            elif not path.endswith("weight"):
                weight.normal_(std=0.3)  # Some gates start at 0, and some tables uninitialised.
        if adjust := _ADJUSTMENTS.get(name):
            adjust(model)
    return model


def input_for(name, text=7, side=5):
    return CASES[name][1](text, side)[1]
