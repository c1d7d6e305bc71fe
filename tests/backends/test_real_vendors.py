"""The conformance suite on the vendors' own kernels, wherever they are installed."""

import contextlib
import sys

import pytest

from ringlet import conformance
from ringlet.backends.registry import BACKENDS
from ringlet.cli.check import strategies_for
from tests.support.cases import GPU

pytestmark = GPU

# What each must get right, so that refusing everything can't pass.
_FORWARD = ["full", "gqa", "few_keys", "causal", "causal_zigzag", "causal_more_keys"]
_FLASH = [*_FORWARD, "lse", "packed", "packed_causal"]
_WITH_GRADIENTS = [name + end for name in [*_FLASH, "window"] for end in ("", " backward")]
MUST = {
    "flash2": _WITH_GRADIENTS,
    "flash3": [*_FLASH, "fp8", "fp8_causal", "fp8_packed"],
    "flash4": _WITH_GRADIENTS,
    "sage": _FORWARD,
}


def check(name, config=None):
    with contextlib.suppress(ImportError):  # a wheel of FlashAttention 3's forward alone
        sys.modules.setdefault("flash_attn_interface", __import__("fa3_fwd_interface"))
    return (
        None if BACKENDS[name].why_unavailable() else conformance.check(name, "cuda", config=config)
    )


@pytest.mark.parametrize("strategy", [None, "ring", "allgather", "Ulysses", "unified"])
@pytest.mark.parametrize("name", MUST)
def test_the_suite(ranks, name, strategy):
    size = 4 if strategy == "unified" else 2
    report = (
        ranks(size, "cuda").run(check, name, strategies_for(size)[strategy])[0]
        if strategy
        else check(name)
    )
    if report is None:
        pytest.skip(f"{name} isn't installed")
    print(report)
    assert not report.wrong
    lacks_lse = "gives no LSE" in report.refused.get("full", "")
    assert set(MUST[name]) <= set(report.right) or (lacks_lse and strategy in ("ring", "unified"))
