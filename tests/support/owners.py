"""Running a test in a process of its own, from which `ringlet.launch` can fork its ranks."""

import functools
import os
import time
from pathlib import Path

import psutil
import torch

from tests.support.commands import python
from tests.support.generating import ON_CPU

ROOT = Path(__file__).parents[2]


def program_for(function, *args):
    """The arguments of `python` that call a function of a test module."""
    module = Path(function.__code__.co_filename).relative_to(ROOT).with_suffix("").parts
    return "-c", (
        f"import inspect, sys; sys.path.insert(0, {str(ROOT)!r}); from pathlib import PosixPath; "
        f"from {'.'.join(module)} import {function.__name__} as f; inspect.unwrap(f)(*{args!r})"
    )


def in_an_owner(test):
    """Its arguments must survive `repr`. It has a GPU only if it has the marker."""

    @functools.wraps(test)
    def run(**arguments):
        marks = {mark.name for mark in getattr(run, "pytestmark", ())}
        names = test.__code__.co_varnames[: test.__code__.co_argcount]
        program = program_for(test, *map(arguments.get, names))
        done = python(*program, env=os.environ if "gpu" in marks else ON_CPU)
        print(done.stdout)
        assert done.returncode == 0, done.stderr

    return run


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def wait_until(holds, seconds=120):
    deadline = time.monotonic() + seconds
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def has_ended(process):
    try:  # Nobody may be left to reap an orphan.
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
