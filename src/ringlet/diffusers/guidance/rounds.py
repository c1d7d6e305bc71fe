"""Keeping the branches in step, whatever each rank does with its results.

Note [Rounds]
A round is the calls whose results are still to be exchanged. Each takes branches that are free in
it, and the others return pending tensors at once. It ends when every branch is taken, or when a
result is used. But one rank alone may use a result, so no rank acts on what only it knows. All meet
through the store, and each posts the calls that it has made, and whether it wants to run the last.
From those notes, every rank draws the same conclusion:

- If a rank has failed, or the calls differ, all raise, and the round is dropped.
- Otherwise, if all ranks of some branches want to run, they do. With sharded weights, the others
  take part in the gathers.
- Otherwise the finished calls that everyone has made are exchanged. If no other is left, the round
  ends.

A rank goes on meeting until it may run, or has the result that it needs. One that needs nothing may
be anywhere in the user's program, even in a barrier. If it keeps its peers waiting, a background
thread goes to the meeting for it. That is why the branches have a process group of their own.
"""

import contextlib
import logging
import threading
import time
import weakref
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

from ...parallel.agreement import Agreement, agreement_among, first_difference, refusal
from ...parallel.collectives import Collectives
from ...parallel.groups import before_groups_end, cache_for_world, group_among, timeout_of
from ...parallel.mesh import Mesh
from ...parallel.same_input import compare_digests
from .. import sharded_weights
from .calls import Call
from .transfer import layouts_of, swap

_PATIENCE = 0.2  # seconds after its last call, from which a rank's background thread may step in
_LONE_ROUNDS = 2  # So many rounds in a row with idle branches earn a warning.
_Notes = dict[int, dict[str, Any]]
_all_rounds: "weakref.WeakSet[Rounds]" = weakref.WeakSet()


