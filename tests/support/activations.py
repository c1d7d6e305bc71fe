"""Q, K and V from pretrained models, captured once and kept in pytest's cache."""

import torch

from benchmarks.activations import capture


def layers_of(name, cache, device, dtype):
    file = cache.mkdir("activations") / f"{name}.pt"
    if not file.exists():
        torch.save(capture(name), file)
    saved = torch.load(file)
    return list(zip(*(saved[x].to(device, dtype).split(1) for x in "qkv"), strict=True))
