"""What stays flat, balanced or skipped as the degree grows."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ringlet
from ringlet.masks.band import band
from ringlet.parallel.placement import runs_by_rank
from ringlet.parallel.schedule import make_schedule
from tests.support import oracle
from tests.support.cases import ALL_BACKENDS, Case, combine, each_option, noise, on
from tests.support.commands import python
from tests.support.threads import simulate
from tests.support.watching import watching_attention


def work_by_rank(tokens, order, ring, left=None):
    runs = runs_by_rank((tokens,), order, ring)
    schedules = [
        make_schedule(band(tokens, tokens, 0, left, 0), runs, runs, r, 1) for r in range(ring)
    ]
    return [sum(p.block.area for step in x.steps for p in step.blocks) for x in schedules]


@given(st.integers(1000, 200_000))
def test_zigzag_balances_causal_work(tokens):
    work = work_by_rank(tokens, "zigzag", 8)
    assert sum(work) == tokens * (tokens + 1) // 2
    assert max(work) <= 1.05 * sum(work) / 8


@pytest.mark.parametrize(
    ("options", "blocks_sent"),
    [
        ({}, [3, 3, 3, 3]),
        ({"causal": True}, [1, 2, 3, 0]),
        ({"window": (3, 0)}, [1, 1, 1, 0]),
        ({"window": (0, 0)}, [0, 0, 0, 0]),
    ],
)
def test_a_block_that_no_later_rank_needs_is_not_sent(options, blocks_sent):
    def count(mesh):
        x = noise(1, 8, 1, 4)
        ringlet.attention(x, x, x, sharding=ringlet.Sharding(mesh, 32), **options)
        return mesh.ring.bytes_sent / (2 * x.nbytes)

    assert simulate(count, ring=4) == blocks_sent


@pytest.mark.parametrize("option", ["causal", "window", "packed", "packed_cross"])
@pytest.mark.parametrize("degrees", [(3, 1, "ring"), (2, 2, "ring"), (3, 1, "allgather")], ids=str)
@pytest.mark.parametrize("place", [on("reference"), on("hopper")])
def test_a_zigzag_step_is_one_call_of_our_kernels(place, degrees, option):
    case = Case(**each_option(tokens=601)[option], **place, order="zigzag")
    with watching_attention() as plans:
        case.check(simulate(case.run, *degrees))
    assert max(len(step) for plan in plans for step in plan.calls) == 1


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("place", ALL_BACKENDS)
def test_bf16_error_does_not_grow_with_the_ring(place, causal):
    backend = place["backend"]
    if backend == "triton" and place["device"] == "cpu":
        pytest.skip("the interpreter has no bf16")
    place = place | {"dtype": torch.bfloat16}
    case = Case(1024, options={"causal": causal}, order="zigzag", **place)
    exact, alone, ring = case.expected(), case.run(), combine(simulate(case.run, ring=8))
    limit = 1.15 if backend in ("hopper", "triton", "reference") else 1.5
    for name in sorted(exact.keys() - {"lse"}):
        errors = [oracle.relative_error(run[name], exact[name]) for run in (ring, alone)]
        print(f"{backend} {name}: {errors[0] / errors[1]:.3f} times one device's error")
        assert errors[0] <= limit * errors[1], name


def test_a_ranks_peak_memory_is_flat_in_the_ring_degree():
    # The fake process group would become this process's default one.
    program = (
        "from benchmarks.peak_memory import ring_peaks\n"
        "for degree in (2, 4, 8): print(*ring_peaks(degree, 1024, 2, 'cpu'))"
    )
    done = python("-c", program)
    assert done.returncode == 0, done.stderr
    two, four, eight = ([float(x) for x in line.split()] for line in done.stdout.splitlines())
    assert eight == four
    block = 2 * 1024 * 2 * 128 * 4 / 2**20  # K and V. A ring of 2 receives only one.
    assert eight[0] - two[0] == pytest.approx(block, abs=0.01)
    assert eight[1] <= 1.25 * two[1]
