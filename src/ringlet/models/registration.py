"""Making `attn_implementation="ringlet"` known to transformers, whichever is imported first.

The supported way is `AttentionInterface.register`, which needs transformers to be imported, and
`import ringlet` mustn't do that: it takes seconds, and transformers may be missing. transformers
has no entry point for plug-ins, and Python has no hook that runs after an import. So if it isn't
imported yet, a finder on `sys.meta_path` waits for that one module, and ignores all others.
"""

import importlib
import sys
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

OLDEST_TRANSFORMERS = (5, 17)
_HOME = "transformers.modeling_utils"  # of the attention interface


def transformers_is_served() -> bool:
    version = sys.modules["transformers"].__version__
    return tuple(map(int, version.split(".")[:2])) >= OLDEST_TRANSFORMERS


def register_with_transformers() -> None:
    if _HOME in sys.modules:
        _register()
    else:
        sys.meta_path.insert(0, _AfterImport())


def _register() -> None:
    if transformers_is_served():
        importlib.import_module("..transformers", __package__)


class _AfterImport:
    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        spec: Any = PathFinder.find_spec(name, path) if name == _HOME else None
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_register(module: ModuleType) -> None:
                execute(module)
                _register()

            spec.loader.exec_module = execute_and_register
        return spec
