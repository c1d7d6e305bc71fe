"""The trial of whether a function treats each token alone."""

import collections
import random

import pytest
import torch
import torch.nn.functional as F

from ringlet.attachments import why_not_tokenwise

WEIGHT = torch.randn(32, 32, generator=torch.Generator().manual_seed(0))
TOKENWISE = {
    "GEMM": lambda x: x @ WEIGHT.to(x),
    "in place": lambda x: x.add_(1),
    "several results": lambda x: (x.transpose(1, 2), x.argmax(2), WEIGHT),
    "flattened": lambda x: x.flatten(0, 1),
    "noise on weights": lambda x: x @ F.dropout(WEIGHT.to(x)),
    "not in decoding": lambda x: x * (x.shape[1] > 1),
}
OTHERS = {
    "mean": lambda x: x - x.mean(1, keepdim=True),
    "length": lambda x: x / x.shape[1] ** 0.5,
    "first token": lambda x: x.index_fill(1, torch.tensor(0), 0),
    "last token": lambda x: x[:, -1],
    "noise on tokens": F.dropout,
    "table of one length": lambda x: x + WEIGHT[:12],
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_verdicts(dtype):
    x = torch.randn(2, 12, 32, generator=torch.Generator().manual_seed(1)).to(dtype)
    functions = TOKENWISE | OTHERS
    assert {name for name, f in functions.items() if why_not_tokenwise(f, x, 1)} == set(OTHERS)


CALLS, LAST = [], None


class Recorder:
    def __init__(self):
        self.by_length, self.total = collections.defaultdict(list, {0: []}), torch.zeros(())

    def record(self, x):
        global LAST
        self.by_length[0].append(x)
        self.by_length[x.shape[1]].append(x)
        self.total += x.sum()
        CALLS.append(LAST := random.random())


def test_a_trial_leaves_no_trace(capsys):
    recorder, count, x = Recorder(), 0, torch.randn(2, 12, 4)

    def function(x):
        nonlocal count
        count += 1
        recorder.record(x)
        print(count)
        return x.mul_(count + torch.rand(()))

    before = x.clone(), torch.get_rng_state(), random.getstate()
    assert why_not_tokenwise(function, x, 1) is None
    assert x.equal(before[0]) and torch.get_rng_state().equal(before[1])
    assert random.getstate() == before[2] and not capsys.readouterr().out
    assert (count, recorder.by_length, recorder.total, CALLS, LAST) == (0, {0: []}, 0, [], None)
