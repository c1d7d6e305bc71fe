"""Our pass for Inductor, which applies a list of rewrites to each graph."""

import inspect
import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from torch import fx
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files

# An op, and a function that may replace each node that calls it. It must match before it edits.
Rewrite = tuple[Any, Callable[[fx.Node], None]]


class InductorPass(CustomGraphPass):
    def __init__(self, rewrites: Sequence[Rewrite]) -> None:
        self._rewrites = rewrites

    def __call__(self, graph: fx.Graph) -> None:
        for target, rewrite in self._rewrites:
            try:
                # `find_nodes` wouldn't know the targets that earlier rewrites have changed.
                for node in [x for x in graph.nodes if x.target == target]:
                    rewrite(node)
            except (AttributeError, TypeError) as error:
                logging.getLogger("ringlet").warning(
                    f"The fusion {rewrite.__name__} is skipped, as Inductor has changed: {error}"
                )
            graph.eliminate_dead_code()

    def uuid(self) -> Any:
        folders = {Path(inspect.getfile(rewrite)).parent for _, rewrite in self._rewrites}
        files = sorted(str(file) for folder in folders for file in folder.glob("*.py"))
        return get_hash_for_files(tuple(files))
