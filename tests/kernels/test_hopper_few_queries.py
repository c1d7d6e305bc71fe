"""`hopper` on so few queries that it divides the work in other ways."""

from dataclasses import replace

import pytest
import torch

import ringlet
from benchmarks.hard_inputs import KINDS, hard_input
from tests.kernels.test_hopper import HALVES, check
from tests.support.cases import GPU, ON_HOPPER, Case, noise
from tests.support.threads import simulate

pytestmark = GPU


@pytest.mark.parametrize("size", [64, 72, 128, 256])
@pytest.mark.parametrize("kv_heads", [1, 5, 40])  # about 130 splits, 26 and 3
def test_splits_are_combined_in_any_number_of_strips(kv_heads, size, poisoned):
    shape = {"heads": 3 * kv_heads, "kv_heads": kv_heads, "size": size}
    Case(1, 2000 + 36000 // kv_heads, **shape, backward=False, **ON_HOPPER).check()


@HALVES
@pytest.mark.parametrize("queries", [1, 61])
@pytest.mark.parametrize("batch", [17, 33, 37])  # Of 8 heads: under a wave of pairs, one, and more
def test_two_programs_on_an_sm(batch, queries, dtype, poisoned):
    case = Case(queries, 2501, batch, heads=8, size=56, backward=False, **ON_HOPPER)
    replace(case, dtype=dtype).check()


def test_two_programs_on_an_sm_merge_sinks_and_a_ring():
    case = Case(4, 1300, batch=37, heads=8, backward=False, **ON_HOPPER)
    replace(case, options={"sinks": noise(8)}).check()
    case.check(simulate(case.run, ring=2))


@pytest.mark.parametrize("kind", KINDS)
def test_two_programs_on_an_sm_recover_from_overflow(kind):
    q, k, v = (x.bfloat16() for x in hard_input(kind, 600, 2100, 64))
    check(q[:, -3:], k, v)


def test_sharing_an_sm_changes_no_bit_of_a_deterministic_result():
    q, k, v = noise(3, 1, 700, 150, 64).to("cuda", torch.bfloat16)
    few, many = (
        ringlet.attention(
            *(x[:, :, :heads] for x in (q[:, :9], k, v)), deterministic=True, backend="hopper"
        )
        for heads in (4, 150)
    )
    assert few.equal(many[:, :, :4])


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("queries", "size"), [(50, 128), (100, 64)])
def test_a_backward_that_spreads_over_heads(queries, size, causal, poisoned):
    shape = {"batch": 3, "heads": 14, "kv_heads": 7, "size": size}
    Case(queries, 2200, **shape, options={"causal": causal}, **ON_HOPPER).check()
