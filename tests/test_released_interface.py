"""Every released name, argument, field and flag is still there, and means what it did."""

import json
from pathlib import Path

import pytest
import torch

from tests.released_interface import interface
from tests.support.cases import probe

RELEASED = json.loads(Path(__file__).with_name("released_interface.json").read_text())


@pytest.fixture(scope="module")
def current():
    return interface()


def test_names_and_fields(current):
    for owner, names in RELEASED["names"].items():
        assert set(names) <= set(current["names"][owner]), owner


def test_arguments_and_flags(current):
    for name, released in RELEASED["signatures"].items():
        positional, defaults = current["signatures"][name].values()
        assert positional[: len(released["positional"])] == released["positional"], name
        assert released["defaults"].items() <= defaults.items(), name
        assert "required" not in [defaults[new] for new in defaults.keys() - released["defaults"]]


def kept(weights):
    return ["".join("01"[bool(x)] for x in row) for row in weights[0]]


def test_a_seeds_dropout_mask():
    assert kept(probe(2, 16, dropout_p=0.5, seed=torch.tensor([7]))) == [
        "1101110000000101",
        "1101110000100011",
    ]
    for _ in range(2):  # The call that prepares draws as the later ones do.
        torch.manual_seed(0)
        assert kept(probe(2, 16, dropout_p=0.51)) == ["0001110010011110", "1001110000100000"]
