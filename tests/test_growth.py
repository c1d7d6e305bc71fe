"""A job ten times as large takes about ten times the work, counted in calls of functions."""

import math
import sys

import pytest

from benchmarks.growth import JOBS
from ringlet.backends import reference


def calls_in(job, size, most=math.inf):
    calls, earlier = 0, sys.getprofile()

    def count(frame, event, argument):
        nonlocal calls
        calls += event.endswith("call")
        if calls > most:  # Finishing might take minutes.
            pytest.fail(f"A job of size {size} takes over {most} calls.")

    sys.setprofile(count)
    try:
        job(size, 0)
    finally:
        sys.setprofile(earlier)
    return calls


@pytest.mark.parametrize("name", JOBS)
def test_work_is_about_linear_in_the_job(name, monkeypatch):
    monkeypatch.setattr(reference, "_TILE", 16)  # Then few tokens make many tiles.
    job = JOBS[name][0]
    job(20, 1)  # A first call imports modules, and probes backends.
    calls_in(job, 200, most=20 * calls_in(job, 20))  # Quadratic work would make it 100.
