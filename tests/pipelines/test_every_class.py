"""Each class of diffusers without a plan matches one process, and shares what the manual says."""

import re
from pathlib import Path
from unittest import mock

import diffusers
import pytest
import torch.distributed as dist
from torch.nn.attention import flex_attention

from ringlet.diffusers import ContextParallelConfig as Config
from ringlet.diffusers.plans import PLANS
from tests.sweeps import diffusers_models as sweep
from tests.sweeps import tiny_diffusers as tiny

MANUAL = (Path(__file__).parents[2] / "docs/diffusers-models.md").read_text()


def rows_under(heading):
    """Each class in a section's table, with the cells of its row."""
    section = MANUAL.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    rows = [line.split("|")[1:-1] for line in section.splitlines() if line.startswith("|")]
    return {
        kind: [cell.strip() for cell in row]
        for row in rows
        for kind in re.findall(r"`([A-Z][A-Za-z0-9]+)`", "".join(row[:3]))
    }


ON_THE_FALLBACK = rows_under("Models on the fallback")


@mock.patch.object(flex_attention, "_FLEX_ATTENTION_DISABLE_COMPILE_DEBUG", True)
def run(name, config=None):
    """To save time, only the first rank counts its work, and FlexAttention isn't traced."""
    return sweep.run(name, config, counted=config is None or dist.get_rank() == 0)


@pytest.mark.parametrize("kind", ON_THE_FALLBACK)
def test_a_class_on_the_fallback(ranks, kind):
    if not tiny.cases_of(kind):
        pytest.skip(f"diffusers {diffusers.__version__} doesn't have it")
    name = tiny.cases_of(kind)[0]
    expected, by_rank = run(name), ranks(3).run(run, name, Config(1, 3))
    assert max(sweep.error_of(x.outputs, expected.outputs) for x in by_rank) <= sweep.TOLERANCE

    shares = sweep.shares(by_rank, expected)
    attention = "yes" if shares["attention"] < 0.5 else "part" if shares["attention"] < 1 else "no"
    feed_forward = "yes" if shares["rest"] < 0.99 else "no"  # SANA-WM shares its caption's.
    assert [attention, feed_forward] == ON_THE_FALLBACK[kind][:2]


def test_the_manual_lists_every_class():
    assert set(rows_under("Models with a full plan")) == set(PLANS)
    without = set(tiny.model_classes()) - set(PLANS) - set(sweep.ONLY_WEIGHTS)
    assert set(ON_THE_FALLBACK) & set(tiny.model_classes()) <= without
    if diffusers.__version__.startswith(
        "0.43."
    ):  # A newer one's classes are for the sweep to find.
        assert set(ON_THE_FALLBACK) == without
