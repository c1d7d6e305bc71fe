"""`sparsity` picks one device's blocks under every strategy."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ringlet import ContextParallelConfig as Config
from ringlet.execution import overlap
from tests.support import oracle
from tests.support.cases import GPU, noise, offsets
from tests.support.routing import SparseCase
from tests.support.threads import simulate

DEGREES = st.sampled_from([(2, 1), (3, 1), (5, 1), (1, 2), (1, 3), (1, 4), (2, 2), (2, 3)])


@settings(max_examples=20)
@given(st.data())
def test_any_call_equals_one_device(data):
    queries = data.draw(st.sampled_from([3, 512, 700, 1029]))
    keys = data.draw(st.sampled_from([queries, queries, 900]))
    options = {"causal": data.draw(st.booleans())}
    for name, value in [
        ("key_mask", noise(1, keys) > -1),
        ("exact_tokens", (0, 2)),
        ("sinks", noise(4)),
        ("window", (600, 400)),
        ("cu_seqlens_q", offsets(0, 1, min(queries, keys))),
    ]:
        options |= {name: value} if data.draw(st.integers(0, 3)) == 3 else {}
    case = SparseCase(queries, keys, heads=4, size=8, options=options)
    case.kv_heads = data.draw(st.sampled_from([1, 2, 4]))
    case.order = data.draw(st.sampled_from(["contiguous", "zigzag"]))
    method = data.draw(st.sampled_from(["ring", "allgather"]))
    case.check(simulate(case.run, *data.draw(DEGREES), method)[0], case.run())


@pytest.mark.parametrize("quantize", [False, "always"])
@pytest.mark.parametrize("degrees", [(3, 1), (1, 2), (3, 2)], ids=str)
def test_blocks_that_tie_but_for_rounding_are_chosen_alike(degrees, quantize):
    """Each block holds the same keys in another order, so only a sum's order tells them apart."""
    case = SparseCase(1280, order="zigzag")
    q, k, v = case.tensors()
    k = torch.cat([k[:, noise(128, seed=n).argsort()] for n in range(10)], 1)

    def run(config=None):
        return case.run(config, (q, k, v), quantize=quantize)[0]

    error = oracle.relative_error(simulate(run, *degrees)[0], run())
    assert error < (0.01 if quantize else 1e-6)  # In 8 bits, only ranks round V.


def test_with_heads_that_travel_in_groups(monkeypatch, plans):
    monkeypatch.setattr(overlap, "best_groups", lambda *arguments: 2)
    case = SparseCase(heads=8, kv_heads=4)
    case.check(simulate(case.run, 1, 2)[0], case.run())
    assert len(plans[0].head_groups) == 2


@pytest.mark.parametrize("degrees", [(3, 1), (1, 3), (2, 2)], ids=str)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=GPU)])
def test_between_processes(ranks, degrees, device):
    config, place = Config(*degrees), {"backend": "cpu"}
    if device == "cuda":
        place = {"backend": "hopper", "device": device, "dtype": torch.bfloat16, "size": 128}
    pool = ranks(config.ring_degree * config.ulysses_degree, device)
    for fields in [{"batch": 2}, {"options": {"causal": True}, "order": "zigzag"}]:
        case = SparseCase(1100, heads=4, kv_heads=2, **fields, **place)
        for results in pool.run(case.run, config):
            case.check(results, case.run())


def _with_its_own_sparsity(config):
    case = SparseCase()
    with pytest.raises(ValueError, match="sparsity"):
        case.run(config, sparsity=0.5 + torch.distributed.get_rank() / 10)
    return case.run(config)


def test_ranks_that_differ_in_sparsity_are_refused(ranks):
    SparseCase().check(ranks(2).run(_with_its_own_sparsity, Config(2))[0], SparseCase().run())
