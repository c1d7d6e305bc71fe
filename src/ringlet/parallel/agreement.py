"""Finding out that ranks are out of step, before a collective hangs or mixes up their data.

Note [Headers]
Before an operation's first collective, each rank posts a header of fixed size in the process
group's store, and reads its peers'. The store is apart from the collectives and from the device, so
a mismatch corrupts nothing and no rank waits for its GPU. A header has:

- The number of the rank's call. A rank that is ahead has left its peers' call, most likely by an
  exception. They raise, and it waits for their next call.
- A hash of the operation's shapes and options. Only if those differ are they sent in full.
- The rank's progress since the last header. On an accelerator, the operations inside a model's
  forward or a backward have no header of their own, and a rank that left among them has unmatched
  collectives, for which there is no cure but a new process group.
"""

import contextlib
import hashlib
import json
import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from ..common.errors import UnsupportedError
from ..common.memory import is_capturing
from .groups import alive, cache_for_world, timeout_of
from .replays import before_each_replay

# So that a program that catches one of these does so on every rank.
_FAULTS = {kind.__name__: kind for kind in (ValueError, UnsupportedError, torch.OutOfMemoryError)}
_POLLS, _POLL_SECONDS = 50, 1e-4  # The `wait` of a store in a file sleeps for 10 ms at a time.
# torchrun's store outlives a process group, and still has the last notes of the one before.
_generations: Counter[str] = Counter()

Post = Callable[[str, str, float], list[str]]  # from a subject, a value and seconds to wait


class Header:
    """What the ranks must agree on for one operation."""

    def __init__(self, fields: dict[str, Any]) -> None:
        self.fields = {name: str(value) for name, value in fields.items()}
        self.hash = hashlib.sha256(repr(self.fields).encode()).hexdigest()[:32]


class _Note(NamedTuple):
    call: int
    progress: int
    hash: str = ""
    flag: bool = False
    fault: tuple[str, str] | None = None


