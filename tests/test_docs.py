"""The manual's Python examples run, and it keeps up with the code."""

import inspect
import re
from pathlib import Path

import diffusers
import pytest

import ringlet
from tests.backends.table import table
from tests.support.commands import TORCHRUN, python
from tests.support.flux import tiny_pipeline

ROOT = Path(__file__).parent.parent
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
EXAMPLES = {
    f"{page.stem}-{number}": code
    for page in PAGES
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
}


def stand_in():
    """The examples draw at the default size, which takes seconds if the VAE enlarges it."""
    pipeline = tiny_pipeline(heads=1)
    pipeline.vae = diffusers.AutoencoderKL(
        block_out_channels=(4,), norm_num_groups=2, shift_factor=0.0, mid_block_add_attention=False
    )
    return pipeline


@pytest.mark.parametrize("name", EXAMPLES)
def test_example(name, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("TORCH_COMPILE_DISABLE", "1")  # It takes minutes, and has its own tests.
    monkeypatch.chdir(tmp_path)
    script = tmp_path / "example.py"
    script.write_text(EXAMPLES[name])
    for model in re.findall(r'(?:from_pretrained|launch)\("([^":]*)"', EXAMPLES[name]):
        stand_in().save_pretrained(tmp_path / model)  # A folder goes before the Hub.
    launcher = [*TORCHRUN, "--nproc-per-node=2"] if "torchrun" in EXAMPLES[name] else []
    starts_ranks = launcher or "launch(" in EXAMPLES[name]  # Each would import everything again.
    done = python(*launcher, script, fresh=name.startswith("README") and not starts_ranks)
    assert done.returncode == 0, done.stderr


def test_the_table_of_backends_is_up_to_date():
    assert table() in (ROOT / "docs/backends.md").read_text()


def test_the_interface_page_has_every_public_name_and_option():
    words = set(re.findall(r"\w+", (ROOT / "docs/interface.md").read_text()))
    assert {*ringlet.__all__, *inspect.signature(ringlet.attention).parameters} <= words


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings]
