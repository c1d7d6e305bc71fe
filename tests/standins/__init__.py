"""Stand-ins for vendors' kernels: their signatures, conventions and known faults, on the CPU."""

import contextlib
import importlib
import json
import sys
import tempfile
from pathlib import Path

import pytest
import torch

from ringlet.backends import probe
from ringlet.backends.registry import BACKENDS
from ringlet.backends.vendors import Hub
from ringlet.dispatch.prepared import forget_prepared_calls

STANDINS = {
    **{name: name for name in ("flash2", "flash3", "flash4", "npu")},
    **{"flash_hub": "flash2", "_flash_3_hub": "flash3", "sage": "sage2", "sage_hub": "sage2"},
}
# `kernels` picks the variant for the build of torch, whether or not there is a GPU.
_TORCH_BACKEND = "cuda" if torch.version.cuda else "cpu"


def _hub_folder(folder, source, standin):
    """A kernel in the layout that the `kernels` library loads."""
    build = folder / "build" / f"torch-{_TORCH_BACKEND}"
    build.mkdir(parents=True)
    line = f"from tests.standins import {standin} as {source.submodule}"
    whole = f"from tests.standins.{standin} import sageattn"
    (build / "__init__.py").write_text(line if source.submodule else whole)
    metadata = {
        "name": source.repository.partition("/")[2],
        "id": f"_standin_{standin}",
        "version": source.version,
        "license": "MIT",
        "python-depends": [],
        "backend": {"type": _TORCH_BACKEND},
    }
    (build / "metadata.json").write_text(json.dumps(metadata))
    return f"{source.repository}={folder}"


@contextlib.contextmanager
def on_the_cpu(name):
    """The backend takes CPU tensors, and forgets what it has loaded and tried."""
    backend = BACKENDS[name]

    def forget():
        vars(backend).pop("module", None)
        probe._verdicts.clear()
        forget_prepared_calls()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(backend, "device_type", "cpu")
        forget()
        try:
            yield patch
        finally:
            forget()


@contextlib.contextmanager
def standing_in(name, standin=None, source=None):
    """Yields a monkeypatch, and the stand-in's module."""
    source, standin = source or BACKENDS[name].source, standin or STANDINS[name]
    module = importlib.import_module(f"tests.standins.{standin}")
    with on_the_cpu(name) as patch, tempfile.TemporaryDirectory() as folder:
        if isinstance(source, Hub):
            patch.setenv("LOCAL_KERNELS", _hub_folder(Path(folder), source, standin))
            patch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
            patch.delitem(sys.modules, f"_standin_{standin}", raising=False)
        else:
            patch.setitem(sys.modules, source.modules[0], module)
        yield patch, module
        sys.modules.pop(f"_standin_{standin}", None)
