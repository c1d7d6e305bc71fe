"""Finding out that ranks disagree, before a collective hangs or mixes up their data.

Ranks compare notes through the process group's store, on the first call of each signature. The
store is apart from the collectives, so a rank that checks when its peers don't corrupts nothing.
"""

import json
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ..common.errors import UnsupportedError

# So that a program that catches one of these does so on every rank.
_FAULTS = {kind.__name__: kind for kind in (ValueError, UnsupportedError, torch.OutOfMemoryError)}


class Agreement:
    def __init__(self, store: "dist.Store", members: list[int], timeout: timedelta) -> None:
        self._store, self._members, self._timeout = store, members, timeout
        self._rank = dist.get_rank()
        self._checks = 0
        self._agreed: set[str] = set()

    def check(
        self, fields: dict[str, Any], fault: Exception | None = None, remember: bool = True
    ) -> None:
        ours = {name: str(value) for name, value in fields.items()}
        note = json.dumps({"fields": ours, "fault": fault and [type(fault).__name__, str(fault)]})
        if note in self._agreed:
            return
        self._post(note)
        if fault:
            raise fault
        notes = self._collect(ours)
        for rank, theirs in notes.items():
            if theirs["fault"]:
                kind, message = theirs["fault"]
                raise _FAULTS.get(kind, RuntimeError)(f"Rank {rank} refused the call: {message}")
        for name in ours:
            values = {rank: theirs["fields"].get(name) for rank, theirs in notes.items()}
            if len(set(values.values())) > 1:
                found = ", ".join(f"rank {rank} has {value}" for rank, value in values.items())
                raise ValueError(
                    f"Ranks disagree on {name}: {found}. Make the same call on every rank."
                )
        if remember:
            self._agreed.add(note)

    def share(self, text: str) -> dict[int, str]:
        """Every rank's text."""
        ours = {"operation": "finding the nodes"}
        self._post(json.dumps({"fields": ours, "fault": None, "text": text}))
        notes = self._collect(ours)
        if others := [rank for rank, note in notes.items() if "text" not in note]:
            raise ValueError(f"Ranks {others} are in another call. Make the same on every rank.")
        return {rank: note["text"] for rank, note in notes.items()}

    def _post(self, note: str) -> None:
        self._checks += 1
        self._store.set(f"{self._checks}/{self._rank}", note)

    def _collect(self, ours: dict[str, str]) -> dict[int, Any]:
        keys = {rank: f"{self._checks}/{rank}" for rank in self._members}
        try:
            self._store.wait(list(keys.values()), self._timeout)
        except RuntimeError as error:
            absent = [rank for rank, key in keys.items() if not self._store.check([key])]
            raise RuntimeError(
                f"Ranks {absent} didn't join this call within {self._timeout}. They have died, "
                f"skipped it, or repeated an earlier call. Rank {self._rank} has {ours}."
            ) from error
        # Everyone has written this note, so everyone has finished reading the last one.
        self._store.delete_key(f"{self._checks - 1}/{self._rank}")
        return {rank: json.loads(self._store.get(key)) for rank, key in keys.items()}


_agreements: dict[Any, Agreement] = {}


def agreement_among(members: list[int]) -> Agreement | None:
    """One for each set of ranks, whatever their strategy, so that the strategy is compared too."""
    world: Any = dist.group.WORLD
    if dist.get_backend() == "fake":  # torch's stand-in group has no peers to ask.
        return None
    key = (world, *members)
    if key not in _agreements:
        store = dist.PrefixStore(f"ringlet/{members}", world.get_group_store())
        _agreements[key] = Agreement(store, members, timeout_of(world))
    return _agreements[key]


def timeout_of(group: Any) -> timedelta:
    options = getattr(group._get_backend(group._device_types[0]), "options", None)
    return getattr(options, "_timeout", None) or group.get_group_store().timeout
