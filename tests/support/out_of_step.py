"""For tests in which the ranks of a parallel model do different things."""

import torch

import ringlet
from tests.support import oracle
from tests.support.decoders import decoder


def tokens(length, seed=0):
    return torch.randint(3, 50, (1, length), generator=torch.Generator().manual_seed(seed))


def outcome(function, *args, **kwargs):
    try:
        function(*args, **kwargs)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return "accepted"


class Pair:
    """A parallel Llama, and its untouched twin."""

    def __init__(self, config, prepare=lambda model: model):
        self.model, self.twin = prepare(decoder("llama")), prepare(decoder("llama"))
        ringlet.enable_parallelism(self.model, config)

    def check(self, length=16):
        with torch.no_grad():
            found, expected = (x(tokens(length)).logits for x in (self.model, self.twin))
        assert oracle.relative_error(found, expected) < 1e-5
