"""Imports point one way, from the command down to `common`."""

import ast
import graphlib
from importlib.util import resolve_name
from pathlib import Path

import ringlet

ROOT = Path(ringlet.__file__).parent
LAYERS = """
    common masks quantization kernels backends parallel execution dispatch attachments
    compiler diffusers transformers models conformance shapes launcher cli
""".split()  # noqa: SIM905


def name_of(file):
    parts = file.relative_to(ROOT.parent).with_suffix("").parts
    return ".".join(parts[:-1] if parts[-1] == "__init__" else parts)


FILES = {name_of(file): file for file in ROOT.rglob("*.py")}


def imports_of(file):
    """Those inside functions and through `importlib` too."""
    package = ".".join(file.relative_to(ROOT.parent).parts[:-1])
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.ImportFrom) and node.level:
            source = resolve_name("." * node.level + (node.module or ""), package)
            for alias in node.names:
                yield f"{source}.{alias.name}" if f"{source}.{alias.name}" in FILES else source
        elif (
            isinstance(node, ast.Call)
            and ast.unparse(node.func) == "importlib.import_module"
            and len(node.args) == 2
        ):
            yield resolve_name(node.args[0].value, package)


GRAPH = {name: set(imports_of(file)) for name, file in FILES.items()}


def test_there_is_no_circle():
    assert set(graphlib.TopologicalSorter(GRAPH).static_order()) == FILES.keys()


def test_no_layer_imports_one_above_it():
    def height(name):
        return LAYERS.index(name.split(".")[1])

    for name in GRAPH.keys() - {"ringlet", "ringlet.__main__"}:
        below = GRAPH[name] - ({"ringlet"} if name.startswith("ringlet.cli") else set())
        assert all(height(other) <= height(name) for other in below), name
