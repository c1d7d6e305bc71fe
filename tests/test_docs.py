"""The manual's Python examples run."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.backends.table import table

ROOT = Path(__file__).parent.parent
EXAMPLES = {
    f"{page.stem}-{number}": code
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_example(name, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    script = tmp_path / "example.py"
    script.write_text(EXAMPLES[name])
    launcher = []
    if "torchrun" in EXAMPLES[name]:
        launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        launcher.append("--nproc-per-node=2")
    done = subprocess.run([sys.executable, *launcher, script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_the_table_of_backends_is_up_to_date():
    assert table() in (ROOT / "docs/backends.md").read_text()
