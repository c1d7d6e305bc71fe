"""The script that times new sizes and FP8 weights still runs."""

import os
from unittest import mock

import pytest
import torch

from benchmarks import compiling as benchmark
from tests.support.fp8_weights import fp8_anywhere

pytest.importorskip("torchao")


@pytest.mark.parametrize(("what", "target"), [("sizes", 0.95), ("fp8", 1.35)])
def test_the_benchmark_runs(what, target, capsys):
    with (
        mock.patch.dict(os.environ),
        mock.patch.object(torch.cuda, "is_available", lambda: False),
        mock.patch.object(benchmark, "race", lambda steps, *_: dict.fromkeys(steps, 1.0)),
        torch.compiler.set_stance("force_eager"),
        fp8_anywhere(),
    ):
        benchmark.main([what])
    assert capsys.readouterr().out.count(f"1.000 x (target {target}). They differ") == 2