class Agreement:
    """One with a `purpose` is apart from these ranks' usual one, and may serve another thread."""

    def __init__(self, world: Any, members: list[int], purpose: str = "") -> None:
        self._world, self._members, self._timeout = weakref.ref(world), members, timeout_of(world)
        self._purpose = purpose
        name = purpose + hashlib.sha256(repr(members).encode()).hexdigest()[:16]
        _generations[name] += 1
        self._prefix = f"ringlet/{name}/{_generations[name]}"
        self._rank = dist.get_rank()
        self._round = self._oldest_round = self._call = self._progress = 0
        self._agreed: set[str] = set()
        self._broken = ""
        self.in_forward = False  # of a model
        self.before_each_call: Callable[[], None] | None = None  # ends work that must come first

    @property
    def _store(self) -> "dist.Store":
        store = alive(self._world).get_group_store()
        if self._purpose:  # A thread that waits on a connection blocks all others who use it.
            if (key := ("store", self._prefix)) not in (cache := cache_for_world()):
                cache[key] = store.clone()
            store = cache[key]
        return dist.PrefixStore(self._prefix, store)

    def check(self, header: Header, is_new_call: bool = True, flag: bool = False) -> list[bool]:
        """Raise on every rank unless all have this header. Return each one's `flag`."""
        if self._broken:
            raise RuntimeError(self._broken)
        if is_new_call and self.before_each_call:
            self.before_each_call()
        self._call += is_new_call
        notes = self._meet(_Note(self._call, self._progress, header.hash, flag))
        if any(note.hash != header.hash for note in notes):
            raise first_difference(self._exchange(header.fields))
        self._agreed.add(header.hash)
        return [note.flag for note in notes]

    def share(self, value: Any, is_new_call: bool = True) -> dict[int, Any]:
        """Every rank's value, which has to fit JSON."""
        self.check(Header({"operation": "setting up"}), is_new_call)
        return self._exchange(value)

    def meet(self, note: dict[str, Any]) -> dict[int, dict[str, Any]]:
        """Every rank's note, in one round of the store, for a protocol of the caller's own."""
        notes = self._exchange(note)
        for rank, other in notes.items():
            if not isinstance(other, dict):  # It has given up waiting.
                raise refusal(rank, *_Note(*other).fault or ("", "It is in another call."))
        return notes

    def notice_board(self) -> Post:
        """For a comparison that a rank may never come to. It then gives no values, and no error.

        Ask for it in the same call on every rank.
        """
        prefix = f"notices/{self._round}"

        def post(subject: str, value: str, seconds: float) -> list[str]:
            if self._world() is None:
                return []
            keys, end = [f"{prefix}/{subject}/{x}" for x in self._members], time.time() + seconds
            self._store.set(f"{prefix}/{subject}/{self._rank}", value)
            while not self._store.check(keys):
                if time.time() > end:
                    return []
                time.sleep(_POLLS * _POLL_SECONDS)
            return [x.decode() for x in self._store.multi_get(keys)]

        return post

    def excuse(self, note: dict[str, Any]) -> None:
        """Leave a note at the next meeting, and don't wait for the others."""
        self._round += 1
        if self._world() is not None:
            self._post(note)

    def is_awaited(self) -> bool:
        """Whether a peer has come to the next meeting."""
        return any(self._store.check([f"{self._round + 1}/{rank}"]) for rank in self._members)

    def refuse(self, error: BaseException, is_new_call: bool) -> None:
        """Tell the peers of an error, in place of the header that they wait for."""
        self._call += is_new_call
        self._round += 1
        if self._world() is not None:
            self._post(_Note(self._call, self._progress, fault=(type(error).__name__, str(error))))

    @property
    def is_in_a_call(self) -> bool:
        return self.in_forward or torch._C._current_graph_task_id() != -1  # in a backward

    @contextlib.contextmanager
    def operation(self, header: Header, device: torch.device) -> Iterator[None]:
        """Round the collectives of one attention or gather, forward or backward."""
        is_new_call = not self.is_in_a_call
        is_due = is_new_call or device.type == "cpu" or header.hash not in self._agreed
        if not is_capturing(device):
            if is_due:
                self.check(header, is_new_call)
            self._progress += 1
            yield
            self._progress += 1
            return
        if is_due:
            before_each_replay(lambda: self.check(header, is_new_call))
        before_each_replay(self._count_operation)
        yield

    def _count_operation(self) -> None:
        self._progress += 2

    def report_failure(self, error: Exception) -> None:
        """Of a kernel, before the NaN that stands for its result is sent."""
        key = f"{self._round}/failure"
        self._store.set(key, f"Rank {self._rank} failed in this call: {error!r}")
        self._store.wait([key])

    def raise_if_a_peer_failed(self) -> None:
        if self._store.check([key := f"{self._round}/failure"]):
            raise RuntimeError(self._store.get(key).decode())

    def _meet(self, ours: _Note) -> list[_Note]:
        """All ranks' notes, once they are in one call."""
        while True:
            notes = {rank: _Note(*note) for rank, note in self._exchange(ours).items()}
            if ahead := [rank for rank, note in notes.items() if note.call > ours.call]:
                raise RuntimeError(
                    f"Ranks {ahead} have left this call, most likely by an exception, and are in a "
                    "later one. Catch the error on every rank, and go on to the next call."
                )
            if all(note.call == ours.call for note in notes.values()):
                break
        for rank, note in notes.items():
            if note.fault:
                raise refusal(rank, *note.fault)
        if any(note.progress != ours.progress for note in notes.values()):
            self._broken = (
                "A rank left an earlier call between two of its collectives, so the process group "
                "would mix up the data of two calls. Start the program again."
            )
            raise RuntimeError(self._broken)
        self._progress = 0
        return list(notes.values())

    def _post(self, value: Any) -> None:
        self._store.set(f"{self._round}/{self._rank}", json.dumps(value))

    def _exchange(self, value: Any) -> dict[int, Any]:
        self._round += 1
        self._post(value)
        keys = [f"{self._round}/{rank}" for rank in self._members]
        self._wait_for(keys)
        values = map(json.loads, self._store.multi_get(keys))
        # Everyone has written in this round, so everyone has finished reading the earlier ones.
        for earlier in range(self._oldest_round, self._round):
            self._store.delete_key(f"{earlier}/{self._rank}")
        self._oldest_round = self._round
        return dict(zip(self._members, values, strict=True))

    def _wait_for(self, keys: list[str]) -> None:
        for _ in range(_POLLS):
            if self._store.check(keys):
                return
            time.sleep(_POLL_SECONDS)
        try:
            self._store.wait(keys, self._timeout)
        except RuntimeError as error:
            places = zip(self._members, keys, strict=True)
            absent = [rank for rank, key in places if not self._store.check([key])]
            message = (
                f"Ranks {absent} didn't join this call within {self._timeout}. They have died or "
                "skipped it. Make the same calls on every rank."
            )
            # A rank that comes later mustn't start its collectives alone.
            self._post(_Note(self._call, self._progress, fault=("RuntimeError", message)))
            raise RuntimeError(message) from error


def refusal(rank: int, kind: str, message: str) -> Exception:
    return _FAULTS.get(kind, RuntimeError)(f"Rank {rank} refused the call: {message}")


def first_difference(fields: dict[int, dict[str, str]]) -> ValueError:
    for name in {name: None for of_rank in fields.values() for name in of_rank}:
        values = {rank: of_rank.get(name) for rank, of_rank in fields.items()}
        if len(set(values.values())) > 1:
            break
    found = ", ".join(f"rank {rank} has {value}" for rank, value in values.items())
    return ValueError(f"Ranks disagree on {name}: {found}. Make the same call on every rank.")


def agreement_among(members: list[int]) -> Agreement | None:
    """One for each set of ranks, whatever their strategy, so that the strategy is compared too."""
    world: Any = dist.group.WORLD
    if dist.get_backend() == "fake":  # torch's stand-in group has no peers to ask.
        return None
    cache, key = cache_for_world(), ("agreement", *members)
    if key not in cache:
        cache[key] = Agreement(world, members)
    return cache[key]
