"""Tiny models of diffusers' classes. Those that have a plan are in `tests.support.denoisers`."""

import functools
import importlib
import pkgutil

import diffusers
import torch

from tests.support import denoisers

from . import cases, images, sound, unets, videos  # noqa: F401

FOLDERS = "transformers", "unets", "controlnets"


@functools.cache
def model_classes(folder=None):
    """Every model that diffusers defines in one of `FOLDERS`, or in all, by name."""
    if folder is None:
        return {name: x for each in FOLDERS for name, x in model_classes(each).items()}
    package, found = importlib.import_module(f"diffusers.models.{folder}"), {}
    for entry in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
        if "flax" in entry.name:
            continue
        for x in vars(importlib.import_module(entry.name)).values():
            is_model = isinstance(x, type) and issubclass(x, diffusers.ModelMixin)
            if is_model and x.__module__ == entry.name:
                found[x.__name__] = x
    return dict(sorted(found.items()))


def cases_of(kind):
    if kind not in model_classes():
        return []
    theirs = [name for name, (x, _) in denoisers.CASES.items() if x == kind]
    ours = [name for name, (x, _) in cases.CASES.items() if x == kind and name not in theirs]
    return [*filter(denoisers.available, theirs), *ours]


def build(name):
    if name in denoisers.CASES:
        return denoisers.build(name)
    kind, function = cases.CASES[name]
    kind, (config, _) = model_classes()[kind], function()
    if held := config.get("holds"):  # A wrapper of several ControlNets
        return kind([*map(build, held)]).eval()
    torch.manual_seed(0)
    return enliven(cases.construct(kind, config))


def input_for(name):
    if name in denoisers.CASES:
        return denoisers.input_for(name)
    kind, function = cases.CASES[name]
    config, given = function()
    if held := config.get("holds"):
        return given(input_for(held[0]))
    return cases.complete(model_classes()[kind], given)


@torch.no_grad()
def enliven(model):
    """A gate that starts at 0, or flat attention, would hide a fault."""
    for path, weight in model.named_parameters():
        if not path.endswith("weight"):
            weight.normal_(std=0.3)
        elif weight.dim() > 1:
            weight.normal_(std=weight[0].numel() ** -0.5)
    return model.eval()
