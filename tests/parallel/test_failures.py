import os
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import ringlet
from ringlet import ContextParallelConfig as Config
from ringlet.backends.registry import BACKENDS
from tests.support.cases import Case, noise
from tests.support.processes import Ranks
from tests.support.watching import watching_attention


def call(change=None, config=None):
    """A sharded call, which rank 1 changes."""
    given = {"heads": 2, "dtype": torch.float32, "length": 26, "tokens": 13}
    given |= (change or {}) if dist.get_rank() == 1 else {}
    x = noise(1, given.pop("tokens"), given.pop("heads"), 8).to(given.pop("dtype"))
    sharding = ringlet.Sharding(given.pop("config", config or Config(2)), given.pop("length"))
    return ringlet.attention(x, x, x, sharding=sharding, **given)


def failures(pool, *args, **kwargs):
    return [failure.splitlines()[-1] for _, failure in pool.attempt(*args, **kwargs) if failure]


@pytest.fixture
def pair(ranks):
    return ranks(2)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"dtype": torch.float64}, "dtype: rank 0 has torch.float32, rank 1 has torch.float64"),
        ({"heads": 4}, "heads: rank 0 has 2, rank 1 has 4"),
        ({"causal": True}, "causal"),
        ({"window": (2, 2)}, "window_left"),
        ({"scale": 0.5}, "scale"),
        ({"key_mask": torch.ones(1, 26, dtype=torch.bool)}, "key_mask"),
        ({"length": 25}, "query_lengths"),
        ({"tokens": 12}, "q has length 12, but `sharding` gives rank 1 of 2 a shard of length 13"),
    ],
)
def test_a_disagreement_is_named_on_every_rank(pair, change, named):
    first, second = failures(pair, call, change)
    assert named in first and named in second
    case = Case(queries=5 + len(named))
    case.check(pair.run(case.run, Config(2)))  # The group still works.


def call_with_no_cpu_kernel_on_rank_1(case):
    reason = "it isn't built here" if dist.get_rank() == 1 else None
    missing = mock.patch.object(BACKENDS["cpu"], "why_unavailable", return_value=reason)
    with missing, watching_attention() as plans:
        return case.run(Config(2)), plans[0].backend.name


def test_a_backend_that_one_rank_refuses_is_refused_on_all(pair):
    case = Case(queries=21, heads=3, options={"causal": True}, order="zigzag")
    errors = failures(pair, call_with_no_cpu_kernel_on_rank_1, replace(case, backend="cpu"))
    assert ["UnsupportedError" in x and "it isn't built here" in x for x in errors] == [True, True]
    assert "Rank 1 refused" in errors[0]
    views, backends = zip(*pair.run(call_with_no_cpu_kernel_on_rank_1, case), strict=True)
    assert backends == ("cpu", "reference")  # Under `auto`, each takes what it has.
    case.check(views)


def test_degrees_that_do_not_fit_the_world(pair):
    first, _ = failures(pair, call, config=Config(2, 2))
    assert "is 4 ranks, but the world has 2" in first


def test_no_process_group():
    with pytest.raises(ValueError, match=r"ring_degree=2 .*torchrun --nproc-per-node 2"):
        ringlet.Sharding(Config(2), 8)


def call_without_rank_1(dies):
    if dist.get_rank() == 0:
        return call()
    return os._exit(1) if dies else time.sleep(0.1)


def failure_of_the_rank_that_is_left(pool, dies, warm):
    try:
        if warm:
            pool.run(call)
        return failures(pool, call_without_rank_1, dies)[0]
    finally:
        pool.close()


@pytest.mark.timeout(120)
def test_an_absent_rank_is_an_error_and_not_a_hang():
    pools, cases = [Ranks(2, timeout=8) for _ in range(4)], ([0, 0, 1, 1], [0, 1, 0, 1])
    with ThreadPoolExecutor(4) as threads:  # They wait out their timeouts together.
        found = list(threads.map(failure_of_the_rank_that_is_left, pools, *cases))
    assert all("Ranks [1] didn't join this call" in failure for failure in found), found


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ({"ring_degree": 0}, ValueError),
        ({"ulysses_degree": 2.0}, TypeError),
        ({"rotate_method": "alltoall"}, ValueError),
        ({"mesh": [0, 1]}, TypeError),
    ],
)
def test_a_malformed_config(arguments, error):
    [(name, value)] = arguments.items()
    with pytest.raises(error) as caught:
        Config(**arguments)
    assert f"{name} is {value!r}" in str(caught.value)