class Rounds:
    """See Note [Rounds]. Hold `lock` to use it. All models on one mesh share one."""

    agreement: Agreement | None = None

    def __init__(self, mesh: Mesh) -> None:
        self.mesh, self.branch, self.degree = mesh, mesh.branches.rank, mesh.branches.size
        self.lock = threading.RLock()
        self.calls: list[Call] = []
        self.family: list[Any] = []  # the `Branches` of the pipeline that the calls are of
        self.is_running = False  # a forward
        self.next_pin = 0  # the branch that gets the next state of a cache
        self._unseen: list[Call] = []  # They failed while the main thread was elsewhere.
        self._lone_rounds, self._has_warned = 0, False
        self._last_call = 0.0
        self._thread: threading.Thread | None = None
        self._connect()

    @classmethod
    def of(cls, mesh: Mesh) -> Any:
        if (key := ("rounds", id(mesh))) not in (cache := cache_for_world()):
            cache[key] = cls(mesh)
        return cache[key]

    def __deepcopy__(self, memo: Any) -> "Rounds":
        return self

    def __reduce__(self) -> Any:
        return self.mesh.__reduce__()  # It refuses.

    def _connect(self) -> None:
        world: Any = dist.group.WORLD
        members = self.mesh.members
        self.agreement = Agreement(world, members, "branches")
        self._places = self.agreement.share([self.branch, self.mesh.rank])
        is_world = len(members) == world.size()
        group: Any = dist.new_group(timeout=timeout_of(world)) if is_world else group_among(members)
        self._everyone = Collectives(group)
        if usual := agreement_among(members):
            usual.before_each_call = self._make_way
        _all_rounds.add(self)
        before_groups_end(_finish_all)

    @property
    def free(self) -> list[int]:
        return [x for x in range(self.degree) if all(x not in call.runners for call in self.calls)]

    def open(self, obstacle: str | None) -> str | None:
        """Before a round's first call. Returns any rank's reason for every branch to run it."""
        assert self.agreement
        changed = [x.weights.is_due() for x in self.family]
        notes = self._meet(obstacle=obstacle, changed=changed).values()
        for index, branches in enumerate(self.family):
            branches.weights.settle(self.agreement, [x["changed"][index] for x in notes])
        return obstacle or next(filter(None, (x["obstacle"] for x in notes)), None)

    def wait_for_turn(self) -> None:
        """Until this branch may run the last call."""
        while not self._step(wants_to_run=True):
            pass

    def collect(self, call: Call | None = None) -> None:
        """Until that call's results are there, or all are."""
        with self.lock:
            while any(not (x.is_delivered or x.error) for x in ([call] if call else self.calls)):
                self._step(wants_to_run=False)
            if call and call.error:
                self._unseen = []
                raise call.error

    def finish(self) -> None:
        """Leave nothing that a peer may wait for. A result that has failed raises when used."""
        with contextlib.suppress(Exception):
            self.collect()

    def leave_open(self) -> None:
        """The user's program goes on while some results are pending."""
        self._last_call = time.monotonic()
        if self._thread is None:
            self._thread = threading.Thread(target=self._attend, name="ringlet", daemon=True)
            self._thread.start()

    def raise_unseen(self) -> None:
        """The peers have left the request of a failed call, so a rank that is still in it must."""
        calls, self._unseen = self._unseen, []
        for call in calls:
            if call.error and any(x() is not None for x in call.outputs):
                raise call.error

    def fail(self, error: BaseException) -> None:
        """Have every peer raise too. It doesn't wait, as one may be stuck in a collective."""
        self._drop(error)
        if self.agreement:
            self.agreement.excuse({"fault": (type(error).__name__, str(error))})

    def _meet(self, **more: Any) -> _Notes:
        assert self.agreement
        calls = [(x.header.hash, x.results is not None, x.may_wait) for x in self.calls]
        layouts = [layouts_of(x.results or []) for x in self.calls]
        with self._dropped_on_error():
            notes = self.agreement.meet({"calls": calls, "layouts": layouts, **more})
            for rank, note in notes.items():
                if "fault" in note:
                    raise refusal(rank, *note["fault"])
            for index in range(max(len(note["calls"]) for note in notes.values())):
                makers = [rank for rank, note in notes.items() if len(note["calls"]) > index]
                if len({notes[rank]["calls"][index][0] for rank in makers}) > 1:
                    own = self.calls[index].header.fields if index < len(self.calls) else {}
                    fields = self.agreement.meet(own)
                    raise first_difference({rank: fields[rank] for rank in makers})
            if len({len(x["changed"]) if "changed" in x else -1 for x in notes.values()}) > 1:
                raise ValueError("Ranks called different models. Make the same call on every rank.")
        return notes

    def _step(self, wants_to_run: bool) -> bool:
        """One meeting, and what follows from it. Returns whether this branch runs now."""
        notes = self._meet(wants_to_run=wants_to_run)
        held_up = {self._places[rank][0] for rank, x in notes.items() if not x["wants_to_run"]}
        if self.branch not in held_up:
            return True
        with self._dropped_on_error(), self.calls[0].resumed():
            if len(held_up) == self.degree:
                self._exchange(notes)
            elif self.family[0].has_sharded_weights:
                self.is_running = True
                try:
                    sharded_weights.stand_by(self.calls[0].model)
                finally:
                    self.is_running = False
        return False

    def _make_way(self) -> None:
        """Before all ranks start other work, as a VAE's. Gathers of weights mustn't cross it."""
        with self.lock:
            if not self.is_running and any(x.has_sharded_weights for x in self.family):
                self.finish()

    def _exchange(self, notes: _Notes) -> None:
        counts = [len(note["calls"]) for note in notes.values()]
        ready = []
        for index, call in enumerate(self.calls[: min(counts)]):
            runners = [x for rank, x in notes.items() if self._places[rank][0] in call.runners]
            if not call.is_delivered and all(x["calls"][index][1] for x in runners):
                ready.append(index)
        if ready:
            self._deliver(ready, notes)
        if min(counts) == max(counts) and all(x.is_delivered for x in self.calls):
            self._end_round()

    def _deliver(self, indices: list[int], notes: _Notes) -> None:
        calls = [self.calls[index] for index in indices]
        device, served = calls[0].device, self._everyone.group._device_types
        if device.type not in [x.type for x in served]:
            device = served[0]
        verdict = None
        if digests := [x for call in calls for x in call.digests]:
            may_wait = any(x["calls"][index][2] for x in notes.values() for index in indices)
            found = compare_digests(self._everyone.all_gather, digests, device, may_wait)
            verdict = None if may_wait else found
        # Each rank has its branch's whole result, and swaps it with those in its place.
        ranks = {b: rank for rank, (b, place) in self._places.items() if place == self.mesh.rank}
        in_group = {b: self.mesh.members.index(rank) for b, rank in ranks.items()}
        layouts = {
            in_group[b]: [x for index in indices for x in notes[rank]["layouts"][index]]
            for b, rank in ranks.items()
        }
        own = [x for call in calls for x in call.results or []]
        is_shared = any(call.is_shared for call in calls)
        results = swap(self._everyone, own, layouts, device) if is_shared else {}
        for call in calls:  # A branch has one call in a round, so all its results are of that.
            call.deliver([results[in_group[b]] for b in call.runners if call.is_shared], verdict)

    def _end_round(self) -> None:
        idle, model = len(self.free), self.calls[0].model
        self._lone_rounds = self._lone_rounds + 1 if idle else 0
        self.calls, self.family = [], []
        if self._lone_rounds >= _LONE_ROUNDS and not self._has_warned:
            self._has_warned = True
            logging.getLogger("ringlet").warning(
                f"cfg_degree is {self.degree}, but {type(model).__name__} has work for only "
                f"{self.degree - idle} at a time, so the other ranks idle. Guidance may be off, or "
                "each result is read before the next call. Give those ranks to ulysses_degree."
            )

    def _drop(self, error: BaseException) -> None:
        for call in self.calls:
            call.error = None if call.is_delivered else error
        for branches in self.family:  # Some branches have run calls that others never made.
            branches.start_afresh()
        self.calls, self.family, self.next_pin = [], [], 0

    @contextlib.contextmanager
    def _dropped_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self._drop(error)
            raise

    def _attend(self) -> None:
        """The background thread, which ends when nothing is pending."""
        while True:
            time.sleep(_PATIENCE)
            if not self.lock.acquire(blocking=False):
                continue
            calls = self.calls
            try:
                if all(x.is_delivered for x in calls):
                    self._thread = None
                    return
                is_late = time.monotonic() - self._last_call > _PATIENCE
                with self._dropped_on_error():
                    if is_late and self.agreement and self.agreement.is_awaited():
                        self._step(wants_to_run=False)
            except Exception:
                self._unseen = calls
            finally:
                self.lock.release()


def _finish_all() -> None:
    """A rank that never uses its last result may end while a peer still needs it."""
    for rounds in list(_all_rounds):
        rounds.finish()
