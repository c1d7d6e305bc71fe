"""Any call, under any strategy, equals the float64 oracle."""

import threading
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.cases import combine
from tests.support.interpreter import checking_addresses
from tests.support.strategies import DEGREES, cases
from tests.support.threads import simulate

ROTATIONS = st.sampled_from(["ring", "allgather"])
FEW_RANKS = st.sampled_from([(2, 2), (3, 1), (1, 3), (2, 1), (1, 2), (1, 1)])


@settings(max_examples=150)
@given(cases(), DEGREES, ROTATIONS)
def test_output_and_gradients_equal_the_oracle(case, degrees, rotate_method):
    case.check(simulate(case.run, *degrees, rotate_method))


@settings(max_examples=30)
@given(cases(most_heads=4, has_block_mask=True), FEW_RANKS, ROTATIONS)
def test_so_do_those_of_block_masks(case, degrees, rotate_method):
    case.check(simulate(case.run, *degrees, rotate_method))


@pytest.mark.skipif(torch.cuda.is_available(), reason="it needs Triton's interpreter")
@settings(max_examples=40)
@given(cases(most_heads=2), st.integers(1, 3), ROTATIONS)
def test_the_portable_kernel_with_the_smallest_tiles(case, ring, rotate_method):
    launch = pytest.importorskip("ringlet.kernels.portable.launch")
    run, one_at_a_time = launch._run, threading.Lock()

    def run_alone(*arguments):  # The interpreter isn't thread-safe.
        with one_at_a_time, checking_addresses():
            run(*arguments)

    case = replace(case, backend="triton", dtype=torch.float32, deterministic=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(launch, "_run", run_alone)
        patch.setattr(launch, "tiling_for", lambda *_: launch.Tiling(16, 16, 4, 1))
        actual = combine(simulate(case.run, ring, 1, rotate_method))
    # Relative error means nothing where a gradient is 0, as with one key.
    torch.testing.assert_close(actual, case.expected(), rtol=1e-5, atol=1e-4)
