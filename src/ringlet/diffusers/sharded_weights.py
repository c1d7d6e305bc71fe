"""Each rank stores a share of a model's weights."""

from typing import Any

from ..common.errors import UnsupportedError
from ..parallel.mesh import Mesh


def check(model: Any) -> None:
    """Raise whatever `shard` would, while nothing has changed."""
    raise UnsupportedError("shard_weights is True. Leave it off.")


def shard(model: Any, mesh: Mesh) -> None:
    """It comes before the model hooks."""


def unshard(model: Any) -> None:
    """It does nothing to a model that Ringlet hasn't sharded."""


def stand_by(model: Any) -> None:
    """Take part in the gathers of one forward that only other ranks run."""
