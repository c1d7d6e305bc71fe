"""Seeing which calls reach Ringlet's attention."""

import contextlib

import pytest

from ringlet.parallel import executor


@contextlib.contextmanager
def watching_attention():
    """A list that gains each call's setup: its problem, its backend and so on."""
    setups, prepare = [], executor.prepare
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(executor, "prepare", lambda *a: setups.append(prepare(*a)) or setups[-1])
        yield setups
