"""The base of what makes one of diffusers' hooks right on shards, by replacing a part of it."""

import functools
from typing import Any, NamedTuple

from torch import nn

from .plans.model_plan import ModelPlan
from .shards import Shards
from .streams import Streams


class Host(NamedTuple):
    """The parallel model that a hook is on."""

    model: nn.Module
    plan: ModelPlan
    streams: Streams


class HookAdapter:
    """Building one changes nothing."""

    serves_one_rank = False  # Otherwise it is installed only where ranks share a sequence.

    def __init__(self, host: Host, path: str, hook: Any) -> None:
        self.host, self.path, self.hook = host, path, hook
        self._replaced: list[tuple[Any, str, Any, Any]] = []

    @functools.cached_property
    def shards(self) -> Shards:
        return Shards(*self.host, self.path)

    def why_not(self) -> str | None:
        """What is wrong with the hook on this model, and the way out."""
        return None

    def install(self) -> None:
        pass

    def begin(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """At the top of each forward, with the model's arguments before any is split."""

    def settings(self) -> dict[str, Any]:
        """What must be the same on every rank, lest their collectives differ."""
        return {}

    def remove(self) -> None:
        while self._replaced:
            owner, name, before, ours = self._replaced.pop()
            if vars(owner).get(name) is not ours:
                continue
            if before is None:  # It was its class's.
                delattr(owner, name)
            else:
                setattr(owner, name, before)

    def replace(self, owner: Any, name: str, ours: Any) -> Any:
        """Until `remove`. It returns what was there."""
        theirs = getattr(owner, name)
        self._replaced.append((owner, name, vars(owner).get(name), ours))
        setattr(owner, name, ours)
        return theirs
