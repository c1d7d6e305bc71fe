"""Seeing which calls reach Ringlet's attention."""

import contextlib

import pytest

from ringlet.dispatch.prepared import PreparedCall


@contextlib.contextmanager
def watching_attention():
    """A list that gains each call's plan: its problem, its backend and so on."""
    plans, plan = [], PreparedCall.plan

    def noting(*arguments):
        plans.append(made := plan(*arguments))
        return made

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(PreparedCall, "plan", noting)
        yield plans
