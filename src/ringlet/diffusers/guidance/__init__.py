"""Guidance branches side by side."""

import contextlib
from typing import Any

from ...common.errors import UnsupportedError
from ...parallel.config import ParallelConfig


def check(models: list[Any], config: ParallelConfig) -> None:
    """Raise whatever `install` would, while nothing has changed and no group exists."""
    raise UnsupportedError(f"cfg_degree is {config.cfg_degree}. Leave it at 1.")


def install(models: list[Any], config: ParallelConfig) -> None:
    """`models` are one pipeline's denoisers, which already have their model hooks."""


def remove(model: Any) -> None:
    """It does nothing to a model without branches."""


def removed(model: Any) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext()
