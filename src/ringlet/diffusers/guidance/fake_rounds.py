"""Rounds for one rank without its peers, on torch's fake process group, as benchmarks run it."""

from typing import Any

from torch import Tensor

from .. import sharded_weights
from .calls import Call
from .rounds import Rounds

_MOST_SIZES = 8


class FakeRounds(Rounds):
    """This branch's latest result of the same size stands in for another branch's."""

    def _connect(self) -> None:
        self._latest: dict[Any, list[Tensor]] = {}

    def open(self, obstacle: str | None) -> str | None:
        return obstacle

    def wait_for_turn(self) -> None:
        pass

    def leave_open(self) -> None:
        pass

    def _step(self, wants_to_run: bool) -> bool:
        with self._dropped_on_error(), self.calls[0].resumed():
            if self.branch in self.free and self.family[0].has_sharded_weights:
                sharded_weights.stand_by(self.calls[0].model)
            if len(self._latest) > _MOST_SIZES:
                self._latest.clear()
            for call in self.calls:
                if call.imitate and call.results:
                    self._latest[call.imitate(self.branch)[0]] = call.results
            for call in self.calls:
                call.deliver([self._result(call, x) for x in call.runners if call.is_shared])
        self._end_round()
        return False

    def _result(self, call: Call, branch: int) -> list[Tensor]:
        assert call.imitate
        size, compute = call.imitate(branch)
        if size not in self._latest:
            self._latest[size] = compute()
        return [x.clone() for x in self._latest[size]]
